"""Gets one type's messages safely into its queue: confirmed, paced, and again after an outage."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from procs.broker.connection import LARGEST_BODY, connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.publisher import EXPECTED_HEADER, Publisher, persistent
from procs.broker.topology import Topology, declare, look_at
from procs.errors import Failure
from procs.settings import Settings
from procs.waiting import retry_delay

_PATIENCE_SECONDS = 600
_CONFIRM_SECONDS = 120
_PARCELS_IN_FLIGHT = 4


@dataclass
class Parcel:
    messages: list[tuple[int, bytes]]
    too_large: Callable[[int, str], None] = lambda _line, _reason: None
    expected: int | None = None
    sent_up_to: int | None = None  # the publisher's count after its last message


class Outbox:
    def __init__(
        self, settings: Settings, type_name: str, max_backlog: int, say: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._topology = Topology(settings.musicbrainz_exchange_prefix, type_name)
        self._max_backlog = max_backlog
        self._say = say
        self._connection = AsyncExitStack()
        self._unconfirmed: deque[Parcel] = deque()
        self._largest = LARGEST_BODY
        self._room = 0  # messages that we may send before looking at the backlog again

    async def __aenter__(self) -> "Outbox":
        try:
            await self._connect()
        except BaseException:
            await self._connection.aclose()
            raise
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._connection.aclose()

    async def send(self, parcel: Parcel) -> None:
        self._unconfirmed.append(parcel)
        await self.settle(leave=_PARCELS_IN_FLIGHT)

    async def settle(self, leave: int = 0) -> None:
        """Return when no more than that many parcels are unconfirmed."""
        failures, failed_at = 0, 0.0
        while True:
            try:
                if failures:
                    await self._connect()
                return await self._advance(leave)
            except BrokerUnavailable as error:
                if limit := re.search(r"larger than (?:configured )?max size (\d+)", str(error)):
                    self._largest = int(limit[1])
                elif not failed_at:
                    failed_at = time.monotonic()
                    self._say(f"{self._topology.type_name}: waiting for the broker. {error}")
                elif time.monotonic() - failed_at > _PATIENCE_SECONDS:
                    raise
                await asyncio.sleep(retry_delay(failures))
                failures += 1

    async def _connect(self) -> None:
        await self._connection.aclose()
        purpose = f"{self._topology.type_name} publisher"
        self._broker = await self._connection.enter_async_context(connect(self._settings, purpose))
        declared = await declare(self._broker, self._topology)
        if not declared.bound:
            raise Failure(f"Messages would not reach {self._topology.queue}. {'; '.join(declared.problems)}")
        self._publisher = await Publisher.open(self._broker)
        for parcel in self._unconfirmed:
            parcel.sent_up_to = None

    async def _advance(self, leave: int) -> None:
        for parcel in self._unconfirmed:
            if parcel.sent_up_to is None:
                await self._wait_for_room(len(parcel.messages))
                self._publish(parcel)
        while len(self._unconfirmed) > leave:
            await self._confirmation(self._unconfirmed[0])
            self._unconfirmed.popleft()

    def _publish(self, parcel: Parcel) -> None:
        for line, body in parcel.messages:
            if len(body) > self._largest:
                reason = f"its {len(body):,} bytes are too large for the broker: raise max_message_size"
                parcel.too_large(line, f"{reason}, now {self._largest:,}")
        parcel.messages = [message for message in parcel.messages if len(message[1]) <= self._largest]
        plain = persistent()
        properties = persistent({EXPECTED_HEADER: parcel.expected}) if parcel.expected else plain
        for _, body in parcel.messages:
            self._publisher.publish(self._topology.exchange, body, properties)
            properties = plain
        parcel.sent_up_to = self._publisher.published

    async def _wait_for_room(self, wanted: int) -> None:
        paused = False
        while self._room <= 0:
            queue = await look_at(self._publisher.channel, self._topology.queue)
            self._room = self._max_backlog - queue.message_count
            if self._room < (self._max_backlog / 10 if paused else 1):
                if not paused:
                    hint = "" if queue.consumer_count else "; nothing consumes them, so start the service"
                    self._say(
                        f"{self._topology.type_name}: paused with a backlog of {queue.message_count:,}{hint}"
                    )
                self._room, paused = 0, True
                await asyncio.sleep(0.25)
        self._room -= wanted

    async def _confirmation(self, parcel: Parcel) -> None:
        """Waits out an alarm. Any other long silence means that the queue is down."""
        silence, announced = 0, False
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await self._publisher.confirmed(parcel.sent_up_to)
            silence = 0 if (alarm := self._broker.blocked_by) else silence + 1
            if silence > _CONFIRM_SECONDS:
                raise BrokerUnavailable(f"RabbitMQ confirms nothing for {self._topology.queue}: is it down?")
            if alarm and not announced:
                announced = True
                self._say(f"{self._topology.type_name}: paused, as RabbitMQ is {alarm}")
