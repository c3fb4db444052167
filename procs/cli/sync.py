from typing import Annotated

from typer import Exit, Option

from db.model.data_types import ALL_TYPES
from procs.cli.load import WORKER_MODULE
from procs.cli.options import (
    AllowOlder,
    DatabaseUrl,
    DryRun,
    Json,
    Limit,
    Rewrite,
    Search,
    Types,
    Workers,
    named_types,
    settings_for,
)
from procs.runtime.signals import stopped_by_signals
lazy from db.search.schema import Wish
lazy from procs.cli.loading import sync_visibly
lazy from procs.dumps.mirror.choice import Choice
lazy from procs.dumps.options import LoadOptions
lazy from procs.runtime.forking import fork_server

CoreOrCatalogue = Annotated[
    bool | None, Option("--core/--catalogue", help="Leave the catalogue out, or take it. This is remembered.")
]
Redirects = Annotated[
    bool | None,
    Option("--redirects/--no-redirects", help="Also fetch the merged MBIDs: 7 GB more. This is remembered."),
]
FullEvery = Annotated[
    int | None,
    Option(
        min=0,
        metavar="DAYS",
        help="Take a full dump only so often, and hourly ones between. This is remembered, and 0 undoes it.",
    ),
]


def sync(
    watch: Annotated[
        bool, Option("--watch", help="Keep doing so, and serve /health and the status page.")
    ] = False,
    types: Types = None,
    database: DatabaseUrl = None,
    core: CoreOrCatalogue = None,
    search: Search = None,
    redirects: Redirects = None,
    full_every: FullEvery = None,
    prune: Annotated[bool, Option("--prune/--no-prune", help="Remove what a whole dump lacks.")] = True,
    limit: Limit = None,
    allow_older: AllowOlder = False,
    rewrite: Rewrite = False,
    dry_run: DryRun = False,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Fetch and load what MusicBrainz has published since the last time.

    It remembers --type and --core; `--type all` takes every type again.
    Exits with 1 if a type is still behind.

    Example: brainztableinator sync --type artists --type labels --database postgresql:///music
    """
    is_ok = True
    with stopped_by_signals(is_failure=not watch), fork_server(WORKER_MODULE):
        settings = settings_for(database)
        options = LoadOptions(
            limit, allow_older=allow_older, dry_run=dry_run, prune=prune, rewrite=rewrite, workers=workers
        )
        choice = Choice(
            named_types(types, ALL_TYPES),
            None if core is None else not core,
            Wish.of(search),
            redirects,
            full_every,
        )
        is_ok = sync_visibly(settings, choice, options, keeps_on=watch, as_json=as_json)
    raise Exit(0 if is_ok else 1)
