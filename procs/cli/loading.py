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
from db.mirror import Mirror
from db.model.data_types import possible_types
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
from procs.parent.web.embedded import Page, serving
from procs.runtime.board import Mode
from procs.runtime.database import open_database
from procs.runtime.errors import UsageError
from procs.runtime.settings import Settings
lazy from procs.dumps.mirror.sync import Sync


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
        page = Page()
        if not options.dry_run:
            with_catalogue = options.with_catalogue or export is not None
            for name in schema.bring_up_to_date(database, notify, with_catalogue=with_catalogue):
                notify(f"Applied {name}")
            search.switch(database, wish, notify)
            page = cleanup.enter_context(serving(settings, Mode.LOAD, reporting.reporters))
            if page.is_served:
                notify(f"Watch it at {settings.health_url}")
        loader = cleanup.enter_context(closing(Loader(settings, database, reporting, options)))
        merged = redirects.load(loader.context, export, options) if export else ()
        summary = watch(reporting.showing_failures(chain(loader.load_named(sources, options), merged)))
        page.outcome = _outcome(summary)
        return summary


def sync_visibly(
    settings: Settings, choice: Choice, options: LoadOptions, *, keeps_on: bool, as_json: bool
) -> bool:
    """Returns whether all went well, unless it keeps on."""
    if choice.full_every_days and not settings.metabrainz_token:
        raise UsageError("--full-every needs the hourly dumps: set METABRAINZ_TOKEN.")
    with open_database(settings, any_version=True) as database:
        start = partial(remember, database, choice, notify, dry_run=options.dry_run)
        chosen = Reporting([], notify).holding_on(start) if keeps_on else start()
        mirrors, options = chosen.mirrors, replace(options, redirects=chosen.redirects)
        sync = Sync(settings, options, database, mirrors, notify)
        _say_what_is_left_out(mirrors)
        with serving(settings, Mode.SYNC, sync.reporting.reporters, is_required=keeps_on) as page:
            if keeps_on:
                notify(f"Keeping {', '.join(mirrors)} current. Watch it at {settings.health_url}")
            for events in sync.rounds(is_once=not keeps_on):
                summary = watch(events)
                if summary.finished or summary.pruned or summary.redirected or (as_json and not keeps_on):
                    report(summary, options, as_json=as_json)
                elif (
                    summary.ok
                    and not (keeps_on or summary.overdue)
                    and (options.dry_run or not options.limit)
                ):
                    say(_conclusion(summary, options))
                _warn_of_age(summary)
            page.outcome = _outcome(summary)
    return summary.ok


def _say_what_is_left_out(mirrors: dict[str, Mirror]) -> None:
    with_catalogue = all(each.with_catalogue for each in mirrors.values())
    if left_out := [name for name in possible_types(with_catalogue=with_catalogue) if name not in mirrors]:
        notify(f"This mirror leaves out {', '.join(left_out)}. `--type all` adds them.")
    if not with_catalogue:
        notify("This mirror leaves out the catalogue and its seven types. `--catalogue` adds them.")


def _conclusion(summary: Summary, options: LoadOptions) -> str:
    if not options.dry_run:
        return "The database is up to date."
    return "That was a dry run: nothing was downloaded." if summary.due else "No full dump is due."


def _warn_of_age(summary: Summary) -> None:
    names_by_reason = defaultdict(list)
    for each in summary.overdue:
        names_by_reason[each.reason].append(each.data_type.name)
    for reason, names in names_by_reason.items():
        say(f"Warning: {', '.join(names)}: {reason}.", "yellow", stderr=True)


def _outcome(summary: Summary) -> str:
    return "finished" if summary.ok else "finished, with problems"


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
        "behind": {each.data_type.name: each.reason for each in (*summary.due, *summary.behind)},
        "overdue": {each.data_type.name: each.reason for each in summary.overdue},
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
