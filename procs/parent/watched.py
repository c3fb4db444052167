"""A writer of one type, as the monitor sees it: a consumer process, or a load in this process."""

from collections import Counter, deque
from enum import StrEnum

import psutil
from msgspec import Struct

from procs.runtime.board import Declared, Report, Slot, State


class RestartKind(StrEnum):
    EXITED = "exited"
    KILLED = "killed"
    STUCK = "stuck"
    REQUESTED = "requested"


class Restart(Struct):
    time: float
    kind: RestartKind
    reason: str


class Watched:
    has_queue = True

    def __init__(self, name: str, slot: Slot | None = None) -> None:
        self.name = name
        self.slot = slot or Slot()
        self.process: psutil.Process | None = None
        self.declared: Declared | None = None  # by the parent's own refresh
        self.restart_counts: Counter[RestartKind] = Counter()
        self.recent_restarts: deque[Restart] = deque(maxlen=10)
        self._deaths = 0
        self._handled_at_death = 0

    @property
    def wanted(self) -> bool:
        return True

    def note_death(self, report: Report) -> None:
        self._deaths = self.fruitless_deaths(report) + 1
        self._handled_at_death = report.tally.counts.handled

    def fruitless_deaths(self, report: Report) -> int:
        """How often in a row it has died, with no record handled and no time without work since."""
        has_no_work = report.state in (State.IDLE, State.STANDBY) and report.queued == 0
        if report.tally.counts.handled > self._handled_at_death or (has_no_work and self.process):
            self._deaths = 0
        return self._deaths


class InProcess(Watched):
    """A type that this process loads."""

    has_queue = False

    def __init__(self, name: str, slot: Slot) -> None:
        super().__init__(name, slot)
        self.process = psutil.Process()
