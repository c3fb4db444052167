"""Waiting out an outage, of whichever server. Every retry in the program goes through here."""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from db.errors import Contention, Outage

_FIRST_DELAY = 0.05
_GOOD_RUN_SECONDS = 10
LONGEST_RETRY_AFTER = 600  # past this, it is for the caller to come again
_COMMAND_PATIENCE_SECONDS = 30


@dataclass
class Retry:
    """Tries one job until it succeeds. When its patience is over, it raises the last failure."""

    waits_out: type[Outage] | tuple[type[Outage], ...]
    patience: float = math.inf  # seconds, from the first failure
    waits_for_person: bool = False  # as a service does
    # Is told the reason for each failure that is worth telling of, and then None when the job has succeeded.
    tell: Callable[[str | None], None] = lambda _reason: None
    _failures: int = field(default=0, init=False)
    _failing_since: float = field(default=0.0, init=False)
    _last_kind: type[Outage] = field(default=Outage, init=False)
    _alike_since: float = field(default=0.0, init=False)
    _has_told: bool = field(default=False, init=False)

    def call[T](self, job: Callable[[], T]) -> T:
        while True:
            started = time.monotonic()
            try:
                return self._succeed(job())
            except self.waits_out as failure:
                delay = self._delay_after(failure, started)
            time.sleep(delay)

    async def call_async[T](
        self, job: Callable[[], Awaitable[T]], pause: Callable[[float], Awaitable[object]]
    ) -> T:
        """The same on an event loop. `pause` may give up by raising."""
        while True:
            started = time.monotonic()
            try:
                return self._succeed(await job())
            except self.waits_out as failure:
                delay = self._delay_after(failure, started)
            await pause(delay)

    def _succeed[T](self, result: T) -> T:
        if self._has_told:
            self.tell(None)
        return result

    def _delay_after(self, failure: Outage, started: float) -> float:
        now = time.monotonic()
        if not self._failures or (failure.was_connected and now - started > _GOOD_RUN_SECONDS):
            self._failures, self._failing_since = 0, now
        if not (self._failures and type(failure) is self._last_kind):
            self._last_kind, self._alike_since = type(failure), now
        seconds = now - self._failing_since
        delay = min(_FIRST_DELAY * 2.0 ** min(self._failures, 20), failure.longest_delay)
        is_hopeless = now - self._alike_since >= failure.hopeless_after and not self.waits_for_person
        if is_hopeless or seconds + delay > self.patience or failure.retry_after > LONGEST_RETRY_AFTER:
            raise failure
        if seconds > failure.quiet_seconds:
            self._has_told = True
            self.tell(str(failure))
        self._failures += 1
        return max(delay, failure.retry_after)


def retrying_contention[T](transaction: Callable[[], T]) -> T:
    """For a command that works beside a running service."""
    return Retry(Contention, _COMMAND_PATIENCE_SECONDS).call(transaction)
