import shlex
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio

from typer import Option, Typer

from procs.cli.options import DryRun, Json, TypeArgument, Yes, named_or_all
from procs.cli.output import confirm, console, moment, print_json, say, table
from procs.cli.plain_help import PlainCommand
from procs.runtime.errors import UsageError
from procs.runtime.settings import load_settings
from procs.runtime.units import count_text, counted
lazy from db.model.envelopes import is_mbid
lazy from procs.broker.headers import FIELD
lazy from procs.dlq import browse
lazy from procs.dlq import replay as replaying
lazy from procs.dlq.browse import first_letters, group_by_reason, write_messages
lazy from procs.dlq.letters import Selection
lazy from procs.runtime.database import open_database

app = Typer(
    no_args_is_help=True,
    help="Look at, replay or purge refused messages.\n\nExample: brainztableinator dlq list",
)
Reason = Annotated[str | None, Option(metavar="TEXT", help="Only those whose reason contains TEXT.")]
Mbid = Annotated[str | None, Option("--mbid", metavar="MBID", help="Only those of this record.")]
_SHOWN_BYTES = 2000


@app.command("list", cls=PlainCommand)
def list_reasons(
    type_name: TypeArgument = None, reason: Reason = None, mbid: Mbid = None, as_json: Json = False
) -> None:
    """Count dead letters by reason. Changes nothing.

    Example: brainztableinator dlq list artists
    """
    groups, _ = _groups(type_name, _selection(reason, mbid))
    if as_json:
        print_json({"total": _total(groups), "types": groups})
    else:
        _print_groups(groups)


@app.command(cls=PlainCommand)
def show(
    type_name: TypeArgument = None,
    reason: Reason = None,
    mbid: Mbid = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="How many to show.  [default: 10, or all for --output]")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write them there as a file of messages, to correct and `publish --partial`."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print dead letters, oldest first; with --json, their whole bodies. Changes nothing.

    Example: brainztableinator dlq show releases --reason barcode --limit 3
    """
    settings, selection = load_settings(with_database=False), _selection(reason, mbid)
    if output:
        _write_messages(output, type_name, selection, limit)
        return
    limit = limit or 10
    found: list[Any] = []
    for data_type in named_or_all(type_name):
        if len(found) < limit:
            letters = asyncio.run(first_letters(settings, data_type.name, selection, limit - len(found)))
            found += [(data_type.name, letter) for letter in letters]
    entries = [
        {
            "type": name,
            "mbid": letter.mbid,
            "reason": letter.reason,
            "field": str(letter.headers.get(FIELD, "")) or None,
            "refused_at": letter.refused_at,
            "bytes": len(letter.body),
            "body": letter.body[: None if as_json else _SHOWN_BYTES].decode(errors="backslashreplace"),
        }
        for name, letter in found
    ]
    if as_json:
        print_json(entries)
        return
    for entry in entries:
        say(f"{entry['type']}  {entry['mbid'] or 'no MBID'}  {moment(entry['refused_at'])}", "bold")
        say(f"  {entry['reason']}", "yellow")
        say(f"  {entry['body']}" + f"… ({entry['bytes']:,} bytes)" * (entry["bytes"] > _SHOWN_BYTES))
    if not entries:
        say("No dead letters.")


@app.command(cls=PlainCommand)
def replay(
    type_name: TypeArgument = None,
    reason: Reason = None,
    mbid: Mbid = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Send dead letters back to our queue; drop those that a newer version has superseded.

    Example: brainztableinator dlq replay artists --reason "check constraint" --dry-run
    """
    settings, selection, data_types = load_settings(), _selection(reason, mbid), named_or_all(type_name)
    with open_database(settings) as database:
        results = {
            each.name: asyncio.run(replaying.replay(settings, database, each, selection, dry_run=dry_run))
            for each in data_types
        }
    if as_json:
        print_json({"dry_run": dry_run, "types": results})
        return
    rows = [
        (name, each.replayed, count_text(each.refused_again), each.superseded)
        for name, each in results.items()
    ]
    console().print(table(["Type", ">Sent back", ">Refused again", ">Superseded"], rows))
    if any(each.refused_again for each in results.values()):
        say("Those that were refused again are dead letters once more: `dlq list` says why.", "yellow")
    if any(each.refused_again is None for each in results.values()):
        say("The service has not got through them yet: `dlq list` will show any that it refuses again.")
    if dry_run:
        say("That was a dry run: nothing was changed.")


@app.command(cls=PlainCommand)
def purge(
    type_name: TypeArgument = None,
    reason: Reason = None,
    mbid: Mbid = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete dead letters for good.

    Example: brainztableinator dlq purge labels --reason "not valid JSON" --yes
    """
    settings, selection = load_settings(with_database=False), _selection(reason, mbid)
    groups, looked_at = _groups(type_name, selection)
    if _total(groups) and not yes:
        if not as_json:
            _print_groups(groups)
        confirm(f"Delete {counted(_total(groups), 'dead letters')} for good?")
    purged = {
        name: asyncio.run(browse.purge(settings, name, selection, looked_at[name])) if found else 0
        for name, found in groups.items()
    }
    if as_json:
        print_json({"purged": purged})
    else:
        say(f"Purged {counted(sum(purged.values()), 'dead letters')}.")


def _write_messages(path: Path, type_name: str | None, selection: Selection, limit: int | None) -> None:
    data_types = named_or_all(type_name)
    if len(data_types) > 1:
        raise UsageError("--output needs a TYPE, because a file of messages holds one")
    name = data_types[0].name
    with path.open("wb") as file:
        written = asyncio.run(
            write_messages(load_settings(with_database=False), name, selection, limit, file)
        )
    say(f"Wrote {counted(written, 'messages')} to {path}. Correct them, and then run:")
    say(f"  brainztableinator publish --partial --type {name} {shlex.quote(str(path))}")


def _selection(reason: str | None, mbid: str | None) -> Selection:
    if mbid is not None and not is_mbid(mbid := mbid.strip().lower()):
        raise UsageError("--mbid should be an MBID: 36 hexadecimal digits and hyphens")
    if reason is not None and not reason.strip():
        raise UsageError("--reason should be some text from `dlq list`")
    return Selection(reason, mbid)


def _groups(type_name: str | None, selection: Selection) -> tuple[dict[str, list[Any]], dict[str, int]]:
    settings, groups, looked_at = load_settings(with_database=False), {}, {}
    for name in (data_type.name for data_type in named_or_all(type_name)):
        groups[name], looked_at[name] = asyncio.run(group_by_reason(settings, name, selection))
    return groups, looked_at


def _total(groups: dict[str, list[Any]]) -> int:
    return sum(group.count for found in groups.values() for group in found)


def _print_groups(groups: dict[str, list[Any]]) -> None:
    rows = [
        (name, group.count, group.reason, moment(group.last_refused_at), group.example_mbid or "")
        for name, found in groups.items()
        for group in found
    ]
    console().print(
        table(["Type", ">Count", "Reason", "Last", "Example"], rows) if rows else "No dead letters."
    )
