"""Logs each change of condition once, with all the types that it concerns."""

import asyncio
from collections import defaultdict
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
    losses: dict[str, int] = defaultdict(int)
    while True:
        await asyncio.sleep(_INTERVAL_SECONDS)
        current: dict[_Trouble, list[str]] = defaultdict(list)
        for name, status in monitor.statuses().items():
            tally = monitor.children[name].slot.read().tally
            if tally.lost_connections > losses[name] and tally.last_loss != status.reason:
                current[_Trouble(_BROKER_LOST, tally.last_loss)].append(name)
            losses[name] = tally.lost_connections
            if event := _EVENTS.get(status.state):
                current[_Trouble(event, status.reason, status.next_step)].append(name)
        if not current and (reason := monitor.probes.failures.get(Dependency.BROKER)):
            current[_Trouble("🧭 Could not refresh the topology", reason)] = list(monitor.children)

        for trouble in current.keys() - known:
            names = current[trouble]
            write = log.info if trouble.event == _EVENTS[State.STANDBY] else log.warning
            data_type = names[0] if len(names) == 1 else "all"
            write(
                trouble.event,
                data_type=data_type,
                types=names,
                reason=trouble.reason,
                next_step=trouble.next_step,
            )
        was_waiting, is_waiting = (
            any(t.event == _EVENTS[State.WAITING] for t in each) for each in (known, current)
        )
        if was_waiting and not is_waiting:
            log.info("✅ No longer waiting")
        known = set(current)
