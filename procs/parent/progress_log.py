"""Periodic progress lines, which give way to a rare one while nothing is happening."""

import asyncio
import math
from collections.abc import Collection

from procs.parent.monitor import Monitor
from procs.parent.status import Status, remarks
from procs.runtime.logs import log
from procs.runtime.settings import Settings

_FIELDS = (
    "state",
    "inserted",
    "updated",
    "unchanged",
    "outdated",
    "dead_lettered",
    "backlog",
    "rate",
    "eta_seconds",
)


def idle_reason(statuses: Collection[Status], uptime: float, startup_idle_timeout: float) -> str | None:
    if any(status.backlog for status in statuses):
        return None
    if all(status.complete for status in statuses):
        is_flawless = all(status.progress == 1 for status in statuses)
        return "every import is complete" if is_flawless else "every import has ended"
    if uptime >= startup_idle_timeout and not any(s.acknowledged or s.dead_lettered for s in statuses):
        return "no message has arrived since the start"
    return None


async def log_progress(monitor: Monitor, settings: Settings) -> None:
    last_progress, last_idle = 0.0, -math.inf
    while True:
        await asyncio.sleep(min(1, settings.progress_log_interval, settings.idle_log_interval))
        statuses, now = monitor.statuses(), monitor.uptime
        if reason := idle_reason(statuses.values(), now, settings.startup_idle_timeout):
            if now - last_idle >= settings.idle_log_interval:
                last_idle = now
                stored = {name: status.acknowledged for name, status in statuses.items()}
                log.info("😴 Idle", reason=reason, message_counts=stored)
                for remark in remarks(statuses):
                    log.info("📝 Note", types=remark.types, note=remark.text)
        else:
            last_idle = -math.inf
            if now - last_progress >= settings.progress_log_interval:
                last_progress = now
                for name, status in statuses.items():
                    log.info("📊 Progress", data_type=name, **{key: getattr(status, key) for key in _FIELDS})
