"""The consuming channel: what it lets in, and what it acknowledges."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from db.entities import digest
from db.errors import BadMessage
from procs.broker.connection import Broker, Channel
from procs.broker.dead_letter_format import whole_number
from procs.broker.publisher import EXPECTED_HEADER
from procs.broker.topology import DELIVERY_LIMIT, Topology
from procs.consumer.dead_letters import DeadLetters
from procs.consumer.inbox import BATCH_BYTES, Delivery, Inbox, identify, read_delivery
from procs.consumer.reporter import Reporter
from procs.settings import Settings
from procs.waiting import wait_for_event

# Every crash returns the whole prefetch window, and the broker drops what is returned too often. So a
# subscription starts with a window of one, and keeps it while messages have been returned this often.
_SUSPICIOUS_RETURNS = 5
_LARGEST_PREFETCH = 65535


class Subscription:
    def __init__(
        self, settings: Settings, topology: Topology, broker: Broker, channel: Channel, reporter: Reporter
    ) -> None:
        self._topology = topology
        self._broker = broker
        self._channel = channel
        self._reporter = reporter
        self._full_window = min(3 * settings.postgres_batch_size, _LARGEST_PREFETCH)
        self._window = 1
        self._consumer_tag = ""
        self._may_widen = False
        self._crashed_on, reporter.report.suspect = reporter.report.suspect, None
        self.inbox = Inbox(settings.postgres_batch_size, settings.postgres_batch_flush_interval)
        self.dead_letters = DeadLetters(settings, topology, reporter, self._settle_dead_letter)
        self.changed = asyncio.Event()
        self.receiving = True
        self.in_flight = 0
        self.expected: int | None = None
        self.last_delivery_at = time.monotonic()

    async def start(self) -> None:
        self._consumer_tag = await self._channel.subscribe(self._topology.queue, self._window, self._receive)

    async def widen_if_safe(self) -> None:
        if self._may_widen and self._window == 1:
            await self._channel.call(self._channel.raw.basic_cancel, self._consumer_tag)
            self._window = self._full_window  # a consumer's prefetch is fixed when it starts
            await self.start()

    def seconds_until_due(self) -> float | None:
        window_is_full = self.in_flight >= self._window and (self._window > 1 or not self._may_widen)
        return self.inbox.seconds_until_due(
            time.monotonic(), no_more_coming=window_is_full or not self.receiving
        )

    def take(self) -> list[Delivery]:
        batch = self.inbox.take()
        self._regulate()
        return batch

    async def settle(self, batch: Sequence[Delivery], refused_at: float) -> None:
        """Acknowledge a committed batch; its refused messages follow when the broker has them."""
        stored = [delivery for delivery in batch if delivery.refusal is None]
        if len(stored) < len(batch):
            were_flowing = self.dead_letters.drained.is_set()
            self.dead_letters.add(batch, refused_at)
            await wait_for_event(self.dead_letters.drained, 0.5 if were_flowing else 0)
        if not stored:
            return
        self.in_flight -= len(stored)
        self._reporter.report.suspect = None
        if self.dead_letters.pending:
            sent = all(self._channel.acknowledge(delivery.tag) for delivery in stored)
        else:
            sent = self._channel.acknowledge(stored[-1].tag, multiple=True)
        if sent and not stored[0].marker:
            self._reporter.tally.acknowledged += len(stored)
            self._reporter.tally.last_message_time = time.time()

    def _settle_dead_letter(self, delivery: Delivery) -> None:
        self._channel.acknowledge(delivery.tag)
        self.in_flight -= 1
        self._reporter.report.suspect = None
        self._regulate()
        self.changed.set()

    def _receive(self, tag: int, redelivered: bool, headers: dict[str, Any] | None, body: bytes) -> None:
        if not self.receiving:
            return
        self.last_delivery_at = now = time.monotonic()
        delivery = read_delivery(tag, redelivered, headers, body, now)
        if headers and EXPECTED_HEADER in headers:
            self.expected = whole_number(headers, EXPECTED_HEADER) or None
        if self._window > 1 or self._admit_alone(delivery):
            identify(delivery)
        self.in_flight += 1
        if self.inbox.add(delivery) or self.in_flight >= self._window:
            self._regulate()
            self.changed.set()

    def _admit_alone(self, delivery: Delivery) -> bool:
        """Whether to go on with a message that came through the window of one."""
        self._may_widen = delivery.returns < _SUSPICIOUS_RETURNS
        if self._may_widen:
            return True
        suspect = digest(delivery.body)
        if delivery.returns >= DELIVERY_LIMIT and suspect == self._crashed_on:
            # The broker would drop it next time, without a reason and without a confirmation.
            delivery.refusal = BadMessage("its consumer died each time it was delivered")
            return False
        self._reporter.report.suspect = suspect
        self._reporter.publish()
        return True

    def _regulate(self) -> None:
        if self.inbox.bytes + self.dead_letters.pending_bytes >= BATCH_BYTES and self._window > 1:
            self._broker.valve.shut()
        else:
            self._broker.valve.open()
