"""How soon to try again, and when a failure is worth telling of. Both servers' retries go by this."""

import time
from collections.abc import Callable
from typing import TypeVar

from db.errors import Contention

T = TypeVar("T")

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 1.5  # so that work resumes within a few seconds of a server's return
_LONGEST_CONTENTION_DELAY = 0.2
_QUIET_CONTENTION_SECONDS = 3
_COMMAND_PATIENCE_SECONDS = 30


class Backoff:
    """One run of failures."""

    def __init__(self) -> None:
        self._failures = 0
        self._first_at = 0.0

    def reset(self) -> None:
        self._failures = 0

    @property
    def seconds(self) -> float:
        """How long it has been failing."""
        return time.monotonic() - self._first_at if self._failures else 0.0

    def is_outage(self, failure: Exception) -> bool:
        """Ask before `delay_after`. One lost connection, or a short wait for a lock, is no outage."""
        return self.seconds > (_QUIET_CONTENTION_SECONDS if isinstance(failure, Contention) else 0)

    def delay_after(self, failure: Exception) -> float:
        if not self._failures:
            self._first_at = time.monotonic()
        delay = _FIRST_DELAY * 2.0 ** min(self._failures, 10)
        self._failures += 1
        return min(delay, _LONGEST_CONTENTION_DELAY if isinstance(failure, Contention) else _LONGEST_DELAY)


def retrying_contention(transaction: Callable[[], T]) -> T:
    """For commands that work beside a running service. Gives up after half a minute."""
    backoff = Backoff()
    while True:
        try:
            return transaction()
        except Contention as failure:
            if backoff.seconds > _COMMAND_PATIENCE_SECONDS:
                raise
            time.sleep(backoff.delay_after(failure))
