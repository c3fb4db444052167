"""The parent's own visits to the servers, for what no consumer would notice."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import closing

from db.connection import CONNECT_SECONDS
from db.errors import DatabaseUnavailable, TooManyConnections
from procs.broker.connection import connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.topology import Topology, declare
from procs.consumer.main import WAKE_SIGNAL
from procs.parent.child import Child
from procs.parent.monitor import Monitor
from procs.runtime.board import Dependency, State
from procs.runtime.database import new_database
from procs.runtime.logs import log
from procs.runtime.settings import Settings
from procs.runtime.waiting import in_daemon_thread

_UNANSWERED_SECONDS = 3  # a consumer that has waited this long may be facing a frozen server


async def refresh_topology(children: Mapping[str, Child], monitor: Monitor, settings: Settings) -> None:
    """Again and again, because deleting an exchange silently unbinds our queue."""
    await asyncio.sleep(settings.startup_delay)
    while settings.topology_refresh_interval:
        await asyncio.sleep(settings.topology_refresh_interval)
        try:
            await _refresh(children, settings)
        except BrokerUnavailable as failure:
            monitor.probes.note(Dependency.BROKER, failure)
        else:
            monitor.probes.note(Dependency.BROKER, None)


async def probe_database(monitor: Monitor, settings: Settings) -> None:
    """At each topology refresh while a consumer is disconnected, and whenever one gets no answer."""
    tried_at = time.monotonic()
    while True:
        await asyncio.sleep(min(1, settings.topology_refresh_interval or 1))
        seen = monitor.observations()
        is_due = 0 < settings.topology_refresh_interval <= time.monotonic() - tried_at
        if (
            Dependency.DATABASE in monitor.probes.failures
            or any(each.database_busy_for > _UNANSWERED_SECONDS for each in seen)
            or (is_due and any(each.report.state is State.DISCONNECTED for each in seen))
        ):
            monitor.probes.note(Dependency.DATABASE, await in_daemon_thread(lambda: _try_database(settings)))
            tried_at = time.monotonic()


async def _refresh(children: Mapping[str, Child], settings: Settings) -> None:
    async with connect(settings, "topology refresh") as broker:
        for name, child in children.items():
            child.declared = await declare(broker, Topology(settings.musicbrainz_exchange_prefix, name))
            for problem in child.declared.problems:
                log.error("🧭 A declaration failed", data_type=name, reason=problem)
            if child.declared.queued and child.slot.read().state is State.DISCONNECTED:
                child.send(WAKE_SIGNAL)


def _try_database(settings: Settings) -> DatabaseUnavailable | None:
    try:
        with closing(new_database(settings)) as database, database.connected(CONNECT_SECONDS):
            return None
    except TooManyConnections:
        return None  # it answers, and our consumers may well be the ones that fill it
    except DatabaseUnavailable as failure:
        return failure
