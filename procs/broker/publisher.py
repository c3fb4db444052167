"""Publishing that is persistent, mandatory and confirmed, with the confirms pipelined."""

import asyncio
from typing import Any

import pika
from pika.spec import Basic

from procs.broker.connection import Broker, Channel
from procs.broker.errors import BrokerUnavailable
from procs.broker.pika_internals.properties import SharedProperties


def persistent(headers: dict[str, Any]) -> pika.BasicProperties:
    return SharedProperties(content_type="application/json", delivery_mode=2, headers=headers)


class Publisher:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.published = 0
        self._confirmed = 0  # this message and all before it
        self._confirmed_early: set[int] = set()
        self._advanced = asyncio.get_running_loop().create_future()

    @classmethod
    async def open(cls, broker: Broker) -> Publisher:
        channel = await broker.channel()
        publisher = cls(channel)
        # The broker confirms a message that it routed nowhere, but returns it first.
        unroutable = BrokerUnavailable("RabbitMQ had no queue bound to take a message")
        channel.raw.add_on_return_callback(lambda *_: channel.fail(unroutable))
        await channel.call(channel.raw.confirm_delivery, publisher._on_confirm)
        return publisher

    def publish(self, exchange: str, body: bytes, properties: pika.BasicProperties, queue: str = "") -> None:
        self.channel.require_open()
        if self.channel.raw.is_open:  # if not, `confirmed` is about to learn why
            self.channel.raw.basic_publish(exchange, queue, body, properties, mandatory=True)
        self.published += 1

    async def confirmed(self, up_to: int | None = None, timeout: float | None = None) -> None:
        """Wait until that many messages, or all, are safe in a queue."""
        while self._confirmed < (self.published if up_to is None else up_to):
            if self._advanced.done():
                self._advanced = asyncio.get_running_loop().create_future()
            await self.channel.outcome(self._advanced, timeout)

    def _on_confirm(self, frame: Any) -> None:
        if isinstance(frame.method, Basic.Nack):
            self.channel.fail(BrokerUnavailable("RabbitMQ declined a message: is the queue full or down?"))
        if self.channel.closed.done():
            return
        tag = frame.method.delivery_tag
        if frame.method.multiple:
            self._confirmed = max(self._confirmed, tag)
            self._confirmed_early = {early for early in self._confirmed_early if early > tag}
        else:
            self._confirmed_early.add(tag)
        while self._confirmed + 1 in self._confirmed_early:
            self._confirmed += 1
            self._confirmed_early.remove(self._confirmed)
        if not self._advanced.done():
            self._advanced.set_result(None)
