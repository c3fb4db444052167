"""Declares the topology again and again, because deleting an exchange silently unbinds our queue."""

import asyncio

from procs.broker.connection import connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.topology import Topology, declare
from procs.consumer.main import WAKE_SIGNAL
from procs.logs import log
from procs.parent.monitor import Monitor
from procs.settings import Settings


async def refresh_topology(monitor: Monitor, settings: Settings) -> None:
    await asyncio.sleep(settings.startup_delay)
    while settings.topology_refresh_interval:
        await asyncio.sleep(settings.topology_refresh_interval)
        try:
            await _refresh(monitor, settings)
            monitor.broker_answered = True
        except BrokerUnavailable as error:
            monitor.broker_answered = False
            log.warning("🧭 Could not refresh the topology", reason=str(error))


async def _refresh(monitor: Monitor, settings: Settings) -> None:
    async with connect(settings, "topology refresh") as broker:
        for name, child in monitor.children.items():
            child.declared = await declare(broker, Topology(settings.musicbrainz_exchange_prefix, name))
            for problem in child.declared.problems:
                log.error("🧭 A declaration failed", data_type=name, reason=problem)
            if child.declared.queued and child.slot.read().state == "disconnected":
                child.send(WAKE_SIGNAL)
