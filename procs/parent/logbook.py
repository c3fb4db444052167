"""The parent's log: progress now and then, and each change of condition once."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from procs.parent.monitor import Monitor
from procs.parent.status import Status, describe, remarks
from procs.runtime.board import Dependency, State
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
_INTERVAL_SECONDS = 0.5
_EVENTS = {
    State.WAITING: "⏳ Waiting",
    State.STANDBY: "👥 Standing by",
    State.SLOW: "🐌 The consumer is slow",
    State.STALLED: "🐌 The consumer is stalled",
    State.CRASHING: "💥 The consumer keeps dying",
}
_BROKER_LOST = "🔌 Lost the connection to the broker"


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


class _Trouble(NamedTuple):
    event: str
    reason: str | None
    next_step: str | None = None


async def log_trouble(monitor: Monitor) -> None:
    known: set[_Trouble] = set()
    lost_connections: dict[str, int] = defaultdict(int)
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        current = _find_troubles(monitor, lost_connections)
        for trouble in current.keys() - known:
            _log(trouble, current[trouble])
        if _has_outage(known) and not _has_outage(current):
            log.info("✅ No longer waiting")
        known = set(current)


def _find_troubles(monitor: Monitor, lost_connections: dict[str, int]) -> dict[_Trouble, list[str]]:
    """Each with the types that have it. Brings `lost_connections` up to date."""
    found: dict[_Trouble, list[str]] = defaultdict(list)
    observations = monitor.observations()
    for seen in observations:
        name, tally, status = seen.name, seen.report.tally, describe(seen)
        if tally.lost_connections > lost_connections[name] and tally.last_loss != status.reason:
            found[_Trouble(_BROKER_LOST, tally.last_loss)].append(name)
        lost_connections[name] = tally.lost_connections
        if event := _EVENTS.get(status.state):
            found[_Trouble(event, status.reason, status.next_step)].append(name)
    if not found and (reason := monitor.probes.failures.get(Dependency.BROKER)):
        found[_Trouble("🧭 Could not refresh the topology", reason)] = [seen.name for seen in observations]
    return found


def _has_outage(troubles: Iterable[_Trouble]) -> bool:
    return any(each.event == _EVENTS[State.WAITING] for each in troubles)


def _log(trouble: _Trouble, names: list[str]) -> None:
    write = log.info if trouble.event == _EVENTS[State.STANDBY] else log.warning
    data_type = names[0] if len(names) == 1 else "all"
    write(trouble.event, data_type=data_type, types=names, reason=trouble.reason, next_step=trouble.next_step)
