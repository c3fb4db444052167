"""One import of a load, from taking its type to its verdict."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from xxhash import xxh3_128_hexdigest

from db import held, indexes, ordering
from db.connection import Connection, Database, has_rows
from db.errors import Contention
from db.imports import ledger, markers, standing, verdicts
from db.imports.markers import Ending
from db.imports.standing import Standing
from db.lease import Lease
from db.model.data_types import DataType
from db.model.envelopes import Arrival, Batch, Counts, Envelope, Origin, Scope, of_one_kind
from db.model.imports import FULL_STATES, Import, ImportState
from db.model.messages import Marker
from db.model.records import MAPPING_VERSION
from db.model.tables import LINKS, RELATIONSHIPS, Table
from db.model.versions import DumpVersion
from db.retrying import Retry
from db.writer import WriteOptions
from procs.dumps.dump_file import KNOWN_SCHEMA_NUMBER
from procs.dumps.errors import BadFile, Busy, TooOld, WrongChecksum
from procs.dumps.events import BadLines, Event, Finished, Notice
from procs.dumps.loading.leases import Leases
from procs.dumps.loading.reporting import Reporting
from procs.dumps.loading.workers import Destination, Workers
from procs.dumps.options import LoadOptions
from procs.dumps.reader import Reader, Result, Task
from procs.dumps.sources import File, ImportFiles, Source
from procs.dumps.translate import CATALOGUE_VERSION
from procs.ingest.ingest import Ingest, Job, Meter
from procs.ingest.pool import Pool
from procs.runtime.board import Dependency
from procs.runtime.errors import Failure

T = TypeVar("T")

_MOST_EXAMPLES = 10
_LOCK_PATIENCE_SECONDS = 2


@dataclass
class Context:
    """What an import works with. All but the connection is shared with the load's other threads."""

    database: Database
    workers: Workers
    leases: Leases
    reporting: Reporting
    unwritten_entities: set[str]  # each type is taken out as it is begun

    def standing(self, data_type: DataType, *, with_catalogue: bool) -> Standing:
        """Reads it, and shows it in the type's report."""

        def read() -> Standing:
            with self.database.reading() as connection:
                return standing.read(connection, data_type, with_catalogue=with_catalogue)

        current = self.reporting.retrying(read, data_type)
        self.reporting.of(data_type).show(current)
        self.reporting.of(data_type).reached(Dependency.DATABASE)
        return current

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

    def finish_tables(self, data_type: DataType, *, with_catalogue: bool) -> None:
        """Build the indexes that are missing, and renew the statistics."""
        if with_catalogue:
            self.build_indexes(data_type)
        self.analyze([data_type.table, *(data_type.child_tables if with_catalogue else ())], data_type)

    def missing_indexes(self, data_type: DataType) -> list[indexes.TableIndex]:
        return self.reporting.retrying(partial(indexes.missing, self.database, data_type), data_type)

    def build_indexes(self, data_type: DataType) -> None:
        chores = [partial(indexes.build, wanted=[index]) for index in self.missing_indexes(data_type)]
        self.workers.do_chores(chores, data_type)

    def analyze(self, tables: list[Table], data_type: DataType | None) -> None:
        stale = self.reporting.retrying(
            partial(indexes.with_stale_statistics, self.database, tables), data_type
        )
        self.workers.do_chores([partial(indexes.analyze, table=table) for table in stale], data_type)


def too_old(source: Source, version: DumpVersion | None, newer: DumpVersion) -> TooOld:
    return TooOld(
        f"{source} is from {version}, which is older than {newer} in the database."
        " Add --allow-older to go back on purpose."
    )


def identity(files: ImportFiles, options: LoadOptions) -> str | None:
    """The same for two loads only if they would write the same."""
    sources = [source.identity for source in files.sources]
    if None in sources or options.limit is not None:
        return None
    mapping = (options.with_catalogue, options.scope.value, MAPPING_VERSION, CATALOGUE_VERSION)
    return xxh3_128_hexdigest(ascii((sources, mapping)).encode())


def fingerprint(source: Source) -> str:
    """The same for as long as a file that was bad would be bad again."""
    signs = (str(source), source.identity, source.size, source.stamp, KNOWN_SCHEMA_NUMBER)
    return xxh3_128_hexdigest(ascii(signs).encode())


class Importer:
    def __init__(self, context: Context, files: ImportFiles, options: LoadOptions) -> None:
        self._context = context
        self._database = context.database
        self._emit = context.reporting.emit
        self._files = files
        self._options = options
        self._data_type = files.data_type
        self._write_options = WriteOptions()
        self._reader = self._new_reader(self._emit)

    def run(self) -> Finished:
        if self._options.dry_run:
            self._reader.submit = partial(self._context.workers.submit, destination=None)
            self._read()
            return self._reader.finished
        if finished := self._as_loaded_before(self._standing()):
            return finished
        try:
            with self._context.taking(self._data_type, self._options) as lease:
                current = self._standing()  # another load may have done it while we waited
                return self._as_loaded_before(current) or self._import(lease, current)
        finally:
            self._standing()

    def _as_loaded_before(self, current: Standing) -> Finished | None:
        source = identity(self._files, self._options)
        if source is None or self._options.rewrite:
            return None
        if self._options.allow_older and current.recent and current.recent[0].source != source:
            return None
        if not (entry := current.loaded_from(source, self._files.version)):
            return None
        self._finish_tables()  # that load may have been stopped before it could
        records = entry.expected or 0
        counts = Counts(unchanged=records)
        return Finished(self._data_type, records, entry.key, counts=counts, entry=entry, was_passed_over=True)

    def _import(self, lease: Lease, current: Standing) -> Finished:
        self._context.unwritten_entities.discard(self._data_type.entity)
        has_entities = self._retrying(self._has_entities)
        rewrite = self._options.rewrite or (current.needs_rewrite and has_entities)
        self._write_options = WriteOptions(rewrite=rewrite)
        # An empty table has nothing to lose to a misread line, so a pipe is spared its temporary copy.
        is_file = all(isinstance(source.location, File) for source in self._files.sources)
        self._reader.schema_number_first = has_entities or (is_file and self._options.limit is None)
        first = self._store(lease, current)
        if not (first.entry and first.entry.extra_copies and self._reader.was_out_of_order):
            return first

        # Blocks are written in any order, since a dump has each MBID once. This one does not.
        if not all(source.identity for source in self._files.sources):
            raise Failure(
                f"{self._files.sources[0]} holds some MBIDs more than once, and their last lines may not have"
                " won: save it as a file, and load that."
            )
        self._emit(
            Notice(f"{self._data_type.name}: some MBIDs come more than once, so it is read again, in order")
        )
        self._reader = self._new_reader(
            lambda event: None if isinstance(event, BadLines) else self._emit(event)
        )
        self._reader.workers = 0
        self._write_options = WriteOptions(rewrite=True)
        return replace(self._store(lease, current), counts=first.counts)

    def _store(self, lease: Lease, before: Standing) -> Finished:
        reader = self._reader
        reader.submit = partial(self._submit, lease)
        reader.on_start = lambda source, origin: self._retrying(partial(self._begin, lease, source, origin))
        self._prepare_indexes()
        try:
            unreadable = self._read()
        except Failure as failure:
            with suppress(Failure):  # the first says more
                if not isinstance(failure, TooOld):
                    self._retrying(partial(self._note_failure, lease, failure, before))
                self._finish_tables()  # for what was stored before
            raise
        # It ends first, so that trouble with an index never costs a second reading.
        reader.finished.entry = self._retrying(partial(self._end, lease, unreadable, before.damaged_tables))
        self._finish_tables()
        return reader.finished

    def _new_reader(self, emit: Callable[[Event], None]) -> Reader:
        options = self._options
        return Reader(
            self._files,
            options,
            emit,
            with_catalogue=options.with_catalogue,
            validates=options.dry_run,
            schema_number_first=False,
            workers=self._context.workers.count,
        )

    def _read(self) -> int:
        """Returns how many lines were unreadable."""
        reader, unreadable = self._reader, 0
        with_skipped_items: dict[Source, list[str]] = {}
        for source, result in reader.results():
            reader.finished.counts += result.counts + Counts(dead_lettered=len(result.bad_lines))
            unreadable += result.unreadable
            self._context.reporting.add(self._data_type, result, reader.expected)
            if result.with_skipped_items:
                examples = with_skipped_items.get(source, []) + result.with_skipped_items
                with_skipped_items[source] = examples[:_MOST_EXAMPLES]
        for source, examples in with_skipped_items.items():
            those = f"such as those of {', '.join(examples)}"
            self._emit(Notice(f"{source}: unusable relations or links were left out, {those}"))
        return unreadable

    def _submit(self, lease: Lease, task: Task) -> Future[Result]:
        assert self._reader.origin
        options = replace(self._write_options, unwritten_entities=frozenset(self._context.unwritten_entities))
        destination = Destination(lease, self._reader.origin, options, self._reader.expected)
        return self._context.workers.submit(task, destination)

    def _begin(self, lease: Lease, source: Source, origin: Origin) -> None:
        """Only now does a pipe or a download show how old it is."""
        data_type, options = self._data_type, self._options
        is_full_dump = bool(origin.version and not origin.version.is_hourly)
        with lease.writing(self._database) as connection:
            current = standing.read(connection, data_type, with_catalogue=options.with_catalogue)
            if not origin.allow_older and (newer := ordering.newer_dump(connection, data_type, origin)):
                raise too_old(source, origin.version, newer)
            entry = markers.import_for(connection, data_type, origin)
            mends = (
                is_full_dump
                and origin.scope is not Scope.UPDATE
                and (self._write_options.rewrite or current.needs_rewrite or current.damaged_tables)
            )
            ledger.update(
                connection,
                entry.id,
                source=identity(self._files, options),
                has_catalogue=options.with_catalogue,
                starts_over=entry.starts_over or bool(mends),
            )
        self._standing()

    def _note_failure(self, lease: Lease, failure: Failure, before: Standing) -> None:
        source = self._files.sources[0]
        if not (self._reader.origin or isinstance(failure, BadFile)):
            return
        origin = self._reader.origin or Origin(uuid.uuid4().hex, source.version)
        with lease.writing(self._database, locks_tables=False) as connection:
            if isinstance(failure, WrongChecksum):
                ordering.set_newest_dump(connection, self._data_type, before.newest_dump)
            ledger.update(
                connection,
                ledger.find_or_open(connection, self._data_type, origin).entry.id,
                state=ImportState.FAILED.value,
                reason=str(failure).encode(errors="replace").decode().replace("\0", "")[:1000],
                source=fingerprint(source) if isinstance(failure, BadFile) else None,
                has_catalogue=self._options.with_catalogue,
            )

    def _end(self, lease: Lease, unreadable: int, damaged_tables: list[str]) -> Import:
        data_type, origin = self._data_type, self._reader.origin
        refused = self._reader.finished.counts.dead_lettered  # the ledger counts a repeated task's twice
        with lease.writing(self._database) as connection:
            markers.apply(
                connection, data_type, Ending(Marker("file_complete", self._reader.finished.records), origin)
            )
            ledger.update(
                connection,
                self._entry(connection).id,
                unreadable=unreadable,
                dead_lettered=refused,
                is_unchecked=not self._reader.is_checked,
            )
        verdicts.give_verdicts(self._database, data_type)
        with lease.writing(self._database, locks_tables=False) as connection:
            entry = self._entry(connection)
            if entry.state in FULL_STATES:
                standing.note_mended(connection, data_type, entry, damaged_tables)
            gaps = standing.read(connection, data_type, with_catalogue=entry.has_catalogue).gaps()
            held.forget_kept(connection, data_type, [gap.entry.id for gap in gaps if gap.entry])
        return entry

    def _entry(self, connection: Connection) -> Import:
        entry = ledger.find(connection, self._data_type, self._reader.origin)
        assert entry
        return entry

    def _has_entities(self) -> bool:
        with self._database.reading() as connection:
            return has_rows(connection, self._data_type.table)

    def _prepare_indexes(self) -> None:
        if not self._options.with_catalogue:
            return
        self._retrying(partial(indexes.require_buildable, self._database, self._data_type))
        if self._write_options.rewrite:
            # It deletes every entity's child rows, and must be able to find them.
            self._context.build_indexes(self._data_type)
        else:
            are_empty = self._retrying(partial(indexes.prepare_for_load, self._database, self._data_type))
            self._write_options = replace(self._write_options, children_began_empty=are_empty)

    def _finish_tables(self) -> None:
        self._context.finish_tables(self._data_type, with_catalogue=self._options.with_catalogue)

    def _standing(self) -> Standing:
        return self._context.standing(self._data_type, with_catalogue=self._options.with_catalogue)

    def _retrying(self, job: Callable[[], T]) -> T:
        return self._context.reporting.retrying(job, self._data_type)


def retry_refused(context: Context, data_type: DataType, entry: Import, options: LoadOptions) -> Counts:
    """Write again those of an import's refused records that were kept. Returns what has got through."""
    assert entry.key
    database = context.database
    retrying = partial(context.reporting.retrying, data_type=data_type)
    origin = Origin(entry.key, entry.dump_version, entry.scope)

    def read_after(last_id: int) -> dict[int, Envelope]:
        with database.reading() as connection:
            return held.kept_after(connection, entry.id, last_id)

    def settle(ids: list[int], counts: Counts) -> None:
        with lease.writing(database, locks_tables=False) as connection:
            if held.take(connection, ids):  # or else this has been committed before
                ledger.add_counts(connection, entry.id, counts + Counts(dead_lettered=-len(ids)))

    total, last_id = Counts(), 0
    with context.taking(data_type, options) as lease:
        ingest = Ingest(Pool(lambda: database), lease, WriteOptions())
        while kept := retrying(partial(read_after, last_id)):
            last_id = max(kept)
            for envelopes in of_one_kind(list(kept.values())):
                job = Job(Batch(envelopes, origin, Arrival.REPLAYED), meter := Meter())
                retrying(partial(ingest.write, job))
                stored = [row_id for row_id, each in kept.items() if each in envelopes and not each.refusal]
                retrying(partial(settle, stored, meter.counts))
                total += meter.counts
    return total
