"""The one description of what is happening to a type, and the shared memory in which a consumer hands it on.

A consumer, a load and a sync each fill in a report for each type. The page, `status`, the log, the metrics
and the progress bars only render it.
"""

import ctypes
import struct
import time
from bisect import bisect_left
from enum import StrEnum
from multiprocessing.sharedctypes import RawArray, RawValue

import msgspec
from msgspec import Struct, field, structs
from xxhash import xxh3_64_intdigest

from db.model.envelopes import Counts
from db.model.imports import Import
from db.model.versions import DumpVersion
lazy from db.imports.standing import Standing

WRITE_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)
_MOST_REFUSALS = 12
_LONGEST_TEXT = 300
_HALF = 2**16
_HEADER = struct.Struct("QQI")  # checksum, sequence, length


class State(StrEnum):
    # What a writer says of itself, through its Reporter.
    STARTING = "starting"
    MIGRATING = "migrating"
    STANDBY = "standby"  # another writer has the type
    QUEUED = "queued"  # a load has other types to do first
    WORKING = "working"
    FINISHING = "finishing"  # a load has read it, and merges its runs or builds its indexes
    IDLE = "idle"
    DISCONNECTED = "disconnected"  # its import is complete and its queue quiet
    # What only the parent can tell: see procs/parent/status.py.
    WAITING = "waiting"  # for a server
    OVERDUE = "overdue"  # a mirror's newest data is too old
    SLOW = "slow"
    STALLED = "stalled"
    STUCK = "stuck"
    RESTARTING = "restarting"
    CRASHING = "crashing"
    STOPPED = "stopped"


class Dependency(StrEnum):
    DATABASE = "database"
    DATABASE_SETUP = "database setup"  # it answers, but a person must mend something there
    BROKER = "broker"
    DEAD_LETTER_QUEUE = "dead-letter queue"
    DUMP_SERVER = "dump server"
    DUMP = "dump"  # the server answers, but what it gives cannot be loaded


class Mode(StrEnum):
    SERVICE = "service"
    LOAD = "load"
    SYNC = "sync"


class Phase(StrEnum):
    LOOKUP = "lookup"
    DECODE = "decode"
    WRITE = "write"
    COMMIT = "commit"


class Declared(Struct):
    """What came of declaring one type's exchanges and queues."""

    at: float  # monotonic
    problems: list[str]
    bound: bool
    queued: int | None = None
    dead_letters: int | None = None


class Refusal(Struct):
    reason: str
    count: int
    last_time: float
    last_mbid: str | None


class Progress(Struct, frozen=True):
    """How far a file has been read."""

    type_name: str
    file: str
    size: int | None
    position: int = 0
    records: int = 0
    is_done: bool = False


class Tally(Struct):
    """What a consumer hands on to its successor."""

    counts: Counts = field(default_factory=Counts)
    acknowledged: int = 0
    last_message_time: float = 0.0
    last_commit_time: float = 0.0
    phase_seconds: dict[Phase, float] = {}
    write_seconds: float = 0.0
    writes_by_bucket: list[int] = field(default_factory=lambda: [0] * (len(WRITE_SECONDS_BUCKETS) + 1))
    refusals: list[Refusal] = []  # the latest first
    # From the type's standing.
    imports: list[Import] | None = None  # None until the database has been asked
    dump: DumpVersion | None = None
    as_of: float | None = None
    why_behind: str | None = None
    why_overdue: str | None = None
    vanished: int | None = None
    # Only a consumer has the rest.
    dropped_log_lines: int = 0
    lost_connections: int = 0  # to the broker
    last_loss: str | None = None  # and why

    def show(self, standing: Standing) -> None:
        self.imports = standing.recent
        self.dump, self.as_of = standing.dump, standing.as_of
        self.why_behind, self.why_overdue = standing.why_behind, standing.why_overdue
        self.vanished = standing.vanished

    def add_write(self, seconds: float) -> None:
        self.write_seconds += seconds
        self.writes_by_bucket[bisect_left(WRITE_SECONDS_BUCKETS, seconds)] += 1

    def add_refusal(self, reason: str, mbid: str | None, now: float) -> None:
        """When the list is full, the rarest reason makes room."""
        reason = reason[:_LONGEST_TEXT]
        earlier = sum(each.count for each in self.refusals if each.reason == reason)
        others = [each for each in self.refusals if each.reason != reason]
        if len(others) >= _MOST_REFUSALS:
            others.remove(min(reversed(others), key=lambda each: each.count))
        self.refusals = [Refusal(reason, earlier + 1, now, mbid), *others]
        self.counts.dead_lettered += 1

    @property
    def complete(self) -> bool:
        return bool(self.imports and self.imports[0].completed_at)


class Report(Struct):
    """Times named `_time` are epoch seconds; the others are on the monotonic clock, which processes share."""

    tally: Tally = field(default_factory=Tally)
    state: State = State.STARTING
    waiting_for: dict[Dependency, str] = {}  # each with the reason
    connected_to: set[Dependency] = set()
    progress: Progress | None = None  # of the file that is being read
    loading: str | None = None  # the dump that it is at, or waits for
    prune_problem: str | None = None
    # Only a consumer has the rest.
    standby_reason: str | None = None
    database_busy_since: float | None = None  # when it asked the database something that is not yet answered
    subscribed: bool = False
    declared: Declared | None = None
    queued: int | None = None
    dead_letters: int | None = None
    queued_at: float = 0.0  # when it last counted those two
    in_flight: int = 0
    exit_reason: str | None = None
    is_exit_fatal: bool = False  # a successor would fare no better


class Slot:
    """One writer, and no locks. Reports alternate between two halves, so a kill leaves the last one whole."""

    def __init__(self) -> None:
        self._memory = RawArray(ctypes.c_ubyte, 2 * _HALF)
        self._heartbeat = RawValue(ctypes.c_double)  # apart, so that nothing in a report can stop it
        self.write(Report())
        self.beat()

    def beat(self) -> None:
        self._heartbeat.value = time.monotonic()

    @property
    def heartbeat(self) -> float:
        return float(self._heartbeat.value)

    def write(self, report: Report) -> None:
        payload = msgspec.msgpack.encode(report)
        if _HEADER.size + len(payload) > _HALF:
            payload = msgspec.msgpack.encode(_without_long_parts(report))
        sequence, _ = self._newest()
        sequence += 1
        entry = _HEADER.pack(xxh3_64_intdigest(payload, sequence), sequence, len(payload)) + payload
        self._half(sequence % 2)[: len(entry)] = entry

    def read(self) -> Report:
        while True:
            _, payload = self._newest()
            if payload:  # or else the writer overtook us on both halves
                return msgspec.msgpack.decode(payload, type=Report)

    def _half(self, index: int) -> memoryview:
        return memoryview(self._memory).cast("B")[index * _HALF : (index + 1) * _HALF]

    def _newest(self) -> tuple[int, bytes]:
        whole = [(0, b"")]
        for half in map(self._half, (0, 1)):
            checksum, sequence, length = _HEADER.unpack_from(half)
            payload = bytes(half[_HEADER.size : _HEADER.size + length])
            if xxh3_64_intdigest(payload, sequence) == checksum:
                whole.append((sequence, payload))
        return max(whole)


def _without_long_parts(report: Report) -> Report:
    return structs.replace(
        report,
        tally=structs.replace(report.tally, refusals=[], imports=None, why_behind=None, why_overdue=None),
        waiting_for={name: reason[:_LONGEST_TEXT] for name, reason in report.waiting_for.items()},
        standby_reason=None,
        declared=None,
        prune_problem=None,
        exit_reason=report.exit_reason and report.exit_reason[:_LONGEST_TEXT],
    )
