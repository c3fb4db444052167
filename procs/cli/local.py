import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from db.model.data_types import possible_types
from procs.cli.load import WORKER_MODULE, Prune
from procs.cli.options import PATHS_HELP, AllowOlder, Json, Limit, Search, Types, Workers, named_types
from procs.cli.output import notify
from procs.cli.sync import CoreOrCatalogue, FullEvery, Redirects
from procs.runtime.errors import UsageError
from procs.runtime.settings import load_settings
from procs.runtime.signals import stopped_by_signals
lazy from db import schema
lazy from db.search.schema import Wish
lazy from procs.cli.loading import load_visibly, report, sync_visibly
lazy from procs.cli.watching import find_and_announce
lazy from procs.dumps.finding import Wanted
lazy from procs.dumps.mirror.choice import Choice
lazy from procs.dumps.options import LoadOptions
lazy from procs.dumps.redirects.loading import find_export
lazy from procs.local.environment import forget_other_servers
lazy from procs.local.stack import Stack, running_stack
lazy from procs.runtime.database import open_database
lazy from procs.runtime.forking import fork_server
lazy from procs.upkeep.migrating import migrate_all


def local(
    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...", help=PATHS_HELP)] = None,
    once: Annotated[bool, Option("--once", help="Exit when all is stored.")] = False,
    sync: Annotated[
        bool, Option("--sync", help="Keep the database current, as `sync --watch` does.")
    ] = False,
    database_only: Annotated[
        bool, Option("--database-only", help="Serve only PostgreSQL, with no broker and no service.")
    ] = False,
    port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="PostgreSQL's port.  [default: as last time]")
    ] = None,
    data_dir: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Where the servers keep their data.  [default: ~/.local/share/brainztableinator]",
        ),
    ] = None,
    types: Types = None,
    core: CoreOrCatalogue = None,
    search: Search = None,
    redirects: Redirects = None,
    full_every: FullEvery = None,
    prune: Prune = False,
    limit: Limit = None,
    allow_older: AllowOlder = False,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Load PATHs into a private PostgreSQL, and serve it.

    With --once, exits with 1 if a record was refused.

    Example: brainztableinator local ~/Downloads/20270102-001001 --once
    """
    if once and not (paths or sync):
        raise UsageError("--once needs a PATH to store, or --sync")
    if full_every is not None and not sync:
        raise UsageError("--full-every needs --sync")
    forget_other_servers()  # before the fork server, whose environment is the workers'
    is_ok = True
    with stopped_by_signals(is_failure=once), fork_server(WORKER_MODULE):
        settings, possible = load_settings(with_database=False), possible_types(with_catalogue=not core)
        chosen = named_types(types, possible)
        wish, export = Wish.of(search, is_default=not core), None
        if redirects and not sync:
            export, paths = find_export(paths or [], settings.download_timeout)
        sources = find_and_announce(paths or [], Wanted(possible.values(), chosen), settings)
        prunes = prune or settings.prune_after_import
        options = LoadOptions(
            limit, allow_older=allow_older, with_catalogue=not core, prune=prunes, workers=workers
        )
        folder = data_dir or Path(os.getenv("XDG_DATA_HOME") or "~/.local/share") / "brainztableinator"
        will_serve = not (once or sync or database_only)
        with running_stack(
            folder.expanduser().absolute(),
            notify,
            port=port,
            will_serve=will_serve,
            starts_broker=will_serve and not sources,
            may_borrow=bool(sources or export) or (sync and once),
        ) as stack:
            _introduce(stack, will_serve=will_serve)
            if sources or export:
                summary = load_visibly(stack.settings, sources, options, wish, export)
                report(summary, options, as_json=as_json)
                is_ok = summary.ok
            if sync:
                choice = Choice(chosen, None if core is None else not core, wish, redirects, full_every)
                syncing = LoadOptions(limit, allow_older=allow_older, prune=True, workers=workers)
                if once or stack.is_borrowed:
                    is_ok &= sync_visibly(stack.settings, choice, syncing, keeps_on=False, as_json=as_json)
                else:
                    is_ok = True  # from here on, a signal is the ordinary end
                    sync_visibly(stack.settings, choice, syncing, keeps_on=True, as_json=as_json)
            elif not once and not stack.is_borrowed:
                is_ok = True
                if not sources and (search is not None or will_serve):
                    _switch_search(stack, wish)
                if will_serve:
                    stack.start_service()
                notify("Serving. Ctrl-C stops everything; the data stays.")
                stack.wait_for_end()
    raise Exit(0 if is_ok else 1)


def _switch_search(stack: Stack, wish: Wish) -> None:
    """Unasked, a database that has only the core stays so."""
    with open_database(stack.settings, any_version=True) as database:
        with database.reading() as connection:
            has_only_core = schema.current_version(connection) and not schema.has_catalogue(connection)
        if wish is not Wish.AS_IT_IS and not (has_only_core and wish is Wish.ON_UNLESS_REFUSED):
            migrate_all(database, notify, wish, adds_catalogue=True)


def _introduce(stack: Stack, *, will_serve: bool) -> None:
    if will_serve and not stack.is_borrowed:
        notify(f"Status page  {stack.settings.health_url}")
        notify(f"Log          {stack.service.log_file}")
    notify(f"Settings     {stack.servers.folder / 'settings.sh'}  (source it for the other commands)")
    notify(f"Connect      {stack.servers.psql_command}")
