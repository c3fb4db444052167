"""What an import works with, and the work on a type's tables that comes before and after it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from db import copies, filling, indexes, mirror_status
from db.connection import Connection, Database
from db.errors import Contention
from db.imports import marks, pruning, standing, verdicts
from db.imports.standing import Standing
from db.indexes import TableIndex
from db.lease import Lease, holder_of
from db.model.data_types import ALL_TYPES, DataType
from db.model.tables import COPY_RUNS, LINKS, RELATIONSHIPS, RUNS, Table
from db.retrying import Retry
from db.search import schema as search
from db.tables import runs
from procs.dumps.errors import Busy
from procs.dumps.events import Event, Failed, Notice
from procs.dumps.loading.leases import Leases
from procs.dumps.loading.reporting import Reporting
from procs.dumps.loading.workers import Workers
from procs.dumps.options import LoadOptions
from procs.runtime.board import Dependency
from procs.runtime.database import announce_search
from procs.runtime.errors import Failure

_LOCK_PATIENCE_SECONDS = 2


@dataclass
class Context:
    """All but the connection is shared with the load's other threads."""

    database: Database
    workers: Workers
    leases: Leases
    reporting: Reporting

    def read[T](self, query: Callable[[Connection], T], data_type: DataType | None = None) -> T:
        def transaction() -> T:
            with self.database.reading() as connection:
                return query(connection)

        return self.reporting.retrying(transaction, data_type)

    def write[T](self, statements: Callable[[Connection], T], data_type: DataType | None = None) -> T:
        def transaction() -> T:
            with self.database.writing(is_chore=True) as connection:
                return statements(connection)

        return self.reporting.retrying(transaction, data_type)

    def standing(self, data_type: DataType, *, with_catalogue: bool) -> Standing:
        """Reads it, and shows it in the type's report."""
        read = partial(standing.read, data_type=data_type, with_catalogue=with_catalogue)
        current = self.read(read, data_type)
        self.reporting.of(data_type).show(current)
        self.reporting.of(data_type).reached(Dependency.DATABASE)
        return current

    def note_status(self, data_type: DataType, options: LoadOptions) -> Standing:
        """For the view `mirror_status`."""
        self.write(
            partial(mirror_status.note, data_type=data_type, with_catalogue=options.with_catalogue), data_type
        )
        return self.standing(data_type, with_catalogue=options.with_catalogue)

    def give_verdicts(self, data_type: DataType) -> None:
        self.reporting.retrying(partial(verdicts.give_verdicts, self.database, data_type), data_type)

    def require_unlocked(self, data_type: DataType, options: LoadOptions) -> None:
        """Raises Busy if someone's lock would hold the type up, unless the options say to wait for that."""

        def lock() -> None:
            with self.database.writing([data_type.table, LINKS, RELATIONSHIPS]):
                pass

        def is_unlocked() -> bool:
            with suppress(Contention):
                Retry(Contention, _LOCK_PATIENCE_SECONDS).call(lock)
                return True
            return False

        if not (options.waits_for_others or self.reporting.retrying(is_unlocked, data_type)):
            raise Busy(f"{data_type.name}: another session holds a lock on its tables, so it comes later.")

    @contextmanager
    def taking(self, data_type: DataType, options: LoadOptions) -> Iterator[Lease]:
        self.require_unlocked(data_type, options)
        with self.leases.held(data_type, waits=options.waits_for_others) as lease:
            yield lease

    # Before an import.

    def prepare_to_merge(self, lease: Lease, options: LoadOptions) -> None:
        self.merge_runs([lease.data_type], options, lease)
        if options.with_catalogue:
            self.build_for_merging(lease.data_type)

    def build_for_merging(self, data_type: DataType) -> None:
        def is_host_filling(connection: Connection) -> bool:
            """The index is the host's, and would slow that down."""
            host = data_type.embedding and data_type.embedding.host
            if not host or standing.read(connection, host, with_catalogue=True).is_filled:
                return False
            return holder_of(connection, host).is_wanted_by_load

        if not self.read(is_host_filling):
            self.build(indexes.for_merging(data_type), data_type)

    def merge_runs(
        self, data_types: Iterable[DataType], options: LoadOptions, held: Lease | None = None
    ) -> None:
        """Those of these types and of the types that they embed. Leases are taken in one order."""
        wanted = {each for data_type in data_types for each in (data_type, data_type.embedded) if each}
        homes = [COPY_RUNS, RUNS] if options.with_catalogue else [RUNS]
        names = {name for home in homes for name in self.read(partial(runs.types_with, home=home))}
        if options.with_catalogue:
            names |= {each.embedded.name for each in wanted if each.embedded and each.name in names}
        with ExitStack() as cleanup:
            leases = [
                held
                if held and held.data_type is each
                else cleanup.enter_context(self._taking_again(each, options))
                for each in ALL_TYPES.values()
                if each in wanted and each.name in names
            ]
            for home in homes if leases else ():
                self._merge_shares(leases, home)

    def _merge_shares(self, leases: list[Lease], home: str) -> None:
        """Each step is retried by itself, since our connection may not outlast the merge."""
        chores = self.reporting.retrying(partial(filling.shares_to_merge, self.database, leases, home))
        if not chores:
            return
        if home == COPY_RUNS:  # a copy that differs from a stored one makes us look for its holders
            hosts = [lease.data_type for lease in leases if lease.data_type.embedded]
            self.build([index for host in hosts for index in indexes.for_merging(host)], None)
        self.workers.do_chores(chores, None)
        self.reporting.retrying(partial(filling.clear_runs, self.database, leases, home))

    def _taking_again(self, data_type: DataType, options: LoadOptions) -> AbstractContextManager[Lease]:
        return self.leases.held(data_type, waits=options.waits_for_others)

    # After it.

    def finish_own_tables(self, data_type: DataType, options: LoadOptions) -> None:
        """This need not wait for the other types."""
        if options.with_catalogue:
            self.build(indexes.of_own_tables(data_type), data_type)
        children = data_type.child_tables if options.with_catalogue else ()
        self._analyze([data_type.table, *children], data_type)

    def finish(self, data_types: Sequence[DataType], options: LoadOptions) -> Iterator[Event]:
        """All that is left when these types have been read. Any later load or sync can do it instead."""
        standings = [self.standing(each, with_catalogue=options.with_catalogue) for each in data_types]
        try:
            self.merge_runs(data_types, options)
            for embedded in {each.copied for each in data_types if each.copied and options.with_catalogue}:
                yield from self._settle(embedded)
        except Failure as failure:
            for each in standings:
                if each.unfinished or each.data_type.copied:
                    yield Failed(failure, each.data_type)
            return
        to_index = [
            each.data_type for each in standings if options.with_catalogue and not each.is_half_filled
        ]
        unlocked = []
        for current in standings:
            try:
                missing = (
                    self._missing(indexes.of_type(current.data_type), None)
                    if current.data_type in to_index
                    else []
                )
                if missing or current.unfinished:
                    self.require_unlocked(current.data_type, options)
                    unlocked.append((current, missing))
            except Failure as failure:
                yield Failed(failure, current.data_type)
        wanted = dict.fromkeys(index for _, missing in unlocked for index in missing)
        builds = {
            index: self.workers.start_chore(partial(indexes.build, wanted=[index]), None) for index in wanted
        }
        for current, missing in unlocked:
            try:
                self._finish_type(current, options, [builds[index] for index in missing])
            except Failure as failure:
                yield Failed(failure, current.data_type)
        try:
            yield from self._build_for_search()
        except Failure as failure:
            yield Failed(failure)

    def build(self, wanted: Iterable[TableIndex], data_type: DataType | None) -> None:
        chores = [partial(indexes.build, wanted=[index]) for index in self._missing(wanted, data_type)]
        self.workers.do_chores(chores, data_type)

    def _finish_type(self, current: Standing, options: LoadOptions, builds: list[Future[None]]) -> None:
        data_type = current.data_type
        wait(builds)
        self._analyze(
            [*data_type.tables(with_catalogue=options.with_catalogue), LINKS, RELATIONSHIPS], data_type
        )
        for build in builds:
            build.result()
        if current.unfinished:
            self.write(
                partial(marks.note_finished, data_type=data_type, import_id=current.unfinished), data_type
            )
        self.note_status(data_type, options)

    def _build_for_search(self) -> Iterator[Event]:
        """For all types, since search may just have been switched on. One that is being filled must wait."""

        def is_being_filled(connection: Connection, data_type: DataType) -> bool:
            host = data_type.embedding.host if data_type.embedding else data_type
            current = standing.read(connection, host, with_catalogue=True)
            return current.is_half_filled and current.last_load is not None

        find = partial(search.missing_indexes, self.database)
        if not self.reporting.retrying(partial(find, ALL_TYPES.values())):
            return
        ready = [
            each for each in ALL_TYPES.values() if not self.read(partial(is_being_filled, data_type=each))
        ]
        if missing := self.reporting.retrying(partial(find, ready)):
            yield Notice(announce_search(self.read(partial(search.cost_of, missing=missing))))
            self.build(missing, None)

    def _settle(self, embedded: DataType) -> Iterator[Event]:
        while self.write(partial(copies.settle_some, data_type=embedded)):
            pass
        outcome = self.reporting.retrying(partial(pruning.remove_unheld, self.database, embedded))
        if outcome.problem:
            yield Notice(f"{embedded.name}: {outcome.problem}")

    def _missing(self, wanted: Iterable[TableIndex], data_type: DataType | None) -> list[TableIndex]:
        return self.reporting.retrying(partial(indexes.missing, self.database, list(wanted)), data_type)

    def _analyze(self, tables: list[Table], data_type: DataType) -> None:
        stale = self.reporting.retrying(
            partial(indexes.with_stale_statistics, self.database, tables), data_type
        )
        self.workers.do_chores([partial(indexes.analyze, table=table) for table in stale], data_type)
