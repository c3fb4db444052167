"""The consuming channel: what it lets in, and what it acknowledges."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from procs.broker.connection import Broker, Channel
from procs.broker.throttle import Throttle
from procs.consumer.deliveries import Delivery, DeliveryReader, identify
from procs.consumer.inbox import BATCH_BYTES, Inbox


class Subscription:
    def __init__(self, broker: Broker, channel: Channel, inbox: Inbox, window: int) -> None:
        self.channel = channel
        self.inbox = inbox
        self.changed = asyncio.Event()  # something has happened that the consumer must look at
        self.is_receiving = True
        self.unacknowledged = 0
        self.last_delivery_at = time.monotonic()
        self._window = window
        self._reader = DeliveryReader()
        self._throttle = Throttle(broker.valve, BATCH_BYTES)
        channel.closed.add_done_callback(lambda _: self.changed.set())

    async def start(self, queue: str) -> None:
        await self.channel.subscribe(queue, self._window, self._receive)

    def stop_receiving(self) -> None:
        """What comes after this is ignored, and goes back to the queue when the connection closes."""
        self.is_receiving = False
        self._throttle.release()
        self.changed.set()

    def seconds_until_due(self) -> float | None:
        no_more_coming = self.unacknowledged >= self._window or not self.is_receiving
        return self.inbox.seconds_until_due(time.monotonic(), no_more_coming=no_more_coming)

    def take(self) -> list[Delivery]:
        batch = self.inbox.take()
        if self.is_receiving:
            self._throttle.holding(self.inbox.bytes)
        return batch

    def acknowledge(self, batch: Sequence[Delivery]) -> bool:
        """Whether the ack was sent. Batches are acknowledged whole, and in their order."""
        self.unacknowledged -= len(batch)
        return self.channel.acknowledge(batch[-1].tag, multiple=True)

    def _receive(self, tag: int, is_redelivered: bool, headers: dict[str, Any] | None, body: bytes) -> None:
        if not self.is_receiving:
            return
        delivery = self._reader.read(tag, is_redelivered, headers, body)
        self.last_delivery_at = delivery.received_at = time.monotonic()
        if not delivery.route.must_be_held:
            identify(delivery)
        self.unacknowledged += 1
        if self.inbox.add(delivery) or self.unacknowledged >= self._window:
            self._throttle.holding(self.inbox.bytes)
            self.changed.set()
