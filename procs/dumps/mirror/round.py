"""One round of `sync`: each type's standing says what it lacks, and that is fetched and loaded."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial

from db import schema
from db.imports import standing
from db.imports.standing import Cure, Gap, Standing
from db.mirror import Mirror
from db.model.data_types import DataType
from db.model.versions import DumpVersion, is_older
from procs.dumps.download import Url
from procs.dumps.errors import Busy
from procs.dumps.events import Behind, Due, Event, Failed, Finished, Notice, Overdue
from procs.dumps.loading.finishing import finish
from procs.dumps.loading.held_records import retry_refused
from procs.dumps.loading.importing import fingerprint, identity
from procs.dumps.loading.load import Loader
from procs.dumps.mirror.hourly import HourlyStep
from procs.dumps.options import LoadOptions
from procs.dumps.remote import RemoteFolder, latest_in, once_uploaded
from procs.dumps.sources import ImportFiles, Source
from procs.runtime.board import Dependency, State
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings
from procs.runtime.units import size_text


class Round:
    def __init__(
        self,
        settings: Settings,
        options: LoadOptions,
        loader: Loader,
        mirrors: dict[str, Mirror],
        data_types: Iterable[DataType],
    ) -> None:
        self.busy: list[DataType] = []
        self._settings = settings
        self._options = options
        self._loader = loader
        self._context = loader.context
        self._mirrors = mirrors
        self._data_types = list(data_types)  # but for the busy ones
        self._dumps = Url(settings.musicbrainz_dumps_url, settings.download_timeout)
        self._latest: DumpVersion | None = None
        self._has_finished = False

    def run(self) -> Iterator[Event]:
        """No step's failure keeps the next from being taken."""
        reporting = self._context.reporting
        for data_type in self._data_types:  # for the page
            self._standing(data_type)
            reporting.enter(data_type, State.IDLE)
        for step in self._steps():
            try:
                with reporting.hearing_downloads(None):
                    for event in step():
                        self._put_off_if_busy(event)
                        yield event
            except Failure as failure:
                yield Failed(failure)

    def _steps(self) -> list[Callable[[], Iterator[Event]]]:
        if self._options.dry_run or self._options.limit is not None:
            return [self._load_full_dump]
        return [
            partial(self._for_each_type, self._retry_refused),  # which may call for the dump again
            self._load_full_dump,
            self._finish,
            partial(self._for_each_type, self._prune),
            self._load_hourly_dumps,
            partial(self._for_each_type, self._say_if_behind),
        ]

    def _put_off_if_busy(self, event: Event) -> None:
        if isinstance(event, Failed) and isinstance(event.failure, Busy) and event.data_type:
            self.busy.append(event.data_type)
            self._data_types = [each for each in self._data_types if each not in self.busy]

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
        return self._context.standing(data_type, self._options)

    # The full dump.

    @cached_property
    def _folder(self) -> RemoteFolder:
        return RemoteFolder(self._dumps / str(self._latest))

    def _load_full_dump(self) -> Iterator[Event]:
        self._latest = latest = latest_in(self._dumps, "MUSICBRAINZ_DUMPS_URL")
        self._context.reporting.forget_failures(None, Dependency.DUMP_SERVER)
        self._note_latest()
        reasons = {each: reason for each in self._data_types if (reason := self._why_load(each))}
        if not reasons:
            return
        if self._options.dry_run:
            yield from (Due(data_type, reason) for data_type, reason in reasons.items())
        for reason in dict.fromkeys(reasons.values()):
            yield Notice(f"{_names(each for each in reasons if reasons[each] == reason)}: {reason}.")

        folder = once_uploaded(latest, lambda: self._folder)
        sources: list[Source] = []
        for data_type in reasons:
            try:
                source = once_uploaded(latest, partial(folder.archive, data_type))
                self._require_worth_reading(source)
                sources.append(source)
            except Failure as failure:
                yield Failed(failure, data_type)
        if not sources:
            return
        size = size_text(sum(source.size or 0 for source in sources))
        names = _names(source.data_type for source in sources)
        yield Notice(f"The dump {latest} has {size} to download for {names}.")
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
            own.latest = self._latest if is_due else None
            own.asked_at = time.time()
        if not self._options.dry_run:
            self._context.save_mirrors(self._mirrors)
            for data_type in self._data_types:
                self._context.note_status(data_type, self._options)

    def _why_load(self, data_type: DataType) -> str | None:
        current = self._standing(data_type)
        if is_older(self._latest, current.newest_dump):
            return "it goes back, as --allow-older asks" if self._options.allow_older else None
        for gap in current.gaps(self._mirrors[data_type.name].latest):
            if gap.cure is Cure.READ_DUMP:
                return gap.reason
            is_of_full_dump = gap.entry == current.last_read
            if gap.cure is Cure.OTHER_ARCHIVE and is_of_full_dump and self._is_replaced(gap, data_type):
                return f"{gap.reason}, and its archive has been replaced"
        is_from_pipeline = current.last_read and current.last_read.is_from_pipeline
        if self._settings.metabrainz_token and is_from_pipeline and current.last_packet_included is None:
            return "the pipeline does not say which hourly dumps follow its dump"
        return "it is written again, as --rewrite asks" if self._options.rewrite else None

    def _is_replaced(self, gap: Gap, data_type: DataType) -> bool:
        assert gap.entry
        with suppress(Failure):
            files = ImportFiles(data_type, [self._folder.archive(data_type)])
            return identity(files, self._options) != gap.entry.source
        return False

    def _require_worth_reading(self, source: Source) -> None:
        reason = self._standing(source.data_type).why_not_read_again(fingerprint(source))
        if reason and not self._options.rewrite:
            raise Failure(
                f"{reason.rstrip('.')}. That happened twice, so it is tried once a day until it changes."
            )

    # The other steps.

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
            yield from finish(self._context, self._data_types, self._options)

    def _prune(self, data_type: DataType) -> Iterator[Event]:
        """Also after a round that was killed between its load and its pruning."""
        whole = self._standing(data_type).awaits_pruning
        # One of unknown age is for a person to judge.
        if self._options.prune and whole and whole.dump_version:
            self._context.require_unlocked(data_type, self._options)
            yield from self._loader.prune(data_type, whole)

    def _load_hourly_dumps(self) -> Iterator[Event]:
        if self._settings.metabrainz_token:
            step = HourlyStep(self._settings, self._options, self._loader, self._mirrors)
            yield from step.run(self._data_types)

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


def _names(data_types: Iterable[DataType]) -> str:
    return ", ".join(each.name for each in data_types)
