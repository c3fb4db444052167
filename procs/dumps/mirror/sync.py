"""`sync`, round after round: each type's standing says what it lacks, and that is fetched and loaded."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial

from db import mirror, schema
from db.connection import Database
from db.errors import DatabaseUnavailable, TooManyConnections
from db.imports import standing
from db.imports.standing import Cure, Gap, Standing
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES, DataType
from db.model.envelopes import Scope
from db.model.versions import DumpVersion, is_older
from procs.dumps.download import Url
from procs.dumps.errors import Busy, DatabaseUnfit, TooOld, TryLater
from procs.dumps.events import Behind, Due, Event, Failed, Finished, Notice, Overdue
from procs.dumps.loading.held_records import retry_refused
from procs.dumps.loading.importing import fingerprint, identity
from procs.dumps.loading.load import Loader
from procs.dumps.loading.reporting import Reporting
from procs.dumps.mirror import hourly
from procs.dumps.options import LoadOptions
from procs.dumps.redirects import loading as redirects
from procs.dumps.remote import RemoteFolder, latest_in, once_uploaded
from procs.dumps.sources import ImportFiles, Source
from procs.runtime.board import Dependency, State
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings
from procs.runtime.units import size_text

_LOOK_SECONDS = 5
_RETRY_SECONDS = 300  # after a failed round, unless SYNC_INTERVAL is shorter


class Sync:
    def __init__(
        self,
        settings: Settings,
        options: LoadOptions,
        database: Database,
        mirrors: dict[str, Mirror],
        say: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._options = replace(
            options,
            with_catalogue=all(each.with_catalogue for each in mirrors.values()),
            # An official archive with the right checksum is all there is, however small.
            scope=Scope.WHOLE if options.limit is None else options.scope,
        )
        self._database = database
        self._mirrors = mirrors
        for own in mirrors.values():
            own.max_age_days = settings.mirror_max_age_days
        self._failures: list[Failed] = []
        self._short_pause = 1
        self.reporting = Reporting([ALL_TYPES[name] for name in mirrors], say)

    def rounds(self, *, is_once: bool) -> Iterator[Iterator[Event]]:
        """Take all of a round's events before asking for the next round, which pauses first."""
        yield self._round(is_last=is_once)
        while not is_once:
            self._options = replace(self._options, rewrite=False, allow_older=False)  # once is what was meant
            self._rest(math.inf if self._options.limit and not self._failures else self._pause())
            yield self._round(is_last=False)

    def _round(self, *, is_last: bool) -> Iterator[Event]:
        self._failures = []
        for event in self._events(is_last=is_last):
            if isinstance(event, Failed):
                self._failures.append(event)
                self.reporting.note_failure(event)
            yield event
        self.reporting.forget_failures(None)
        for failed in reversed(self._failures):
            self.reporting.note_failure(failed)
        for reporter in self.reporting.reporters.values():
            reporter.report.loading = None
            reporter.enter(State.IDLE)

    def _rest(self, seconds: float) -> None:
        """It keeps no connection meanwhile, and yet the page must tell what becomes of the database."""
        end = time.monotonic() + seconds
        while True:
            self._database.close()
            time.sleep(max(min(end - time.monotonic(), _LOOK_SECONDS), 0))
            if time.monotonic() >= end:
                return
            try:
                with self._database.reading(_LOOK_SECONDS) as connection:
                    for name, reporter in self.reporting.reporters.items():
                        with_catalogue = self._options.with_catalogue
                        reporter.show(
                            standing.read(connection, ALL_TYPES[name], with_catalogue=with_catalogue)
                        )
            except TooManyConnections:
                pass
            except DatabaseUnavailable as failure:
                self.reporting.note_outage(None, str(failure))
            else:
                self.reporting.note_outage(None, None)

    def _events(self, *, is_last: bool) -> Iterator[Event]:
        """A type that someone else holds up is left until the others are done, or until the next round."""
        settings, options = self._settings, self._options
        try:
            with closing(Loader(settings, self._database, self.reporting, options)) as loader:
                first = _Round(
                    settings, replace(options, waits_for_others=False), loader, self._mirrors, self._mirrors
                )
                for event in first.run():
                    is_put_off = is_last and isinstance(event, Failed) and isinstance(event.failure, Busy)
                    if not is_put_off:
                        yield event
                if is_last and first.busy:
                    names = [each.name for each in first.busy]
                    yield from _Round(settings, options, loader, self._mirrors, names).run()
                if options.redirects and options.limit is None:
                    yield from redirects.sync(loader.context, settings, options)
        except DatabaseUnfit as failure:
            yield Failed(failure)

    def _pause(self) -> float:
        failures = [each.failure for each in self._failures]
        interval = self._settings.sync_interval
        asked = [each.seconds for each in failures if isinstance(each, TryLater)]
        # Someone may be mending it right now, and finding that out costs next to nothing.
        if any(isinstance(each, DatabaseUnfit) or type(each) is TryLater for each in failures):
            self._short_pause = min(self._short_pause * 2, _RETRY_SECONDS)
            return max(min(interval, self._short_pause), *asked, 0)
        self._short_pause = 1
        return max(min(interval, _RETRY_SECONDS), *asked) if asked else interval


class _Round:
    def __init__(
        self,
        settings: Settings,
        options: LoadOptions,
        loader: Loader,
        mirrors: dict[str, Mirror],
        names: Iterable[str],
    ) -> None:
        self.busy: list[DataType] = []
        self._settings = settings
        self._options = options
        self._loader = loader
        self._context = loader.context
        self._mirrors = mirrors
        self._data_types = [ALL_TYPES[name] for name in names]  # but for the busy ones
        self._dumps = Url(settings.musicbrainz_dumps_url, settings.download_timeout)
        self._latest: DumpVersion | None = None
        self._has_finished = False

    def run(self) -> Iterator[Event]:
        """No step's failure keeps the next from being taken."""
        steps: list[Callable[[], Iterator[Event]]] = [self._load_full_dump]
        if not self._options.dry_run and self._options.limit is None:
            steps = [
                partial(self._for_each_type, self._retry_refused),  # which may call for the dump again
                self._load_full_dump,
                self._finish,
                partial(self._for_each_type, self._prune),
                self._load_hourly_dumps,
                partial(self._for_each_type, self._say_if_behind),
            ]
        for data_type in self._data_types:  # for the page
            self._standing(data_type)
            self._context.reporting.of(data_type).enter(State.IDLE)
        for step in steps:
            try:
                for event in self._hearing_downloads(step):
                    if isinstance(event, Failed) and isinstance(event.failure, Busy) and event.data_type:
                        self.busy.append(event.data_type)
                        self._data_types = [each for each in self._data_types if each not in self.busy]
                    yield event
            except Failure as failure:
                yield Failed(failure)

    def _hearing_downloads(self, step: Callable[[], Iterator[Event]]) -> Iterator[Event]:
        with self._context.reporting.hearing_downloads(None):
            yield from step()

    def _for_each_type(self, step: Callable[[DataType], Iterable[Event]]) -> Iterator[Event]:
        for data_type in self._data_types:
            try:
                yield from step(data_type)
            except Failure as failure:
                yield Failed(failure, data_type)

    def _standing(self, data_type: DataType) -> Standing:
        if self._options.dry_run:
            with self._context.database.reading() as connection:
                if schema.current_version(connection) < schema.CORE.latest_version:
                    return standing.of_empty_database(data_type)
        return self._context.standing(data_type, with_catalogue=self._options.with_catalogue)

    # The full dump.

    @cached_property
    def _folder(self) -> RemoteFolder:
        return RemoteFolder(self._dumps / str(self._latest))

    def _load_full_dump(self) -> Iterator[Event]:
        self._latest = latest = latest_in(self._dumps, "MUSICBRAINZ_DUMPS_URL")
        self._context.reporting.forget_failures(None, Dependency.DUMP_SERVER)
        self._note_latest()
        types_by_reason = defaultdict(list)
        for data_type in self._data_types:
            if reason := self._why_load(data_type):
                types_by_reason[reason].append(data_type)
                if self._options.dry_run:
                    yield Due(data_type, reason)
        if not types_by_reason:
            return
        for reason, data_types in types_by_reason.items():
            yield Notice(f"{_names(data_types)}: {reason}.")
        sources: list[Source] = []
        folder = once_uploaded(latest, lambda: self._folder)
        for data_type in (each for data_types in types_by_reason.values() for each in data_types):
            try:
                sources.append(self._worth_reading(once_uploaded(latest, partial(folder.archive, data_type))))
            except Failure as failure:
                yield Failed(failure, data_type)
        if not sources:
            return
        size = size_text(sum(source.size or 0 for source in sources))
        yield Notice(
            f"The dump {latest} has {size} to download for {_names([each.data_type for each in sources])}."
        )
        if not self._options.dry_run:
            yield from self._loader.announce_disk(sources, self._options)
            self._has_finished = True
            yield from self._loader.load(sources, self._options, self._data_types)

    def _note_latest(self) -> None:
        """A type that holds copies of another goes with it, or else neither could be pruned."""
        has_token = bool(self._settings.metabrainz_token)
        carried = {
            each
            for each in self._data_types
            if has_token and self._standing(each).may_do_without_full_dump(self._mirrors[each.name])
        }
        due = [each for each in self._data_types if each not in carried]
        for data_type in self._data_types:
            own = self._mirrors[data_type.name]
            goes_along = data_type.copied and any(each.copied is data_type.copied for each in due)
            is_due = data_type in due or goes_along or self._options.rewrite
            own.latest, own.asked_at = self._latest if is_due else None, time.time()
        if not self._options.dry_run:
            self._save()
            for data_type in self._data_types:
                self._context.note_status(data_type, self._options)

    def _why_load(self, data_type: DataType) -> str | None:
        current = self._standing(data_type)
        if is_older(self._latest, current.newest_dump):
            return "it goes back, as --allow-older asks" if self._options.allow_older else None
        for gap in current.gaps(self._mirrors[data_type.name].latest):
            if gap.cure is Cure.READ_DUMP:
                return gap.reason
            if (
                gap.cure is Cure.OTHER_ARCHIVE
                and gap.entry == current.last_read
                and self._is_replaced(gap, data_type)
            ):
                return f"{gap.reason}, and its archive has been replaced"
        last = current.last_read
        if (
            self._settings.metabrainz_token
            and last
            and last.is_from_pipeline
            and current.last_packet_included is None
        ):
            return "the pipeline does not say which hourly dumps follow its dump"
        return "it is written again, as --rewrite asks" if self._options.rewrite else None

    def _is_replaced(self, gap: Gap, data_type: DataType) -> bool:
        assert gap.entry
        with suppress(Failure):
            files = ImportFiles(data_type, [self._folder.archive(data_type)])
            return identity(files, self._options) != gap.entry.source
        return False

    def _worth_reading(self, source: Source) -> Source:
        reason = self._standing(source.data_type).why_not_read_again(fingerprint(source))
        if reason and not self._options.rewrite:
            raise Failure(
                f"{reason.rstrip('.')}. That happened twice, so it is tried once a day until it changes."
            )
        return source

    def _retry_refused(self, data_type: DataType) -> Iterator[Event]:
        self._context.give_verdicts(data_type)
        for gap in self._standing(data_type).gaps():
            if gap.cure is Cure.RETRY_REFUSED and gap.entry:
                counts = retry_refused(self._context, data_type, gap.entry, self._options)
                if counts.handled:
                    yield Finished(data_type, counts.handled, gap.entry.key, counts=counts, entry=gap.entry)

    def _finish(self) -> Iterator[Event]:
        """After a round that stored a dump, and was stopped or failed before it had finished its tables."""
        if not self._has_finished:
            yield from self._context.finish(self._data_types, self._options)

    def _prune(self, data_type: DataType) -> Iterator[Event]:
        """Also after a round that was killed between its load and its pruning."""
        whole = self._standing(data_type).awaits_pruning
        if (
            self._options.prune and whole and whole.dump_version
        ):  # one of unknown age is for a person to judge
            self._context.require_unlocked(data_type, self._options)
            yield from self._loader.prune(data_type, whole)

    # The hourly dumps.

    def _load_hourly_dumps(self) -> Iterator[Event]:
        if not self._settings.metabrainz_token:
            return
        server = hourly.HourlyDumps(self._settings)
        newest = server.newest_packet()
        wanted: dict[int, list[DataType]] = defaultdict(list)
        repeated: set[int] = set()
        for data_type in self._data_types:
            new, again = self._packets_for(data_type, newest)
            repeated |= again
            for packet in new | again:
                wanted[packet].append(data_type)
        self._save()

        search = hourly.Search(server)
        for packet in sorted(wanted):
            sources, failures = search.look_for(packet, wanted[packet])
            yield from failures
            for event in self._apply(packet, sources, rewrite=packet in repeated) if sources else ():
                search.note(event)
                yield event
        for data_type, packets in search.absent.items():
            hourly.give_up_on_absent(self._mirrors[data_type.name], packets, search.latest_seen, time.time())
        if search.latest_seen:
            self._note_carried(search)
        self._save()

    def _note_carried(self, search: hourly.Search) -> None:
        """A type that had no archive in an hourly dump is as current as one that had."""
        standings = [self._standing(each) for each in self._data_types]
        times = [each.dump.made_at for each in standings if each.dump and each.dump.is_hourly]
        newest = max(filter(None, times), default=None)
        for current in standings:
            own = self._mirrors[current.data_type.name]
            has_all = not own.missed and own.awaited.keys() <= set(search.absent[current.data_type])
            if newest and has_all and current.last_packet_included is not None:
                own.carried_at = newest.timestamp()

    def _packets_for(self, data_type: DataType, newest: int) -> tuple[set[int], set[int]]:
        """Those that are awaited, and those that must be applied again."""
        current, own = self._standing(data_type), self._mirrors[data_type.name]
        if current.last_packet_included is None:
            return set(), set()
        hourly.await_packets(own, current.last_packet_included, newest)

        def is_current(packet: int) -> bool:
            """A full dump that is half stored has made those before it useless."""
            return not is_older(DumpVersion(packet, is_hourly=True), current.newest_dump)

        again = [gap.packet for gap in current.gaps() if gap.cure is Cure.APPLY_HOURLY]
        return set(filter(is_current, own.awaited)), set(filter(is_current, again))

    def _apply(self, packet: int, sources: list[Source], *, rewrite: bool) -> Iterator[Event]:
        """One that fails stays awaited. Applied after later ones, it undoes nothing of theirs."""
        options = replace(self._options, rewrite=rewrite, allow_older=False, scope=Scope.UNSTATED)
        for event in self._loader.load(sources, options):
            is_overtaken = isinstance(event, Failed) and isinstance(event.failure, TooOld)
            if isinstance(event, Finished | Failed) and event.data_type:
                own = self._mirrors[event.data_type.name]
                if isinstance(event, Finished) or is_overtaken:
                    own.awaited.pop(packet, None)
                    own.missed.discard(packet)
                else:
                    own.missed.add(packet)
            if not is_overtaken:
                yield event
        self._save()

    def _save(self) -> None:
        def save() -> None:
            with self._context.database.writing() as connection:
                mirror.write(connection, self._mirrors)

        self._context.reporting.retrying(save)

    # The outcome.

    def _say_if_behind(self, data_type: DataType) -> Iterator[Event]:
        current = self._context.note_status(data_type, self._options)
        if gaps := current.gaps(self._mirrors[data_type.name].latest):
            yield Behind(data_type, f"{gaps[0].reason.rstrip('.')}. {self._advice(gaps[0], current)}")
        elif current.why_overdue:
            yield Overdue(data_type, current.why_overdue)

    def _advice(self, gap: Gap, current: Standing) -> str:
        if gap.cure is Cure.READ_DUMP and is_older(self._latest, current.newest_dump):
            return f"The server has only {self._latest}: load the newer dump, or add --allow-older."
        if gap.cure is Cure.APPLY_HOURLY and not self._settings.metabrainz_token:
            return "Set METABRAINZ_TOKEN, or wait for the next full dump."
        if gap.cure is Cure.RETRY_REFUSED:
            return "Mend the cause, and the next sync stores them."
        return (
            "A later dump may mend that." if gap.cure is Cure.OTHER_ARCHIVE else "The next sync tries again."
        )


def _names(data_types: list[DataType]) -> str:
    return ", ".join(each.name for each in data_types)
