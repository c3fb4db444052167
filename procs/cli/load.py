from typing import Annotated

from typer import Exit, Option

from db.model.data_types import possible_types
from procs.cli.options import (
    AllowOlder,
    CheckOnly,
    DatabaseUrl,
    Json,
    Limit,
    Partial,
    Paths,
    Rewrite,
    Search,
    Types,
    Whole,
    Workers,
    named_types,
    scope_of,
    settings_for,
)
from procs.runtime.signals import stopped_by_signals
lazy from db.search.schema import Wish
lazy from procs.cli.loading import load_visibly, report
lazy from procs.cli.watching import find_and_announce
lazy from procs.dumps.finding import Wanted
lazy from procs.dumps.options import LoadOptions
lazy from procs.dumps.redirects.loading import find_export
lazy from procs.runtime.forking import fork_server

WORKER_MODULE = "procs.dumps.loading.workers"
Core = Annotated[bool, Option("--core", help="Leave the catalogue out, to save disk.")]
Prune = Annotated[bool, Option("--prune", help="After a whole dump, remove the entities that it lacked.")]


def load(
    paths: Paths,
    types: Types = None,
    database: DatabaseUrl = None,
    core: Core = False,
    search: Search = None,
    redirects: Annotated[
        bool, Option("--redirects", help="One PATH is mbdump.tar.bz2: take the merged MBIDs from it.")
    ] = False,
    prune: Prune = False,
    limit: Limit = None,
    partial: Partial = False,
    whole: Whole = False,
    allow_older: AllowOlder = False,
    rewrite: Rewrite = False,
    dry_run: CheckOnly = False,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Load dump files straight into PostgreSQL, with the catalogue.

    Exits with 1 if a line or a file had to be left out.

    Example: brainztableinator load ~/Downloads/20270102-001001 --database postgresql:///music
    """
    with stopped_by_signals(is_failure=True), fork_server(WORKER_MODULE):  # its imports run beside ours
        settings, possible = (
            settings_for(database, with_database=not dry_run),
            possible_types(with_catalogue=not core),
        )
        scope = scope_of(partial=partial, whole=whole)
        options = LoadOptions(
            limit,
            scope,
            allow_older,
            dry_run,
            with_catalogue=not core,
            prune=prune,
            rewrite=rewrite,
            workers=workers,
        )
        export = None
        if redirects:
            export, paths = find_export(paths, settings.download_timeout)
        sources = find_and_announce(paths, Wanted(possible.values(), named_types(types, possible)), settings)
        summary = load_visibly(settings, sources, options, Wish.of(search), export)
    report(summary, options, as_json=as_json)
    raise Exit(0 if summary.ok else 1)
