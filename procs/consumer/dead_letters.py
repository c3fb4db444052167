"""Sets refused messages aside, on a connection of its own: a memory alarm blocks whoever publishes."""

import asyncio
import time
from collections.abc import Callable, Sequence

from procs.broker.connection import Broker, connect
from procs.broker.dead_letter_format import refusal_headers
from procs.broker.errors import BrokerUnavailable
from procs.broker.publisher import Publisher, persistent
from procs.broker.topology import Topology, declare
from procs.consumer.inbox import Delivery
from procs.consumer.reporter import Reporter
from procs.logs import log
from procs.settings import Settings
from procs.waiting import retry_delay

DEPENDENCY = "dead-letter queue"


class DeadLetters:
    def __init__(
        self, settings: Settings, topology: Topology, reporter: Reporter, settle: Callable[[Delivery], None]
    ) -> None:
        self._settings = settings
        self._topology = topology
        self._reporter = reporter
        self._settle = settle
        self._added = asyncio.Event()
        self._failures = 0
        self.pending: list[Delivery] = []
        self.pending_bytes = 0
        self.drained = asyncio.Event()
        self.drained.set()

    def add(self, batch: Sequence[Delivery], refused_at: float) -> None:
        """Take the refused messages of a committed batch."""
        stored_later: set[str | None] = set()
        refused = []
        for delivery in reversed(batch):
            if delivery.refusal:
                delivery.dead_letter_headers = refusal_headers(
                    delivery.refusal, delivery.first_refused_at or refused_at, delivery.mbid in stored_later
                )
                refused.append(delivery)
            else:
                stored_later.add(delivery.mbid)
        self.pending += reversed(refused)
        self.pending_bytes += sum(len(delivery.body) for delivery in refused)
        self.drained.clear()
        self._added.set()

    async def run(self) -> None:
        while True:
            await self._added.wait()
            try:
                async with connect(self._settings, f"{self._topology.type_name} dead letters") as broker:
                    await declare(broker, self._topology)
                    await self._publish_all(broker, await Publisher.open(broker))
            except BrokerUnavailable as error:
                if self._failures:  # the first may only be a deleted queue, which is declared again
                    self._reporter.waiting(DEPENDENCY, error)
                await asyncio.sleep(retry_delay(self._failures))
                self._failures += 1

    async def _publish_all(self, broker: Broker, publisher: Publisher) -> None:
        while await self._added.wait():
            sent = list(self.pending)
            for delivery in sent:
                properties = persistent(delivery.dead_letter_headers)
                publisher.publish(self._topology.dead_letter_exchange, delivery.body, properties)
            slow = asyncio.get_running_loop().call_later(2, self._report_slowness, broker)
            try:
                await publisher.confirmed()
            finally:
                slow.cancel()
            del self.pending[: len(sent)]
            self._finish(sent)
            del sent, delivery  # a refused body can be huge, and the next may be days away

    def _report_slowness(self, broker: Broker) -> None:
        cause = f"it blocks publishers: {broker.blocked_by}" if broker.blocked_by else "no confirmation yet"
        self._reporter.waiting(DEPENDENCY, f"RabbitMQ is not taking dead letters ({cause})")

    def _finish(self, confirmed: list[Delivery]) -> None:
        by_reason: dict[str, list[str | None]] = {}
        for delivery in confirmed:
            assert delivery.refusal
            self.pending_bytes -= len(delivery.body)
            self._reporter.tally.add_refusal(delivery.refusal.reason, delivery.mbid, time.time())
            by_reason.setdefault(delivery.refusal.reason, []).append(delivery.mbid)
            self._settle(delivery)
        for reason, mbids in by_reason.items():
            log.warning("🚫 Dead-lettered", reason=reason, count=len(mbids), mbid=mbids[0])
        self._failures = 0
        self._reporter.reached(DEPENDENCY)
        self._reporter.publish()
        if not self.pending:
            self._added.clear()
            self.drained.set()
