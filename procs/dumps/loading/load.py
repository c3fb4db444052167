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
        self._queue(sources)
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
                whole = self.context.standing(data_type, with_catalogue=options.with_catalogue).awaits_pruning
                if whole and any(entry.id == whole.id for entry in own):
                    yield from self.prune(data_type, whole)

    def load(
        self, sources: Sequence[Source], options: LoadOptions, also_finishing: Sequence[DataType] = ()
    ) -> Iterator[Event]:
        """A type's failure is an event, and costs no other type. Runs are best merged all together."""
        self._queue(sources)
        if not options.dry_run:
            with self._reporting.hearing_downloads(None):
                sources = with_schema_numbers(sources)
        waiting = deque(_by_type_in_starting_order(sources))
        data_types, held_up = [imports[0].data_type for imports in waiting], set()
        crashes: list[Exception] = []
        for context in self._contexts:
            threading.Thread(
                target=self._work, args=(context, waiting, options, crashes), daemon=True
            ).start()
        for _ in self._contexts:
            while event := self._reporting.events.get():
                if isinstance(event, Failed) and isinstance(event.failure, Busy | DatabaseUnfit):
                    held_up.add(event.data_type)
                if isinstance(event, Failed):
                    self._reporting.note_failure(event)
                yield event
            if crashes:
                raise crashes[0]
        if not options.dry_run:
            finishing = dict.fromkeys([*data_types, *also_finishing])
            yield from self.context.finish([each for each in finishing if each not in held_up], options)
        for data_type in data_types:
            self._reporting.of(data_type).report.loading = None
            self._reporting.of(data_type).enter(State.IDLE)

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
            reporter = self._reporting.of(source.data_type)
            reporter.report.loading = str(source.version) if source.version else None
            reporter.enter(State.QUEUED)

    def _without_outdated(self, sources: Sequence[Source], options: LoadOptions) -> list[Source]:
        """An older dump is left out if a current one of its type comes with it, and is refused otherwise."""
        if options.allow_older:
            return list(sources)
        current = []
        for data_type in dict.fromkeys(source.data_type for source in sources):
            stored = self.context.standing(data_type, with_catalogue=options.with_catalogue)
            own = [source for source in sources if source.data_type is data_type]
            kept = [each for each in own if not is_older(each.version, stored.newest_dump)]
            if not kept:
                assert stored.newest_dump
                raise too_old(own[0], own[0].version, stored.newest_dump)
            current += kept
        return [source for source in sources if source in current]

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
        data_type = imports[0].data_type
        reporter = self._reporting.of(data_type)
        reporter.enter(State.WORKING)
        self._reporting.forget_failures(data_type)
        afterwards = State.IDLE
        try:
            with self._reporting.hearing_downloads(data_type):
                for files in imports:  # a later dump builds on an earlier one, so a failure ends them all
                    reporter.report.loading = str(files.version) if files.version else None
                    self._reporting.emit(Importer(context, files, options).run())
            afterwards = State.FINISHING
        except MemoryError:
            self._reporting.emit(Failed(Failure(f"{data_type.name}: out of memory."), data_type))
        except Failure as failure:
            self._reporting.forget_failures(data_type, Dependency.DUMP_SERVER)
            self._reporting.emit(Failed(failure, data_type))
        finally:
            reporter.report.progress = None
            if afterwards is State.IDLE:
                reporter.report.loading = None
            reporter.enter(afterwards)


def _by_type_in_starting_order(sources: Sequence[Source]) -> list[list[ImportFiles]]:
    """The largest type starts first, as it ends last."""
    by_type: dict[DataType, list[ImportFiles]] = defaultdict(list)
    for dump in as_dumps(sources):
        for files in dump:
            by_type[files.data_type].append(files)
    order = sorted(by_type, key=lambda kind: -(by_type[kind][0].size or 0))
    return [by_type[kind] for kind in order]
