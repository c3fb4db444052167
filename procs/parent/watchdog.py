"""Replaces consumers whose heartbeat has stopped, and reaps what falls to us as PID 1."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from procs.parent.child import Child
from procs.parent.condition import stuck_reason
from procs.runtime.forking import helper_processes
from procs.runtime.settings import Settings


async def watch(children: Iterable[Child], settings: Settings) -> None:
    while True:
        await asyncio.sleep(settings.stuck_check_interval)
        await asyncio.gather(*(_check(child, settings.heartbeat_timeout) for child in children))


def reap_orphans() -> None:
    """One by one: a blanket wait would take the statuses that multiprocessing waits for."""
    if os.getpid() == 1:
        for orphan in psutil.Process().children():
            if orphan.pid not in helper_processes():
                with suppress(ChildProcessError):
                    os.waitpid(orphan.pid, os.WNOHANG)


async def _check(child: Child, timeout: float) -> None:
    if child.process and (reason := stuck_reason(time.monotonic() - child.slot.heartbeat, timeout)):
        await child.replace(reason)
