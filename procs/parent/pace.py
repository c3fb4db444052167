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


def _rate_between(earlier: _Sample, later: _Sample) -> float:
    seconds = later.at - earlier.at
    return (later.handled - earlier.handled) / seconds if seconds else 0.0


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
