"""Keeps count of a type's queue and of its dead letters."""

import asyncio
import time
from contextlib import suppress

from procs.broker.connection import Broker
from procs.broker.errors import BrokerUnavailable
from procs.broker.topology import Topology, look_at
from procs.runtime.reporter import Reporter

_INTERVAL_SECONDS = 1


class QueueWatch:
    def __init__(self, topology: Topology, reporter: Reporter) -> None:
        self._topology = topology
        self._report = reporter.report
        self.others = 0  # consumers beside this one, while it is subscribed
        self.abandoned = 0  # consumers that the broker still counts, although their node is down

    async def watch_queue(self, broker: Broker) -> None:
        report = self._report
        while not broker.closed.done():
            with suppress(BrokerUnavailable):
                channel = await broker.channel()
                while True:
                    was_subscribed = report.subscribed
                    queue = await look_at(channel, self._topology.queue)
                    # A slow queue leader answers with zeros.
                    if queue.consumer_count or queue.message_count or not report.subscribed:
                        report.queued, report.queued_at = queue.message_count, time.monotonic()
                    if was_subscribed and queue.consumer_count:
                        self.abandoned = min(self.abandoned, queue.consumer_count - 1)
                    self.others = max(queue.consumer_count - 1 - self.abandoned, 0) if was_subscribed else 0
                    await asyncio.sleep(_INTERVAL_SECONDS)
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def watch_dead_letters(self, broker: Broker) -> None:
        """Apart from the queue, because a dead-letter queue whose node is down gives no answer at all."""
        while not broker.closed.done():
            with suppress(BrokerUnavailable):
                channel = await broker.channel()
                while True:
                    letters = await look_at(channel, self._topology.dead_letter_queue)
                    if not letters.consumer_count:  # a `dlq` command holds them while it reads
                        self._report.dead_letters = letters.message_count
                    await asyncio.sleep(_INTERVAL_SECONDS)
            self._report.dead_letters = None
            await asyncio.sleep(10 * _INTERVAL_SECONDS)
