"""The shared memory in which each consumer reports to the parent: one slot a type, one writer, no locks."""

import ctypes
import struct
from bisect import bisect_left
from multiprocessing.sharedctypes import RawArray

import msgspec
from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from db.imports import Counts, Import
from procs.broker.topology import Declared

WRITE_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)
_MOST_REFUSALS = 12
_LONGEST_TEXT = 300
_HALF = 2**16
_HEADER = struct.Struct("QQI")  # checksum, sequence, length


class Refusal(Struct):
    reason: str
    count: int
    last_time: float
    last_mbid: str | None


class Tally(Struct):
    """What a consumer hands on to its successor."""

    counts: Counts = field(default_factory=Counts)
    acknowledged: int = 0
    last_message_time: float = 0.0
    last_commit_time: float = 0.0
    phase_seconds: dict[str, float] = {}
    write_seconds: float = 0.0
    writes_by_bucket: list[int] = field(default_factory=lambda: [0] * (len(WRITE_SECONDS_BUCKETS) + 1))
    refusals: list[Refusal] = []
    imports: list[Import] = []

    def add_write(self, seconds: float) -> None:
        self.write_seconds += seconds
        self.writes_by_bucket[bisect_left(WRITE_SECONDS_BUCKETS, seconds)] += 1

    def add_refusal(self, reason: str, mbid: str | None, now: float) -> None:
        reason = reason[:_LONGEST_TEXT]
        earlier = sum(each.count for each in self.refusals if each.reason == reason)
        others = [each for each in self.refusals if each.reason != reason]
        self.refusals = [Refusal(reason, earlier + 1, now, mbid), *others][:_MOST_REFUSALS]
        self.counts.dead_lettered += 1

    @property
    def handled(self) -> int:
        return self.counts.stored + self.counts.dead_lettered

    @property
    def complete(self) -> bool:
        return bool(self.imports and self.imports[0].completed_at)


class Report(Struct):
    """Times named `_time` are epoch seconds; the others are on the monotonic clock, which processes share."""

    tally: Tally = field(default_factory=Tally)
    heartbeat: float = 0.0
    state: str = "starting"  # or migrating, working, idle, disconnected
    waiting_for: dict[str, str] = {}  # "database", "broker" or "dead-letter queue", with the reason
    connected_to: set[str] = set()
    subscribed: bool = False
    declared: Declared | None = None
    queued: int | None = None
    queued_at: float = 0.0
    in_flight: int = 0
    suspect: int | None = None  # digest of the much-redelivered message that it is handling alone
    last_words: str | None = None
    fatal: bool = False


class Slot:
    """Reports alternate between two halves, so a writer killed in mid-report leaves the last one whole."""

    def __init__(self) -> None:
        self._memory = RawArray(ctypes.c_ubyte, 2 * _HALF)
        self.write(Report())

    def write(self, report: Report) -> None:
        sequence = self._newest()[0] + 1
        payload = msgspec.msgpack.encode(report)
        entry = _HEADER.pack(xxh3_64_intdigest(payload, sequence), sequence, len(payload)) + payload
        self._half(sequence % 2)[: len(entry)] = entry

    def read(self) -> Report:
        while not (payload := self._newest()[1]):
            pass  # the writer overtook us on both halves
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
