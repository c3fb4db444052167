from typing import Annotated

from typer import Exit, Option

from db.model.data_types import QUEUE_TYPES
from procs.cli.options import (
    AllowOlder,
    CheckOnly,
    Json,
    Limit,
    Partial,
    Paths,
    Types,
    Whole,
    named_types,
    scope_of,
)
from procs.cli.output import complain, notify, print_json, say
from procs.runtime.settings import Settings, load_settings
lazy from db.model.imports import ImportState
lazy from procs.cli.watching import Summary, find_and_announce, watch
lazy from procs.dumps.finding import Wanted
lazy from procs.dumps.options import ImportOptions
lazy from procs.dumps.publishing.awaiting import wait_until_stored
lazy from procs.dumps.publishing.publish import publish_sources
lazy from procs.runtime.database import open_database
lazy from procs.runtime.forking import fork_server

USUAL_BACKLOG = 500_000
PUBLISHING_MODULE = "procs.dumps.publishing.publish"


def publish(
    paths: Paths,
    types: Types = None,
    limit: Limit = None,
    partial: Partial = False,
    whole: Whole = False,
    allow_older: AllowOlder = False,
    wait: Annotated[bool, Option("--wait", help="Return when the service has stored it all.")] = False,
    dry_run: CheckOnly = False,
    max_backlog: Annotated[
        int, Option(min=1, metavar="N", help="Pause while a queue holds N messages.")
    ] = USUAL_BACKLOG,
    as_json: Json = False,
) -> None:
    """Send dump files, or files of messages, to the exchanges.

    Exits with 1 if a line or a file had to be left out.

    Example: brainztableinator publish ~/Downloads/20270102-001001
    """
    wait = wait and not dry_run
    settings, scope = load_settings(with_database=wait), scope_of(partial=partial, whole=whole)
    with fork_server(PUBLISHING_MODULE):  # first, so that its imports run beside ours
        sources = find_and_announce(
            paths, Wanted(QUEUE_TYPES.values(), named_types(types, QUEUE_TYPES)), settings
        )
        options = ImportOptions(limit, scope, allow_older, dry_run)
        summary = watch(publish_sources(settings, sources, options, max_backlog))
    is_stored = await_service(settings, summary) if wait else True
    if as_json:
        stored = {"imports": {each.data_type.name: each.entry for each in summary.finished}} if wait else {}
        print_json({"ok": summary.ok and is_stored, "dry_run": dry_run, **summary.figures(), **stored})
    else:
        verb = "Checked" if dry_run else "Published and stored" if wait and is_stored else "Published"
        say(f"{verb} {summary.list_records()}.")
    raise Exit(0 if summary.ok and is_stored else 1)


def await_service(settings: Settings, summary: Summary) -> bool:
    """Returns whether every record was stored."""
    with open_database(settings, any_version=True) as database:
        wait_until_stored(database, summary.finished, notify)
    problems = []
    for each in summary.finished:
        name, entry = each.data_type.name, each.entry
        assert entry
        if entry.state is ImportState.OUTDATED:
            problems.append(f"{name}: nothing changed, because {entry.reason}.")
        if entry.dead_lettered:
            problems.append(f"{name}: {entry.dead_lettered:,} refused: `dlq list {name}` says why.")
        if entry.shortfall:
            problems.append(f"{name}: {entry.shortfall:,} never arrived: publish that dump again.")
    for problem in problems:
        complain(problem)
    return not problems
