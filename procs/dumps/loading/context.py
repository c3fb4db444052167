"""What an import works with, and the work that makes a type's tables ready for it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from db import filling, indexes, mirror, mirror_status
from db.connection import Connection, Database
from db.errors import Contention
from db.imports import standing, verdicts
from db.imports.standing import Standing
from db.indexes import TableIndex
from db.lease import Lease, holder_of
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES, DataType
from db.model.tables import COPY_RUNS, LINKS, RELATIONSHIPS, RUNS
from db.retrying import Retry
from db.tables import runs
from procs.dumps.errors import Busy
from procs.dumps.loading.leases import Leases
from procs.dumps.loading.reporting import Reporting
from procs.dumps.loading.workers import Workers
from procs.dumps.options import LoadOptions
from procs.runtime.board import Dependency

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

    def write[T](
        self,
        statements: Callable[[Connection], T],
        data_type: DataType | None = None,
        *,
        is_chore: bool = True,
    ) -> T:
        def transaction() -> T:
            with self.database.writing(is_chore=is_chore) as connection:
                return statements(connection)

        return self.reporting.retrying(transaction, data_type)

    def save_mirrors(self, mirrors: dict[str, Mirror]) -> None:
        self.write(partial(mirror.write, mirrors=mirrors), is_chore=False)

    def standing(self, data_type: DataType, options: LoadOptions) -> Standing:
        """Reads it, and shows it in the type's report."""
        read = partial(standing.read, data_type=data_type, with_catalogue=options.with_catalogue)
        current = self.read(read, data_type)
        self.reporting.of(data_type).show(current)
        self.reporting.of(data_type).reached(Dependency.DATABASE)
        return current

    def note_status(self, data_type: DataType, options: LoadOptions) -> Standing:
        """For the view `mirror_status`. The standing is read anew, since its age goes by that note."""
        note = partial(mirror_status.note, data_type=data_type, with_catalogue=options.with_catalogue)
        self.write(note, data_type)
        return self.standing(data_type, options)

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

    def build(self, wanted: Iterable[TableIndex], data_type: DataType | None) -> None:
        chores = [partial(indexes.build, wanted=[index]) for index in self.missing(wanted, data_type)]
        self.workers.do_chores(chores, data_type)

    def missing(self, wanted: Iterable[TableIndex], data_type: DataType | None) -> list[TableIndex]:
        return self.reporting.retrying(partial(indexes.missing, self.database, list(wanted)), data_type)

    def merge_runs(
        self, data_types: Iterable[DataType], options: LoadOptions, held: Lease | None = None
    ) -> None:
        """Those of these types and of the types that they embed."""
        homes = [COPY_RUNS, RUNS] if options.with_catalogue else [RUNS]
        wanted = {each for data_type in data_types for each in (data_type, data_type.embedded) if each}
        with_runs = {name for home in homes for name in self.read(partial(runs.types_with, home=home))}
        if options.with_catalogue:
            with_runs |= {each.embedded.name for each in wanted if each.embedded and each.name in with_runs}
        with ExitStack() as cleanup:
            leases = []
            for data_type in ALL_TYPES.values():  # one order, or two loads could wait for each other
                if data_type not in wanted or data_type.name not in with_runs:
                    continue
                if held and held.data_type is data_type:
                    leases.append(held)
                else:
                    taking = self.leases.held(data_type, waits=options.waits_for_others)
                    leases.append(cleanup.enter_context(taking))
            if leases:
                for home in homes:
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
