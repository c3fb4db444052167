"""How fast a consumer goes, from a sample a second. Times are monotonic."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

STALLED_SECONDS = 120
SLOW_SECONDS = 60
SLOW_RATE = 100
HISTORY_SECONDS = 300
_RATE_SECONDS = 5


class _Sample(NamedTuple):
    at: float
    handled: int


class Pace:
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
        (then, before), (now, handled) = (
            self._samples[-min(samples + 1, len(self._samples))],
            self._samples[-1],
        )
        return (handled - before) / (now - then) if now > then else 0.0

    def history(self) -> list[tuple[float, float]]:
        """Seconds ago and records a second, oldest first."""
        now = self._samples[-1].at
        return [
            (round(now - at, 1), round((handled - before) / (at - then), 1))
            for (then, before), (at, handled) in pairwise(self._samples)
            if at > then
        ]

    @property
    def stalled(self) -> bool:
        return self._samples[-1].at - self._advanced_at >= STALLED_SECONDS

    @property
    def slow(self) -> bool:
        behind_for = self._samples[-1].at - self._caught_up_at
        return behind_for >= SLOW_SECONDS and self.rate(SLOW_SECONDS) < SLOW_RATE
