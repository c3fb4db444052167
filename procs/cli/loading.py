"""Running a load or a sync, and telling what came of it: what `load`, `sync`, `local` and `demo` share."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from msgspec import structs

from db import schema
from db.model.envelopes import Counts
from db.model.imports import ImportState
from db.search import schema as search
from db.search.schema import Wish
from procs.cli.output import console, notify, print_json, say, table
from procs.cli.watching import Summary, watch
from procs.dumps.loading.load import Loader
from procs.dumps.loading.reporting import Reporting
from procs.dumps.mirror.choice import Choice, remember
from procs.dumps.options import LoadOptions
from procs.dumps.redirects import loading as redirects
from procs.dumps.redirects.export import Export
from procs.dumps.sources import Source
from procs.parent.web.embedded import serving
from procs.runtime.database import open_database
from procs.runtime.settings import Settings

_DRY_RUN = "That was a dry run: nothing was downloaded."
_UP_TO_DATE = "The database is up to date."


def load_visibly(
    settings: Settings,
    sources: Sequence[Source],
    options: LoadOptions,
    wish: Wish = Wish.AS_IT_IS,
    export: Export | None = None,
) -> Summary:
    """A database that is down now is a Failure; a later outage is waited out."""
    reporting = Reporting(dict.fromkeys(source.data_type for source in sources), notify)
    with open_database(settings, any_version=True) as database, ExitStack() as cleanup:
        if not options.dry_run:
            with_catalogue = options.with_catalogue or export is not None
            for name in schema.bring_up_to_date(database, notify, with_catalogue=with_catalogue):
                notify(f"Applied {name}")
            search.switch(database, wish, notify)
            if cleanup.enter_context(serving(settings, reporting.reporters)):
                notify(f"Watch it at {settings.health_url}")
        loader = cleanup.enter_context(closing(Loader(settings, database, reporting, options)))
        merged = redirects.load(loader.context, export, options) if export else ()
        return watch(chain(loader.load_named(sources, options), merged))


def sync_visibly(
    settings: Settings, choice: Choice, options: LoadOptions, *, keeps_on: bool, as_json: bool
) -> bool:
    """Returns whether all went well, unless it keeps on."""
    from procs.dumps.mirror.sync import Sync  # httpx is slow to load

    with open_database(settings, any_version=True) as database:
        start = partial(remember, database, choice, notify, dry_run=options.dry_run)
        chosen = Reporting([], notify).holding_on(start) if keeps_on else start()
        mirrors, options = chosen.mirrors, replace(options, redirects=chosen.redirects)
        sync = Sync(settings, options, database, mirrors, notify)
        with serving(settings, sync.reporting.reporters, is_required=keeps_on):
            if keeps_on:
                notify(f"Keeping {', '.join(mirrors)} current. Watch it at {settings.health_url}")
            for events in sync.rounds(is_once=not keeps_on):
                summary = watch(events)
                if summary.finished or summary.pruned or summary.redirected or (as_json and not keeps_on):
                    report(summary, options, as_json=as_json)
                elif summary.ok and not keeps_on and (options.dry_run or options.limit is None):
                    say(_DRY_RUN if options.dry_run else _UP_TO_DATE)
    return summary.ok


def report(summary: Summary, options: LoadOptions, *, as_json: bool) -> None:
    if as_json:
        print_json(as_document(summary, options))
    elif options.dry_run:
        if summary.finished or not summary.redirected:
            say(f"Checked {summary.list_records()}.")
        _say_checksums(summary)
        if summary.redirected:
            say(f"Checked {summary.redirected.difference.rows:,} merged MBIDs.")
    else:
        _print_outcome(summary)


def as_document(summary: Summary, options: LoadOptions) -> dict[str, Any]:
    counts = _counts_by_type(summary)
    types = {
        name: structs.asdict(each) | {"removed": _removed(summary, name)} for name, each in counts.items()
    }
    for each in summary.finished:
        entry = each.entry
        types[each.data_type.name] |= {
            "dump": entry and entry.version,
            "verdict": entry and entry.state,
            "vanished": entry and entry.vanished,
            "was_loaded_before": each.was_passed_over,
        }
    totals = structs.asdict(sum(counts.values(), Counts()))
    # As in `/progress`, at the end.
    totals |= {"complete": not summary.failures, "progress": None if summary.failures else 1.0, "backlog": 0}
    totals |= {"eta_seconds": 0, "rate": 0.0, "restarts": 0, "memory_bytes": None}
    redirected = summary.redirected
    return {
        "ok": summary.ok,
        "dry_run": options.dry_run,
        **summary.figures(),
        "checksums_compared": sum(each.checksums_compared for each in summary.finished),
        "behind": {each.data_type.name: each.reason for each in summary.behind},
        "redirects": redirected
        and {
            "export": redirected.version and str(redirected.version),
            **structs.asdict(redirected.difference),
        },
        "types": types,
        "totals": totals,
    }


def _counts_by_type(summary: Summary) -> dict[str, Counts]:
    counts: dict[str, Counts] = defaultdict(Counts)
    for each in summary.finished:
        counts[each.data_type.name] += each.counts
    for pruned in summary.pruned:
        counts[pruned.data_type.name] += Counts()
    return dict(sorted(counts.items()))


def _removed(summary: Summary, type_name: str) -> int:
    return sum(each.removed for each in summary.pruned if each.data_type.name == type_name)


def _print_outcome(summary: Summary) -> None:
    latest = {each.data_type.name: each for each in summary.finished}
    dumps = {name: each.entry.version or "" for name, each in latest.items() if each.entry}
    rows = []
    for name, counts in _counts_by_type(summary).items():
        figures = [counts.inserted, counts.updated, counts.unchanged, counts.outdated, counts.dead_lettered]
        rows.append([name, dumps.get(name, ""), *figures, _removed(summary, name)])
    if rows:
        headings = ["Type", "Dump", ">Added", ">Changed", ">Unchanged", ">Outdated", ">Refused", ">Removed"]
        console().print(table(headings, rows))
    if passed_over := sum(each.was_passed_over for each in summary.finished):
        say(f"{passed_over} of the files had been loaded before, and were not read again.")
    _say_checksums(summary)
    if merged := summary.redirected and summary.redirected.difference:
        say(f"Merged MBIDs: {merged.rows:,} stored, {merged.added:,} added, {merged.removed:,} removed.")
    pruned = {each.data_type for each in summary.pruned}
    vanished = sum(
        each.entry.vanished or 0
        for each in latest.values()
        if each.entry and each.entry.state is ImportState.WHOLE and each.data_type not in pruned
    )
    if vanished:
        say(f"{vanished:,} stored entities are no longer in MusicBrainz: `prune` removes them.")


def _say_checksums(summary: Summary) -> None:
    if compared := sum(each.checksums_compared for each in summary.finished):
        say(f"The checksums of {compared} files were right." if compared > 1 else "The checksum was right.")
