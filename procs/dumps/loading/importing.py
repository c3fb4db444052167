"""One import of a load, from taking its type to its verdict."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
from msgspec import structs
from xxhash import xxh3_128_hexdigest

from db import filling, held, indexes, ordering
from db.connection import Connection, has_rows
from db.imports import ledger, markers, marks, standing, verdicts
from db.imports.markers import Ending
from db.imports.standing import Standing
from db.lease import Lease
from db.model.catalogue import CATALOGUE_VERSION
from db.model.envelopes import Arrival, Counts, Mode, Origin, Scope, WriteOptions
from db.model.imports import FULL_STATES, Import, ImportState
from db.model.messages import Marker
from db.model.records import MAPPING_VERSION
from db.model.versions import DumpVersion
from procs.dumps.dump_file import KNOWN_SCHEMA_NUMBER
from procs.dumps.errors import BadFile, TooOld, WrongChecksum
from procs.dumps.events import BadLines, Event, Finished, Notice
from procs.dumps.lines import BadLine
from procs.dumps.loading.context import Context
from procs.dumps.loading.finishing import finish_own_tables
from procs.dumps.loading.held_records import write_postponed
from procs.dumps.loading.workers import Destination
from procs.dumps.options import LoadOptions
from procs.dumps.reader import Reader
from procs.dumps.sources import File, ImportFiles, Source
from procs.dumps.tasks import Result, Task
from procs.runtime.board import State
from procs.runtime.errors import Failure

_MOST_EXAMPLES = 10
_CHECKPOINT_SECONDS = 1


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
        self._identity = identity(files, options)
        self._mode = Mode.MERGE
        self._reader = self._new_reader(self._emit)
        self._import_id = 0
        self._saved_at = 0.0

    def run(self) -> Finished:
        if self._options.dry_run:
            self._reader.submit = partial(self._context.workers.submit, destination=None)
            self._read(None)
            return self._reader.finished
        self._context.give_verdicts(self._data_type)  # a load may have been stopped just before it could
        if finished := self._as_loaded_before(self._standing()):
            return finished
        try:
            with self._context.taking(self._data_type, self._options) as lease:
                current = self._standing()  # another load may have done it while we waited
                return self._as_loaded_before(current) or self._import(lease, current)
        finally:
            self._standing()

    def _as_loaded_before(self, current: Standing) -> Finished | None:
        source = self._identity
        if source is None or self._options.rewrite:
            return None
        if self._options.allow_older and current.recent and current.recent[0].source != source:
            return None
        if not (entry := current.loaded_from(source, self._files.version)):
            return None
        records = entry.expected or 0
        counts = Counts(unchanged=records)
        return Finished(self._data_type, records, entry.key, counts=counts, entry=entry, was_passed_over=True)

    def _import(self, lease: Lease, current: Standing) -> Finished:
        has_entities = self._context.read(partial(has_rows, table=self._data_type.table), self._data_type)
        if self._options.rewrite or (current.needs_rewrite and has_entities):
            self._mode = Mode.REWRITE
        self._take_up(current.stopped)
        # An empty table has nothing to lose to a misread line, so a pipe is spared its temporary copy.
        is_file = all(isinstance(source.location, File) for source in self._files.sources)
        self._reader.schema_number_first = has_entities or (is_file and self._options.limit is None)
        first = self._store(lease, current)
        assert first.entry
        has_repeats = first.entry.extra_copies or (self._reader.start and first.entry.shortfall)
        if has_repeats and self._reader.was_out_of_order:
            return replace(self._store_in_order(lease, current), counts=first.counts)
        return first

    def _store_in_order(self, lease: Lease, current: Standing) -> Finished:
        """Blocks are written in any order, since a dump has each MBID once. This one does not."""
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
        self._mode = Mode.REWRITE
        return self._store(lease, current)

    def _take_up(self, stopped: Import | None) -> None:
        """Go on from that import's checkpoint, if it was reading the same file in the same way."""
        if not (stopped and stopped.key and stopped.checkpoint and self._identity):
            return
        checkpoint, is_rewrite = stopped.checkpoint, self._mode is Mode.REWRITE
        if (checkpoint.source, checkpoint.is_rewrite) == (self._identity, is_rewrite):
            origin = Origin(stopped.key, stopped.dump_version, stopped.scope, self._options.allow_older)
            self._reader.go_on_from(checkpoint, origin)

    def _store(self, lease: Lease, before: Standing) -> Finished:
        reader = self._reader
        reader.submit = partial(self._submit, lease)
        reader.on_start = partial(self._start, lease)
        if self._options.with_catalogue:
            self._retrying(partial(indexes.require_buildable, self._database, self._data_type))
        try:
            self._read(lease)
            self._write_postponed(lease)
        except Failure as failure:
            with suppress(Failure):  # the first says more
                if not isinstance(failure, TooOld):
                    self._retrying(partial(self._note_failure, lease, failure, before))
            raise
        # It ends first, so that trouble with an index never costs a second reading.
        reader.finished.entry = self._retrying(partial(self._end, lease, before.damaged_tables))
        self._context.reporting.enter(self._data_type, State.FINISHING)
        finish_own_tables(self._context, self._data_type, self._options)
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

    def _read(self, lease: Lease | None) -> None:
        reader = self._reader
        with_skipped_items: dict[Source, list[str]] = {}
        for source, result in reader.results():
            reader.finished.counts += result.counts + Counts(dead_lettered=len(result.bad_lines))
            self._context.reporting.add(self._data_type, result, reader.expected)
            if result.with_skipped_items:
                examples = with_skipped_items.get(source, []) + result.with_skipped_items
                with_skipped_items[source] = examples[:_MOST_EXAMPLES]
            if lease and self._checkpoint() and time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                self._retrying(partial(self._save_checkpoint, lease))
        for source, examples in with_skipped_items.items():
            those = f"such as those of {', '.join(examples)}"
            self._emit(Notice(f"{source}: unusable relations or links were left out, {those}"))

    def _checkpoint(self) -> bytes | None:
        reached = self._reader.checkpoint
        if not (reached and self._identity):
            return None
        return msgspec.json.encode(
            structs.replace(reached, source=self._identity, is_rewrite=self._mode is Mode.REWRITE)
        )

    def _save_checkpoint(self, lease: Lease) -> None:
        with lease.writing(self._database, locks_tables=False) as connection:
            ledger.update(connection, self._import_id, checkpoint=self._checkpoint())
        self._saved_at = time.monotonic()

    def _submit(self, lease: Lease, task: Task) -> Future[Result]:
        reader = self._reader
        assert reader.origin
        # It is not known how far past its checkpoint the last try had come.
        arrival = Arrival.REPEATED if reader.start else Arrival.FRESH
        options = WriteOptions(self._mode, self._options.with_catalogue)
        return self._context.workers.submit(
            task, Destination(lease, reader.origin, options, reader.expected, arrival)
        )

    def _start(self, lease: Lease, source: Source, origin: Origin) -> None:
        """Only now does a pipe or a download show how old it is."""
        self._retrying(partial(self._begin, lease, source, origin))
        self._context.reporting.enter(self._data_type, State.WORKING, origin.version)
        if self._may_fill(origin, self._standing()):
            self._mode = Mode.FILL
            self._prepare_to_fill(lease)
        else:
            self._context.prepare_to_merge(lease, self._options)
        if start := self._reader.start:
            self._emit(Notice(f"{self._data_type.name}: going on after line {start.lines:,} of {source}"))

    def _may_fill(self, origin: Origin, current: Standing) -> bool:
        if current.is_filled or self._mode is not Mode.MERGE or self._data_type.embedding:
            return False
        is_hourly = origin.version and origin.version.is_hourly
        if is_hourly or origin.scope is Scope.UPDATE or self._options.limit:
            return False
        return not (current.damaged_tables and self._has_child_rows())

    def _prepare_to_fill(self, lease: Lease) -> None:
        data_type, context = self._data_type, self._context
        # The runs of the try that this goes on with may stay, unless it had begun to merge its copies.
        to_merge = data_type.embedded if self._reader.start else data_type
        if to_merge:
            context.merge_runs([to_merge], self._options, lease)
        if self._options.with_catalogue:
            self._retrying(partial(indexes.drop_for_filling, self._database, data_type))
            if not context.read(partial(filling.may_defer_copies, host=data_type), data_type):
                context.build_for_merging(data_type)

    def _has_child_rows(self) -> bool:
        """Those of an entity that was deleted by hand must be replaced, which filling does not do."""
        tables = self._data_type.child_tables if self._options.with_catalogue else ()
        return any(self._context.read(partial(has_rows, table=table), self._data_type) for table in tables)

    def _begin(self, lease: Lease, source: Source, origin: Origin) -> None:
        data_type, options = self._data_type, self._options
        is_full_dump = bool(origin.version and not origin.version.is_hourly)
        with lease.writing(self._database) as connection:
            marks.note_filled(connection, data_type)
            current = standing.read(connection, data_type, with_catalogue=options.with_catalogue)
            if not origin.allow_older and (newer := ordering.newer_dump(connection, data_type, origin)):
                raise too_old(source, origin.version, newer)
            entry = markers.import_for(connection, data_type, origin)
            mends = (
                is_full_dump
                and origin.scope is not Scope.UPDATE
                and (self._mode is Mode.REWRITE or current.needs_rewrite or current.damaged_tables)
            )
            ledger.update(
                connection,
                entry.id,
                state=ImportState.RUNNING.value,
                reason=None,
                source=self._identity,
                has_catalogue=options.with_catalogue,
                catalogue_version=CATALOGUE_VERSION if options.with_catalogue else 0,
                starts_over=entry.starts_over or (bool(mends) and not self._reader.start),
            )
            marks.note_unfinished(connection, data_type, entry.id)
        self._import_id = entry.id

    def _write_postponed(self, lease: Lease) -> None:
        reader = self._reader
        assert reader.origin
        entry = self._context.read(self._entry, self._data_type)
        counts, refused = write_postponed(self._context, lease, reader.origin, entry, self._options)
        reader.finished.counts += counts + Counts(dead_lettered=len(refused))
        if bad_lines := [BadLine(None, each.refusal.reason, each.mbid) for each in refused if each.refusal]:
            self._emit(BadLines(str(self._files.sources[0]), bad_lines))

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
                checkpoint=None if isinstance(failure, BadFile) else self._checkpoint(),
            )

    def _end(self, lease: Lease, damaged_tables: list[str]) -> Import:
        data_type, origin = self._data_type, self._reader.origin
        # The ledger counts those of a repeated task twice.
        refused = self._reader.finished.counts.dead_lettered
        with lease.writing(self._database) as connection:
            markers.apply(
                connection, data_type, Ending(Marker("file_complete", self._reader.finished.records), origin)
            )
            ledger.update(
                connection,
                self._entry(connection).id,
                unreadable=self._reader.unreadable,
                checkpoint=None,
                dead_lettered=refused,
                is_unchecked=not self._reader.is_checked,
            )
        verdicts.give_verdicts(self._database, data_type)
        with lease.writing(self._database, locks_tables=False) as connection:
            entry = self._entry(connection)
            if entry.state in FULL_STATES:
                marks.note_mended(connection, data_type, entry, damaged_tables)
            current = standing.read(connection, data_type, with_catalogue=entry.has_catalogue)
            wanted = [current.stopped, *(gap.entry for gap in current.gaps())]
            held.forget_kept(connection, data_type, [each.id for each in wanted if each])
        return entry

    def _entry(self, connection: Connection) -> Import:
        entry = ledger.find(connection, self._data_type, self._reader.origin)
        assert entry
        return entry

    def _standing(self) -> Standing:
        return self._context.standing(self._data_type, self._options)

    def _retrying[T](self, job: Callable[[], T]) -> T:
        return self._context.reporting.retrying(job, self._data_type)
