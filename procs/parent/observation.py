"""All that can be seen of one type at one moment."""

import os
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from procs.parent.commands import Commands
from procs.runtime.board import Declared, Dependency, Mode, Report

STALLED_SECONDS = 120
SLOW_SECONDS = 60
SLOW_RATE = 100
HISTORY_SECONDS = 300
_RATE_SECONDS = 5
_FRESH_SECONDS = 5


class _Sample(NamedTuple):
    at: float
    handled: int


def _rate_between(earlier: _Sample, later: _Sample) -> float:
    seconds = later.at - earlier.at
    return (later.handled - earlier.handled) / seconds if seconds else 0.0


class Pace:
    """How fast a type is being stored, from a sample a second. Times are monotonic."""

    def __init__(self, now: float, handled: int = 0) -> None:
        self._samples = deque([_Sample(now, handled)], maxlen=HISTORY_SECONDS + 1)
        self._advanced_at = self._caught_up_at = now

    def add(self, now: float, handled: int, *, work_waits: bool) -> None:
        if not work_waits:
            self._caught_up_at = now
        if not work_waits or handled > self._samples[-1].handled:
            self._advanced_at = now
        self._samples.append(_Sample(now, handled))

    def rate(self, samples: int = _RATE_SECONDS) -> float:
        earlier = self._samples[-min(samples + 1, len(self._samples))]
        return _rate_between(earlier, self._samples[-1])

    def history(self) -> list[tuple[float, float]]:
        """Seconds ago and records a second, oldest first."""
        now = self._samples[-1].at
        return [
            (round(now - later.at, 1), round(_rate_between(earlier, later), 1))
            for earlier, later in pairwise(self._samples)
        ]

    @property
    def stalled(self) -> bool:
        return self._samples[-1].at - self._advanced_at >= STALLED_SECONDS

    @property
    def slow(self) -> bool:
        behind_for = self._samples[-1].at - self._caught_up_at
        return behind_for >= SLOW_SECONDS and self.rate(SLOW_SECONDS) < SLOW_RATE


class RestartKind(StrEnum):
    EXITED = "exited"
    KILLED = "killed"
    STUCK = "stuck"
    REQUESTED = "requested"


class Restart(Struct):
    time: float
    kind: RestartKind
    reason: str


@dataclass
class ConsumerProcess:
    """What the parent knows of a consumer, beside its report."""

    pid: int | None
    heartbeat_age: float
    heartbeat_timeout: float
    wanted: bool = True
    restart_counts: Counter[RestartKind] = field(default_factory=Counter)
    recent_restarts: list[Restart] = field(default_factory=list)
    fruitless_deaths: int = 0
    refreshed: Declared | None = None  # by the parent's own topology refresh
    refresh_interval: float = 0.0

    @property
    def why_stuck(self) -> str | None:
        is_stuck = self.pid and self.heartbeat_age > self.heartbeat_timeout
        return f"no heartbeat for {self.heartbeat_age:.0f} s" if is_stuck else None


@dataclass
class Observation:
    name: str
    report: Report
    pace: Pace
    now: float  # monotonic
    epoch_now: float
    consumer: ConsumerProcess | None = None  # a load has none, and no queue either
    probe_failures: dict[Dependency, str] = field(default_factory=dict)  # of the parent's own tries
    memory_bytes: int | None = None
    cpu_percent: float | None = None
    is_database_refusing: bool = False  # new connections, although it may still serve the old ones
    mode: Mode = Mode.SERVICE
    commands: Commands = field(default_factory=Commands)

    @property
    def pid(self) -> int | None:
        return self.consumer.pid if self.consumer else os.getpid()

    @property
    def declared(self) -> Declared | None:
        known = [self.report.declared, self.consumer.refreshed] if self.consumer else []
        return max(filter(None, known), key=lambda each: each.at, default=None)

    @property
    def database_busy_for(self) -> float:
        """How long the consumer has been waiting for an answer, with nothing committed meanwhile."""
        if not (self.pid and self.report.database_busy_since):
            return 0
        since_commit = self.epoch_now - self.report.tally.last_commit_time
        return min(self.now - self.report.database_busy_since, since_commit)

    @property
    def backlog(self) -> int | None:
        """Messages in the queue or in hand; None if nobody has looked lately."""
        if not self.consumer:
            return 0
        report, declared = self.report, self.declared
        in_flight = report.in_flight if self.pid else 0
        if self._has_fresh_counts and report.queued is not None:
            return report.queued + in_flight
        if Dependency.BROKER in report.waiting_for and self.pid:
            return None
        if declared and declared.queued is not None and declared.at > report.queued_at:
            is_fresh = self.now - declared.at < self.consumer.refresh_interval + _FRESH_SECONDS
            return declared.queued + in_flight if is_fresh else None
        return None

    @property
    def work_waits(self) -> bool:
        return bool(self.pid and self.report.subscribed and (self.backlog or self.report.in_flight))

    @property
    def dead_letters(self) -> int | None:
        """Those that wait in the dead-letter queue now."""
        if not self.consumer:
            return 0
        declared = self.declared
        was_counted_later = not declared or self.report.queued_at > declared.at
        if self.report.dead_letters is not None and (self._has_fresh_counts or was_counted_later):
            return self.report.dead_letters
        return declared.dead_letters if declared else None

    @property
    def _has_fresh_counts(self) -> bool:
        return bool(self.pid) and self.now - self.report.queued_at < _FRESH_SECONDS
