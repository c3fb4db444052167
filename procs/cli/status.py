import time
from contextlib import suppress
from typing import Annotated, Any

from typer import Exit, Option
lazy from rich.console import Group, RenderableType
lazy from rich.live import Live

from procs.cli.options import DatabaseUrl, Json, settings_for
from procs.cli.output import console, moment, print_json, say, styled, table
from procs.runtime.errors import Failure, UsageError
from procs.runtime.settings import load_settings
from procs.runtime.units import UNKNOWN, count_text, duration_text
lazy from db import mirror_status
lazy from procs.parent.web.client import ServiceUnreachable, fetch_progress
lazy from procs.runtime.database import open_database

# The four counts are those of the latest import.
_HEADINGS = [
    *("Type", "State", "Dump", ">Age", ">Progress", ">Rate", ">Backlog", ">Time left"),
    *(">Inserted", ">Updated", ">Unchanged", ">Dead letters", ">Restarts", ">Memory"),
]
_ONLY_OF_CONSUMERS = (">Backlog", ">Dead letters", ">Restarts", ">Memory")
_WIDE_ENOUGH = 160
_COLOURS = {"good": "green", "quiet": "", "warn": "yellow", "bad": "red"}


def status(
    watch: Annotated[bool, Option("--watch", "-w", help="Keep showing it, until Ctrl-C.")] = False,
    url: Annotated[
        str | None, Option(metavar="ADDRESS", help="The service, if not at HEALTH_HOST and HEALTH_PORT.")
    ] = None,
    database: DatabaseUrl = None,
    as_json: Json = False,
) -> None:
    """Show what a running service or load is doing. Exits with 1 unless it is healthy.

    With --database it asks that instead, and exits with 1 unless the mirror is current.

    Example: brainztableinator status --watch
    """
    if database is not None:
        if watch or url:
            raise UsageError("--database goes with neither --watch nor --url")
        raise Exit(0 if _show_mirror(database, as_json=as_json) else 1)
    url = (url or "").strip().rstrip("/")
    if url:
        url = url if "://" in url else f"http://{url}"
        advice = "check that it is up, and --url"
    else:
        settings = load_settings(with_database=False)
        url = settings.health_url
        advice = settings.advice_for_silence("HEALTH_HOST and HEALTH_PORT, or use --url or --database")
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(url, advice, as_json)
        return
    document = fetch_progress(url, advice)
    if as_json:
        print_json(document)
    else:
        console().print(render(document))
    raise Exit(0 if document["status"] == "healthy" else 1)


def _show_mirror(database_url: str, *, as_json: bool) -> bool:
    """Returns whether it is current."""
    with (
        open_database(settings_for(database_url), any_version=True) as database,
        database.reading() as connection,
    ):
        rows = mirror_status.read(connection)
    is_current = bool(rows) and all(row.is_current for row in rows)
    if as_json:
        print_json({"is_current": is_current, "types": {row.entity_type: row._asdict() for row in rows}})
    elif rows:
        cells = [
            (
                row.entity_type,
                row.dump or "",
                moment(row.checked_at) if row.checked_at else "never",
                row.reason or styled("current", "green"),
            )
            for row in rows
        ]
        console().print(table(["Type", "Dump", "Checked", "Status"], cells))
        say(
            "The mirror is current." if is_current else "The mirror is behind.",
            "green" if is_current else "red",
        )
    else:
        say(
            "This database has no mirror yet, or one of an earlier release: run `brainztableinator sync`.",
            "red",
        )
    return is_current


def render(document: dict[str, Any]) -> RenderableType:
    if "mode" not in document:
        raise Failure("That service is of an earlier release: use its own `status`, or add --json.")
    unwanted = () if document["mode"] == "service" else _ONLY_OF_CONSUMERS
    headings = [each for each in _HEADINGS if each not in unwanted]
    rows = []
    for name, entry in (document["types"] | document["other_types"]).items():
        cells = [name, styled(entry["state"], _COLOURS[entry["tone"]]), *_figures(entry)]
        rows.append([cell for cell, heading in zip(cells, _HEADINGS, strict=True) if heading in headings])
    condition = f"has {document['outcome']}" if document["outcome"] else f"is {document['status']}"
    remarks = [
        styled(f"The {document['mode']} {condition}.", "green" if document["status"] == "healthy" else "red")
    ]
    for remark in document["remarks"]:
        whom = f"{', '.join(remark['types'])}: " if remark["types"] else ""
        remarks.append(styled(whom + remark["text"], _COLOURS[remark["tone"]]))
    if console().width >= _WIDE_ENOUGH:
        return Group(table(headings, rows), *remarks)
    # On a narrow terminal the types are columns, four at a time.
    tables: list[RenderableType] = []
    for first in range(0, len(rows), 4):
        turned = zip((heading.lstrip(">") for heading in headings), *rows[first : first + 4], strict=True)
        corner, *names = next(turned)
        tables += [table([corner, *(f">{name}" for name in names)], turned), ""]
    return Group(*tables, *remarks)


def _figures(entry: dict[str, Any]) -> list[str]:
    latest = entry["imports"][0] if entry["imports"] else {}
    memory, age, left = entry["memory_bytes"], entry["dump_age_seconds"], entry["eta_seconds"]
    return [
        entry["loading"] or entry["dump"] or "",
        "" if age is None or entry["loading"] else duration_text(max(age, 0)),
        entry["progress_text"],
        f"{count_text(entry['rate'])}/s",
        count_text(entry["backlog"]),
        duration_text(left) if left else "",
        *(count_text(latest[key]) if latest else "" for key in ("inserted", "updated", "unchanged")),
        count_text(entry["dead_letter_backlog"]),
        count_text(entry["restarts"]),
        UNKNOWN if memory is None else f"{memory / 1e6:.0f} MB",
    ]


def _watch(url: str, advice: str, as_json: bool) -> None:
    with Live(console=console(), auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                document = fetch_progress(url, advice)
                view = render(document)
            except ServiceUnreachable as error:
                document, view = {"status": "unreachable", "reason": str(error)}, styled(error, "red")
            if as_json:
                print_json(document)
            elif console().is_terminal:
                live.update(view, refresh=True)
            else:
                console().print(view, "")
            if document.get("outcome"):
                return
            time.sleep(1)
