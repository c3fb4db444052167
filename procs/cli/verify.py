from typing import Annotated, Any

from typer import Exit, Option

from procs.cli.options import DatabaseUrl, Json, TypeArgument, named_or_all, settings_for
from procs.cli.output import console, print_json, progress_bars, say, table
from procs.runtime.units import counted
lazy from db.orphans import conditions
lazy from db.schema import stored_types
lazy from db.verify import Page, count_rows
lazy from procs.runtime.database import open_database
lazy from procs.upkeep.verifying import require_merged, verify_all

_KINDS = ("columns", "links", "relationships", "unreadable", "damaged")
_EXAMPLES = 3


def verify(
    type_name: TypeArgument = None,
    repair: Annotated[bool, Option("--repair", help="Mend what differs; safe beside the service.")] = False,
    database: DatabaseUrl = None,
    as_json: Json = False,
) -> None:
    """Compare the tables with each record's `data`.

    Covers columns, links, relationships, and rows that belong to nothing.
    Exits with 1 if a difference remains.

    Example: brainztableinator verify --repair
    """
    settings = settings_for(database)
    with open_database(settings) as opened:
        with opened.reading() as connection:
            data_types = named_or_all(type_name, {each.name: each for each in stored_types(connection)})
            orphan_tables = list(conditions(connection)) if type_name is None else []
        require_merged(opened)
        sizes = {data_type.name: count_rows(opened, data_type) for data_type in data_types}
    types: dict[str, Any] = {
        name: dict.fromkeys(("checked", *_KINDS), 0) | {"examples": {}} for name in sizes
    }
    orphans = {}
    with progress_bars() as bars:
        tasks = {name: bars.add_task(name, total=size, detail=f"of {size:,}") for name, size in sizes.items()}
        for finding in verify_all(settings, data_types, orphan_tables, repair=repair):
            subject = finding.job.subject
            if isinstance(subject, str):
                orphans[subject.partition(".")[2]] = finding.orphans
            elif finding.page:
                _add(types[subject.name], finding.page)
                bars.advance(tasks[subject.name], finding.page.checked)

    unreadable = sum(entry["unreadable"] for entry in types.values())
    damaged = sum(entry["damaged"] for entry in types.values())
    unmendable = unreadable + damaged
    mendable = (
        sum(entry[kind] for entry in types.values() for kind in _KINDS) - unmendable + sum(orphans.values())
    )
    exact = not unmendable and (repair or not mendable)
    if as_json:
        print_json({"ok": exact, "repaired": repair, "types": types, "orphans": orphans})
    else:
        _report(types, orphans)
        if mendable:
            differences = counted(mendable, "differences")
            say(f"Repaired {differences}." if repair else f"{differences}: run `verify --repair`.")
        if unreadable:
            say(f"{unreadable:,} rows without readable `data` were left alone: import them again.")
        if damaged:
            cure = "the next `sync` or `load` does that" if repair else "run `verify --repair` first"
            say(f"{counted(damaged, 'entities')} can only be mended from their lines: {cure}.")
        if not mendable and not unmendable:
            say("The tables agree with `data`.", "green")
    raise Exit(0 if exact else 1)


def _add(entry: dict[str, Any], page: Page) -> None:
    entry["checked"] += page.checked
    for kind, mbids in page.differences.items():
        if mbids:
            entry[kind] += len(mbids)
            entry["examples"][kind] = [*entry["examples"].get(kind, ()), *sorted(mbids)][:_EXAMPLES]


def _report(types: dict[str, Any], orphans: dict[str, int]) -> None:
    headings = [
        "Type",
        ">Records",
        ">Wrong columns",
        ">Wrong links",
        ">Wrong relationships",
        ">Unreadable",
        ">Damaged",
    ]
    console().print(table(headings, [(name, *map(e.get, ("checked", *_KINDS))) for name, e in types.items()]))
    for name, entry in types.items():
        for kind, mbids in entry["examples"].items():
            say(f"{name}, {kind}: {', '.join(mbids)}{', …' * (entry[kind] > len(mbids))}")
    for name, total in orphans.items():
        if total:
            say(f"{name}: {total:,} rows belong to no stored record")
