"""pika's callbacks as awaitables, each with a deadline."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import pika
import pika.channel

from procs.broker.errors import BrokerUnavailable, BrokerUnreachable, as_unavailable
from procs.broker.pika_internals.shortcut import Receiver, ShortcutConnection
from procs.broker.pika_internals.valve import Valve
from procs.runtime.setting_kinds import Server
from procs.runtime.settings import Settings

HEARTBEAT_SECONDS = 10
_CONNECT_SECONDS = 4
_ANSWER_SECONDS = 20
LARGEST_BODY = 512 * 2**20  # the most that RabbitMQ can be set to allow
# RabbitMQ 4.3 cancels a consumer that is too slow. Earlier versions close its channel, with the reason.
_CANCELLED = (
    "RabbitMQ cancelled the subscription: the queue was deleted, or a delivery timed out (consumer_timeout)"
)

# Its failures reach us as exceptions, and it would log whole messages.
logging.getLogger("pika").setLevel(logging.CRITICAL + 1)


class _Endpoint:
    """Something that the broker can close. `closed` then holds the reason."""

    def __init__(self, where: str, settings: Settings) -> None:
        self.where = where
        self._settings = settings
        self.closed: asyncio.Future[BrokerUnavailable] = asyncio.get_running_loop().create_future()

    def fail(self, reason: BrokerUnavailable) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)

    def require_open(self) -> None:
        if self.closed.done():
            raise self.closed.result()

    async def outcome(self, answer: asyncio.Future[Any], timeout: float | None = _ANSWER_SECONDS) -> Any:
        await asyncio.wait([answer, self.closed], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            self.fail(BrokerUnavailable(f"RabbitMQ at {self.where}: no answer for {timeout} s"))
            self.require_open()
        return answer.result()

    def _on_close(self, _source: object, error: BaseException) -> None:
        self.fail(as_unavailable(error, self.where, self._settings))


class Channel(_Endpoint):
    def __init__(self, where: str, settings: Settings, raw: pika.channel.Channel) -> None:
        super().__init__(where, settings)
        self.raw = raw
        raw.add_on_close_callback(self._on_close)

    async def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of `raw` and return the broker's answer."""
        self.require_open()
        answer = asyncio.get_running_loop().create_future()
        try:
            method(*arguments, **options, callback=answer.set_result)
        except pika.exceptions.AMQPError as error:
            raise as_unavailable(error, self.where, self._settings) from None
        return (await self.outcome(answer)).method

    async def subscribe(self, queue: str, prefetch: int, receive: Receiver, **options: Any) -> str:
        def on_message(_channel: object, method: Any, properties: Any, body: bytes) -> None:
            receive(method.delivery_tag, method.redelivered, properties.headers, body)

        await self.call(self.raw.basic_qos, prefetch_count=prefetch)
        assert isinstance(self.raw.connection, ShortcutConnection)
        self.raw.connection.receivers[self.raw.channel_number] = receive
        return str((await self.call(self.raw.basic_consume, queue, on_message, **options)).consumer_tag)

    def acknowledge(self, tag: int, *, multiple: bool = False) -> bool:
        """Whether the ack was sent. Tags die with their channel."""
        if usable := self.raw.is_open and not self.closed.done():
            self.raw.basic_ack(tag, multiple)
        return usable

    async def close(self) -> None:
        if self.raw.is_open:
            self.raw.close()
            await asyncio.wait([self.closed], timeout=_ANSWER_SECONDS)


class Broker(_Endpoint):
    def __init__(self, settings: Settings, parameters: pika.ConnectionParameters) -> None:
        super().__init__(str(Server(parameters.host, parameters.port)), settings)
        self.valve = Valve()
        self.opened = asyncio.get_running_loop().create_future()
        self.blocked_by: str | None = None
        self.raw = ShortcutConnection(
            parameters, self.opened.set_result, self._on_close, self._on_close, custom_ioloop=self.valve
        )
        self.raw.add_on_connection_blocked_callback(self._on_blocking)
        self.raw.add_on_connection_unblocked_callback(self._on_blocking)

    async def channel(self) -> Channel:
        self.require_open()
        opened = asyncio.get_running_loop().create_future()
        try:
            channel = Channel(
                self.where, self._settings, self.raw.channel(on_open_callback=opened.set_result)
            )
        except pika.exceptions.AMQPError as error:
            raise as_unavailable(error, self.where, self._settings) from None
        channel.raw.add_on_cancel_callback(lambda _frame: channel.fail(BrokerUnavailable(_CANCELLED)))
        await channel.outcome(opened)
        return channel

    async def close(self) -> None:
        """Politely for a second, which flushes the last acks; then by force."""
        self.valve.open()
        try:
            if not (self.raw.is_closing or self.raw.is_closed):
                self.raw.close()
            await asyncio.wait([self.closed], timeout=1)
        finally:
            self.raw.abort()

    def _on_blocking(self, _connection: object, frame: Any) -> None:
        self.blocked_by = getattr(frame.method, "reason", None)


@asynccontextmanager
async def connect(settings: Settings, purpose: str) -> AsyncIterator[Broker]:
    """A connection to the first of the hosts that answers."""
    failures = []
    for host, port in settings.brokers:
        broker = Broker(settings, _parameters(settings, host, port, purpose))
        try:
            try:
                await broker.outcome(broker.opened)
            except BrokerUnavailable as failure:
                failures.append(str(failure))
                continue
            yield broker
            return
        finally:
            await broker.close()
    raise BrokerUnreachable("; ".join(failures))


def _parameters(settings: Settings, host: str, port: int, purpose: str) -> pika.ConnectionParameters:
    tls = None
    if settings.broker_uses_tls:
        tls = pika.SSLOptions(ssl.create_default_context(cafile=settings.rabbitmq_ca_file or None), host)
    return pika.ConnectionParameters(
        host,
        port,
        settings.rabbitmq_vhost,
        pika.PlainCredentials(settings.secret("rabbitmq_username"), settings.secret("rabbitmq_password")),
        heartbeat=HEARTBEAT_SECONDS,
        ssl_options=tls,
        socket_timeout=_CONNECT_SECONDS / 2,
        stack_timeout=_CONNECT_SECONDS,
        client_properties={"connection_name": f"brainztableinator {purpose}"},
        max_inbound_message_body_size=LARGEST_BODY,
    )
