"""Running `sync` once or for good: what `sync` and `local --sync` share."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from db.errors import DatabaseUnavailable, IncompatibleDatabase
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES
from procs.cli.loading import report
from procs.cli.output import complain, notify, say
from procs.cli.watching import Summary, watch
from procs.dumps.errors import NotYet, TryLater
from procs.dumps.loading.options import LoadOptions
from procs.dumps.loading.persistence import Outage, persist
from procs.dumps.loading.reporting import Reporting
from procs.dumps.mirror.choice import Choice, remember
from procs.dumps.mirror.sync import Round
from procs.parent.web.embedded import serving
from procs.runtime.board import Dependency
from procs.runtime.database import new_database, open_database
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings

_RETRY_SECONDS = 300  # after a failed round, unless SYNC_INTERVAL is shorter


def sync_once(settings: Settings, choice: Choice, options: LoadOptions, *, as_json: bool) -> bool:
    """Returns whether all went well."""
    with open_database(settings, any_version=True) as database:
        mirrors = remember(database, choice, dry_run=options.dry_run)
        reporting = _reporting_for(mirrors)
        with serving(settings, reporting.slots):
            summary = watch(Round(settings, options, database, mirrors, reporting).run())
    if as_json or summary.finished or summary.pruned:
        report(summary, options, as_json=as_json)
    elif summary.ok:
        say(
            "That was a dry run: nothing was downloaded."
            if options.dry_run
            else "The database is up to date."
        )
    return summary.ok


def keep_syncing(settings: Settings, choice: Choice, options: LoadOptions, *, as_json: bool) -> None:
    def tell(outage: Outage) -> None:
        notify(f"Waiting for the database. {outage.reason}" if outage.reason else "The database is back.")

    with closing(new_database(settings)) as database:
        try:
            mirrors = persist(partial(remember, database, choice, dry_run=options.dry_run), tell)
        except IncompatibleDatabase as error:
            raise Failure(str(error)) from None
        reporting = _reporting_for(mirrors)
        with serving(settings, reporting.slots, is_required=True):
            notify(f"Keeping {', '.join(mirrors)} current. Watch it at {settings.health_url}")
            while True:
                try:
                    summary = watch(Round(settings, options, database, mirrors, reporting).run())
                    problem = None
                except DatabaseUnavailable as failure:
                    summary, problem = Summary(failures=[Failure(str(failure))]), failure
                    complain(failure)
                if summary.finished or summary.pruned:
                    report(summary, options, as_json=as_json)
                _show_health(reporting, summary, problem)
                options = replace(options, rewrite=False, allow_older=False)  # once is what was meant
                database.close()
                time.sleep(_pause_after(summary, settings.sync_interval))


def _reporting_for(mirrors: dict[str, Mirror]) -> Reporting:
    return Reporting(ALL_TYPES[name] for name in mirrors)


def _show_health(
    reporting: Reporting, summary: Summary, database_problem: DatabaseUnavailable | None
) -> None:
    # A dump that is still being uploaded is ordinary. The alert on a mirror's age covers one that stays so.
    failures = [each for each in summary.failures if not isinstance(each, NotYet)]
    for reporter in reporting.reporters.values():
        if database_problem:
            reporter.waiting(Dependency.DATABASE, database_problem)
        elif failures:
            reporter.waiting(Dependency.DUMP_SERVER, failures[0])
        else:
            reporter.reached(Dependency.DUMP_SERVER)


def _pause_after(summary: Summary, interval: float) -> float:
    asked = [each.seconds for each in summary.failures if isinstance(each, TryLater)]
    return max(min(interval, _RETRY_SECONDS) if asked else interval, *asked, 0)
