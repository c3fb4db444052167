"""Batches of envelopes become committed rows, and the bad ones are singled out."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from db import writer
from db.admission import Admission, Change, admit, digest_content, fall_back
from db.connection import Database
from db.errors import DUPLICATE_KEY, DatabaseUnavailable, TimedOut, WriteFailed
from db.imports import markers
from db.imports.markers import Ending
from db.lease import Lease
from db.model.envelopes import Arrival, BadMessage, Batch, Counts, WriteOptions
from db.model.records import record_mapper
from procs.ingest import blame
from procs.ingest.pool import Pool
from procs.runtime.board import Phase
from procs.runtime.reporter import Reporter

_SMALLEST_SHARE = 100  # below this, a second transaction costs more than it gains
# After this many records that fail as the database does, the rest of a batch is not tried.
_MOST_POSTPONED = 10
_CAUTIOUS_JOBS = 100  # where one duplicate key was, more are likely


@dataclass
class Meter:
    """Adds up what jobs have come to. Refused records are not counted here: their source does that."""

    counts: Counts = field(default_factory=Counts)
    phase_seconds: dict[Phase, float] = field(default_factory=lambda: defaultdict(float))

    def add_committed(self, counts: Counts) -> None:
        self.counts += counts

    def add_time(self, phase: Phase, seconds: float) -> None:
        self.phase_seconds[phase] += seconds


@dataclass
class Job:
    """A batch on its way in. It remembers how far it has come, so an outage repeats only the rest."""

    batch: Batch
    meter: Meter | Reporter  # only a reporter can take writers that work side by side
    admission: Admission | None = None
    unwritten: dict[str, Change] = field(default_factory=dict)  # by MBID
    with_skipped_items: list[str] = field(default_factory=list)  # MBIDs with an unusable relation or link
    may_be_written: bool = False  # a connection was lost, perhaps just after a commit

    def add_counts(self, counts: Counts) -> None:
        self.meter.add_committed(structs.replace(counts, dead_lettered=0))

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.meter.add_time(phase, time.monotonic() - started)


class Ingest:
    """Writes one type, for the holder of its lease. Used by one thread at a time."""

    def __init__(self, pool: Pool, lease: Lease, options: WriteOptions) -> None:
        self._pool = pool
        self.lease = lease
        self._data_type = lease.data_type
        self._to_record = record_mapper(lease.data_type)
        self.usual_options = options
        self._threads = ThreadPoolExecutor(max(len(pool) - 1, 1), "writer")
        self._largest_part = sys.maxsize  # halved by a timeout, and doubled again by quick writes
        self._quick_seconds = 0.0
        self._cautious_jobs = 0
        self._may_assume_new = True

    def write(self, job: Job) -> None:
        """Commit every envelope, or set its `refusal`. After DatabaseUnavailable, call again with the job."""
        if job.admission is None:
            self._admit(job)
        try:
            while job.unwritten:
                self._write_side_by_side(job)
        except DatabaseUnavailable as failure:
            job.may_be_written |= failure.may_have_committed
            raise
        self._cautious_jobs = max(self._cautious_jobs - 1, 0)

    def end_import(self, ending: Ending) -> None:
        with self.lease.writing(self._pool.first, is_chore=True) as connection:
            markers.apply(connection, self._data_type, ending)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _admit(self, job: Job) -> None:
        try:
            with job.timing(Phase.LOOKUP), self.lease.writing(self._pool.first) as connection:
                # A role's limit is for writes, which can be split. This is one lookup.
                connection.execute("SET LOCAL statement_timeout = 0")
                admission = admit(
                    connection,
                    self._data_type,
                    job.batch,
                    self.usual_options,
                    may_assume_new=self._may_assume_new,
                )
        except DatabaseUnavailable as failure:
            if failure.may_have_committed and job.batch.arrival is Arrival.FRESH:
                job.batch.arrival = Arrival.REPEATED
            raise
        job.admission = admission
        job.unwritten = {change.mbid: change for change in admission.changes}
        admission.changes = []
        job.add_counts(admission.counts)

    def _write_side_by_side(self, job: Job) -> None:
        changes = list(job.unwritten.values())
        first, *others = databases = self._pool.take(len(changes) // _SMALLEST_SHARE)
        own, *shares = (changes[at :: len(databases)] for at in range(len(databases)))
        running = [
            self._threads.submit(self._write_share, job, *each) for each in zip(others, shares, strict=True)
        ]
        try:
            self._write_share(job, first, own)
        finally:
            wait(running)
        for future in running:
            future.result()

    def _write_share(self, job: Job, database: Database, share: list[Change]) -> None:
        """Split what fails, until the record that causes it stands alone."""
        with job.timing(Phase.DECODE):
            for change in share:
                self._decode(change)
        parts = [share]
        postponed: list[WriteFailed] = []
        unwritten_before = len(job.unwritten)
        while parts and len(postponed) < _MOST_POSTPONED:
            part = parts.pop()
            if len(part) > self._largest_part:
                parts += [part[self._largest_part :], part[: self._largest_part]]
                continue
            failure = self._try(job, database, part) if part else None
            if failure is None:
                continue
            if isinstance(failure, TimedOut) and len(part) > 1:
                self._largest_part = len(part) // 2
                self._quick_seconds = failure.seconds / 4
                raise failure
            if len(part) > 1:
                parts += _split(part, failure)
                continue
            try:
                self._judge(job, database, part[0], failure)
            except TimedOut as timeout:
                raise timeout.for_any_write() from None
            except WriteFailed as unexplained:
                postponed.append(unexplained)  # a row that another record leaves may settle the question
        if postponed and len(job.unwritten) == unwritten_before:
            raise postponed[0]

    def _decode(self, change: Change) -> None:
        envelope = change.envelope
        envelope.complete()
        if change.record or envelope.refusal:
            return
        try:
            change.record = record = self._to_record(change.mbid, envelope.body)
        except BadMessage as bad:
            envelope.refusal = bad.with_traceback(None)
        else:
            record.digest = envelope.digest
            record.content_digest = change.content_digest or digest_content(envelope)
            record.catalogue = envelope.catalogue

    def _try(self, job: Job, database: Database, part: Sequence[Change]) -> WriteFailed | None:
        options = self._options_for(job)
        failure = self._commit(job, database, part, options)
        if failure and failure.signature.sqlstate == DUPLICATE_KEY:
            failure_was_in_entities = failure.signature.constraint == f"{self._data_type.table.name}_pkey"
            # Rows that should not exist do: the other end's, or the leftovers of another program.
            failure = self._commit(job, database, part, self._options_for(job, is_cautious=True))
            if failure_was_in_entities:
                self._may_assume_new = False
            else:
                self._cautious_jobs = _CAUTIOUS_JOBS
        return failure

    def _options_for(self, job: Job, *, is_cautious: bool = False) -> WriteOptions:
        options = replace(self.usual_options, is_cautious=is_cautious or job.may_be_written)
        return replace(options, unwritten_entities=()) if self._cautious_jobs else options

    def _commit(
        self, job: Job, database: Database, part: Sequence[Change], options: WriteOptions
    ) -> WriteFailed | None:
        assert job.admission
        started = time.monotonic()
        try:
            with ExitStack() as commit_timer, self.lease.writing(database) as connection:
                with job.timing(Phase.WRITE):
                    counts = writer.store(connection, self._data_type, job.admission, part, options)
                refused = [change for change in part if change.record is None]
                counts += _counts_for_refusing(refused)
                commit_timer.enter_context(job.timing(Phase.COMMIT))
                job.admission.book(connection, counts)
        except WriteFailed as failure:
            failure.__context__ = None  # whose frames would keep the rows in memory
            return failure.with_traceback(None)
        _finish(job, part, counts)
        if len(part) == self._largest_part and time.monotonic() - started < self._quick_seconds:
            self._largest_part *= 2
        return None

    def _judge(self, job: Job, database: Database, suspect: Change, failure: WriteFailed) -> None:
        assert job.admission
        tables = writer.tables_written(self._data_type, suspect)
        options = self._options_for(job, is_cautious=True)
        with self.lease.writing(database) as connection:
            write = partial(writer.store, connection, self._data_type, job.admission, [suspect], options)
            stored = blame.try_again_alone(database, connection, tables, write, failure)
            # One that could not even be decoded has its refusal already.
            counts = _counts_for_refusing([suspect]) if stored is None or suspect.envelope.refusal else stored
            job.admission.book(connection, counts)
        if stored is None:
            suspect.envelope.refusal = blame.refusal_for(suspect.envelope, failure)
        _finish(job, [suspect], counts)


def _split(part: list[Change], failure: WriteFailed) -> list[list[Change]]:
    """A row starts with the MBIDs that it is about. Guessing from them saves most of the halving."""
    about = failure.row[:2]
    at = next((at for at, change in enumerate(part) if change.mbid in about), len(part) // 2)
    return [part[at + 1 :], part[at : at + 1], part[:at]]


def _counts_for_refusing(refused: Sequence[Change]) -> Counts:
    # A superseded version was counted as unchanged, and counts anew when it takes a refused one's place.
    return Counts(dead_lettered=len(refused), unchanged=-sum(bool(change.superseded) for change in refused))


def _finish(job: Job, committed: Sequence[Change], counts: Counts) -> None:
    job.add_counts(counts)
    if counts.skipped:
        job.with_skipped_items += [each.mbid for each in committed if each.record and each.record.skipped]
    for change in committed:
        if change.envelope.refusal and (earlier := fall_back(change)):
            job.unwritten[change.mbid] = earlier
        else:
            del job.unwritten[change.mbid]
