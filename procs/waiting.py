"""Waiting, for code that runs on an event loop."""

import asyncio
from contextlib import suppress


def retry_delay(failures: int) -> float:
    """Short enough that work resumes within a few seconds of a server's return."""
    return min(0.05 * 2.0 ** min(failures, 10), 1.5)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()
