"""Doing something on the broker, again on a new connection each time that it fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from db.retrying import Backoff
from procs.broker.errors import BrokerUnavailable

T = TypeVar("T")

_GOOD_RUN_SECONDS = 10


async def reconnecting(
    attempt: Callable[[], Awaitable[T]],
    on_failure: Callable[[BrokerUnavailable, Backoff], None],
    pause: Callable[[float], Awaitable[object]] = asyncio.sleep,
) -> T:
    """`attempt` makes its own connection. `on_failure` or `pause` may give up by raising."""
    backoff = Backoff()
    while True:
        started = time.monotonic()
        try:
            return await attempt()
        except BrokerUnavailable as failure:
            if failure.was_connected and time.monotonic() - started > _GOOD_RUN_SECONDS:
                backoff.reset()
            on_failure(failure, backoff)
            delay = backoff.delay_after(failure)
        await pause(delay)
