"""Bounds the bytes that a subscription holds, while keeping its connection alive."""

import asyncio

from procs.broker.pika_internals.valve import Valve

# The broker closes a connection to which it cannot finish a send for 30 s, and pika one that is silent for
# 15 s. So a full reader still takes a little at intervals, and always up to the end of a message.
_INTERVAL_SECONDS = 8
_BYTES_AN_INTERVAL = 2 * 2**20
# Past this, the connection is left to time out: the messages then go back to the queue.
_MOST_BYTES = 160 * 2**20


class Throttle:
    def __init__(self, valve: Valve, usual_bytes: int) -> None:
        self._valve = valve
        self._usual_bytes = usual_bytes
        self._held = 0
        self._allowed = usual_bytes
        self._timer: asyncio.TimerHandle | None = None

    def holding(self, held_bytes: int) -> None:
        """Call this after each whole message that comes, and whenever some are let go."""
        if held_bytes < self._held:
            self._allowed = self._usual_bytes
        self._held = held_bytes
        if held_bytes < self._allowed:
            self.release()
        elif not self._timer:
            self._valve.shut()
            self._timer = asyncio.get_running_loop().call_later(_INTERVAL_SECONDS, self._let_some_in)

    def release(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._valve.open()

    def _let_some_in(self) -> None:
        if self._held < _MOST_BYTES:
            self._allowed = self._held + _BYTES_AN_INTERVAL
            self.release()
