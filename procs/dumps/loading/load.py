"""A whole load: its types side by side on a few threads, all served by the same worker processes."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from db.connection import Database
from db.imports import pruning
from db.model.data_types import DataType
from db.model.imports import Import
from db.model.versions import is_older
from procs.dumps.dump_file import with_schema_numbers
from procs.dumps.errors import Busy, DatabaseUnfit
from procs.dumps.events import Event, Failed, Finished, Notice, Pruned
from procs.dumps.loading import capacity, disk
from procs.dumps.loading.context import Context
from procs.dumps.loading.finishing import finish
from procs.dumps.loading.importing import Importer, too_old
from procs.dumps.loading.leases import Leases
from procs.dumps.loading.reporting import Reporting
from procs.dumps.loading.workers import Workers
from procs.dumps.options import LoadOptions
from procs.dumps.sources import ImportFiles, Source, as_dumps
from procs.runtime.board import Dependency, State
from procs.runtime.database import new_database
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings


class Loader:
    """The schema must be up to date, and the fork server running. Workers start when there is work."""

    def __init__(
        self, settings: Settings, database: Database, reporting: Reporting, options: LoadOptions
    ) -> None:
        self._reporting = reporting
        self._is_closed = False
        self._cleanup = ExitStack()
        if options.dry_run:
            workers, types_at_once = capacity.of_machine(options)
        else:
            workers, types_at_once = reporting.retrying(
                partial(capacity.of_database, settings, options, database, reporting.say)
            )
        others = [new_database(settings) for _ in range(types_at_once - 1)]
        for each in [database, *others]:
            each.compresses_wal = True
        for each in others:
            self._cleanup.callback(each.abandon)
        reporting.spare_databases = [database, *others]
        leases = self._cleanup.enter_context(closing(Leases(new_database(settings), reporting)))
        pool = self._cleanup.enter_context(closing(Workers(settings, workers, reporting)))
        self.context = Context(database, pool, leases, reporting)
        self._contexts = [self.context, *(replace(self.context, database=each) for each in others)]

    def close(self) -> None:
        self._is_closed = True
        self._cleanup.close()

    def load_named(self, sources: Sequence[Source], options: LoadOptions) -> Iterator[Event]:
        """For the files that a user has named. Raises TooOld, before anything is written, if need be."""
        if options.dry_run:
            yield from self.load(sources, options)
            return
        self._queue(sources)  # already, since the steps below can wait for a lock
        current = self._without_outdated(sources, options)
        yield from (
            Notice(f"Leaving out {each}: a newer dump is stored.") for each in sources if each not in current
        )
        yield from self.announce_disk(current, options)
        for data_type in dict.fromkeys(source.data_type for source in current):
            self.context.note_status(data_type, options)  # so that one which fails has a row too
        imports: dict[DataType, list[Import]] = defaultdict(list)
        for event in self.load(current, options):
            if isinstance(event, Finished) and event.entry:
                imports[event.data_type].append(event.entry)
            yield event
        if options.prune:
            # Only now, because what has left one type's lines may have moved into another's.
            for data_type, own in imports.items():
                whole = self.context.standing(data_type, options).awaits_pruning
                if whole and any(entry.id == whole.id for entry in own):
                    yield from self.prune(data_type, whole)

    def load(
        self, sources: Sequence[Source], options: LoadOptions, also_finishing: Sequence[DataType] = ()
    ) -> Iterator[Event]:
        """A type's failure is an event, and costs no other type. Runs are best merged all together."""
        data_types = list(_imports_by_type(sources))
        self._queue(sources)
        try:
            if options.dry_run:
                yield from self._import_all(sources, options)
                return
            with self._reporting.hearing_downloads(None):
                sources = with_schema_numbers(sources)
            to_finish = list(dict.fromkeys([*data_types, *also_finishing]))
            for event in self._import_all(sources, options):
                if isinstance(event, Failed) and isinstance(event.failure, Busy | DatabaseUnfit):
                    to_finish = [each for each in to_finish if each is not event.data_type]
                yield event
            yield from finish(self.context, to_finish, options)
        finally:
            for data_type in data_types:
                self._reporting.enter(data_type, State.IDLE)

    def prune(self, data_type: DataType, whole: Import) -> Iterator[Event]:
        outcome = self._reporting.retrying(
            partial(pruning.prune_by, self.context.database, data_type, whole), data_type
        )
        if outcome.removed or whole.vanished:
            self._reporting.of(data_type).report.prune_problem = outcome.problem
            yield Pruned(data_type, outcome.removed, outcome.problem)

    def announce_disk(self, sources: Sequence[Source], options: LoadOptions) -> Iterator[Event]:
        if sources and options.limit is None:
            yield disk.announce(self.context, sources, options)

    def _queue(self, sources: Sequence[Source]) -> None:
        for source in sources:
            self._reporting.enter(source.data_type, State.QUEUED, source.version)

    def _without_outdated(self, sources: Sequence[Source], options: LoadOptions) -> list[Source]:
        """An older dump is left out if a current one of its type comes with it, and is refused otherwise."""
        if options.allow_older:
            return list(sources)
        current = []
        for data_type in dict.fromkeys(source.data_type for source in sources):
            stored = self.context.standing(data_type, options)
            own = [source for source in sources if source.data_type is data_type]
            kept = [each for each in own if not is_older(each.version, stored.newest_dump)]
            if not kept:
                assert stored.newest_dump
                raise too_old(own[0], own[0].version, stored.newest_dump)
            current += kept
        return [source for source in sources if source in current]

    def _import_all(self, sources: Sequence[Source], options: LoadOptions) -> Iterator[Event]:
        waiting = deque(_imports_by_type(sources).values())
        crashes: list[Exception] = []
        for context in self._contexts:
            arguments = (context, waiting, options, crashes)
            threading.Thread(target=self._work, args=arguments, daemon=True).start()
        for _ in self._contexts:
            yield from iter(self._reporting.events.get, None)  # each thread ends with None
            if crashes:
                raise crashes[0]

    def _work(
        self,
        context: Context,
        waiting: deque[list[ImportFiles]],
        options: LoadOptions,
        crashes: list[Exception],
    ) -> None:
        try:
            while not self._is_closed:
                try:
                    imports = waiting.popleft()
                except IndexError:
                    return
                self._import_type(context, imports, options)
        except Exception as crash:
            crashes.append(crash)
        finally:
            self._reporting.events.put(None)

    def _import_type(self, context: Context, imports: list[ImportFiles], options: LoadOptions) -> None:
        data_type, reporting = imports[0].data_type, self._reporting
        reporting.forget_failures(data_type)
        try:
            with reporting.hearing_downloads(data_type):
                for files in imports:  # a later dump builds on an earlier one, so a failure ends them all
                    reporting.enter(data_type, State.WORKING, files.version)
                    reporting.emit(Importer(context, files, options).run())
            reporting.enter(data_type, State.FINISHING)
        except MemoryError:
            self._give_up(data_type, Failure(f"{data_type.name}: out of memory."))
        except Failure as failure:
            self._give_up(data_type, failure)

    def _give_up(self, data_type: DataType, failure: Failure) -> None:
        self._reporting.forget_failures(data_type, Dependency.DUMP_SERVER)  # it no longer waits for that
        self._reporting.emit(Failed(failure, data_type))
        self._reporting.enter(data_type, State.IDLE)


def _imports_by_type(sources: Sequence[Source]) -> dict[DataType, list[ImportFiles]]:
    """The largest type comes first, as it ends last."""
    by_type: dict[DataType, list[ImportFiles]] = defaultdict(list)
    for dump in as_dumps(sources):
        for files in dump:
            by_type[files.data_type].append(files)
    order = sorted(by_type, key=lambda data_type: -(by_type[data_type][0].size or 0))
    return {data_type: by_type[data_type] for data_type in order}
