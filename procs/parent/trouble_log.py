"""Logs each change of condition once, with all the types that it concerns."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from procs.parent.monitor import Monitor
from procs.runtime.board import Dependency, State
from procs.runtime.logs import log

_INTERVAL_SECONDS = 0.5
_EVENTS = {
    State.WAITING: "⏳ Waiting",
    State.STANDBY: "👥 Standing by",
    State.SLOW: "🐌 The consumer is slow",
    State.STALLED: "🐌 The consumer is stalled",
    State.CRASHING: "💥 The consumer keeps dying",
}
_BROKER_LOST = "🔌 Lost the connection to the broker"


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
    for name, status in monitor.statuses().items():
        tally = monitor.children[name].slot.read().tally
        if tally.lost_connections > lost_connections[name] and tally.last_loss != status.reason:
            found[_Trouble(_BROKER_LOST, tally.last_loss)].append(name)
        lost_connections[name] = tally.lost_connections
        if event := _EVENTS.get(status.state):
            found[_Trouble(event, status.reason, status.next_step)].append(name)
    if not found and (reason := monitor.probes.failures.get(Dependency.BROKER)):
        found[_Trouble("🧭 Could not refresh the topology", reason)] = list(monitor.children)
    return found


def _has_outage(troubles: Iterable[_Trouble]) -> bool:
    return any(each.event == _EVENTS[State.WAITING] for each in troubles)


def _log(trouble: _Trouble, names: list[str]) -> None:
    write = log.info if trouble.event == _EVENTS[State.STANDBY] else log.warning
    data_type = names[0] if len(names) == 1 else "all"
    write(trouble.event, data_type=data_type, types=names, reason=trouble.reason, next_step=trouble.next_step)
