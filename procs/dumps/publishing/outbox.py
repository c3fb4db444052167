"""Gets one type's messages safely into its queue: confirmed, paced, and again after an outage."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from db.model.envelopes import Origin
from db.model.messages import probable_mbid
from db.retrying import Retry
from procs.broker import headers
from procs.broker.connection import LARGEST_BODY, connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.publisher import Publisher, persistent
from procs.broker.topology import Topology, declare, look_at
from procs.dumps.lines import BadLine
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings

_PATIENCE_SECONDS = 600
_CONFIRM_SECONDS = 120
_BATCHES_IN_FLIGHT = 4


class Line(NamedTuple):
    number: int
    body: bytes


@dataclass
class MessageBatch:
    """Messages that are sent, and confirmed, together."""

    lines: list[Line]
    origin: Origin
    expected: int | None = None  # an estimate of the import's size
    on_too_large: Callable[[BadLine], None] = lambda _line: None
    sent_up_to: int | None = None  # the publisher's count after its last message
    was_sent_before: bool = False


class Outbox:
    def __init__(
        self, settings: Settings, type_name: str, max_backlog: int, say: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._topology = Topology(settings.musicbrainz_exchange_prefix, type_name)
        self._max_backlog = max_backlog
        self._say = say
        self._connection = AsyncExitStack()
        self._unconfirmed: deque[MessageBatch] = deque()
        self._largest = LARGEST_BODY
        self._room = 0  # messages that we may send before looking at the backlog again

    async def __aenter__(self) -> Outbox:
        try:
            await self._connect()
        except BaseException:
            await self._connection.aclose()
            raise
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._connection.aclose()

    async def send(self, batch: MessageBatch) -> None:
        self._unconfirmed.append(batch)
        await self.wait_for_confirmations(leave=_BATCHES_IN_FLIGHT)

    async def wait_for_confirmations(self, leave: int = 0) -> None:
        """Return when no more than that many batches are unconfirmed."""
        has_failed = has_said = False

        async def attempt() -> None:
            nonlocal has_failed, has_said
            try:
                if has_failed:
                    await self._connect()
                await self._advance(leave)
            except BrokerUnavailable as failure:
                has_failed = True
                if limit := re.search(r"larger than (?:configured )?max size (\d+)", str(failure)):
                    self._largest = int(limit[1])
                elif not has_said:
                    has_said = True
                    self._say(f"{self._topology.type_name}: waiting for the broker. {failure}")
                raise

        await Retry(BrokerUnavailable, _PATIENCE_SECONDS).call_async(attempt, asyncio.sleep)

    async def _connect(self) -> None:
        await self._connection.aclose()
        purpose = f"{self._topology.type_name} publisher"
        self._broker = await self._connection.enter_async_context(connect(self._settings, purpose))
        declared = await declare(self._broker, self._topology)
        if not declared.bound:
            raise Failure(f"Messages would not reach {self._topology.queue}. {'; '.join(declared.problems)}")
        self._publisher = await Publisher.open(self._broker)
        for batch in self._unconfirmed:
            batch.sent_up_to = None

    async def _advance(self, leave: int) -> None:
        for batch in self._unconfirmed:
            if batch.sent_up_to is None:
                await self._wait_for_room(len(batch.lines))
                self._publish(batch)
        while len(self._unconfirmed) > leave:
            await self._confirmation(self._unconfirmed[0])
            self._unconfirmed.popleft()

    def _publish(self, batch: MessageBatch) -> None:
        for line in batch.lines:
            if len(line.body) > self._largest:
                problem = f"its {len(line.body):,} bytes are too large for the broker"
                reason = f"{problem}: raise max_message_size, now {self._largest:,}"
                batch.on_too_large(BadLine(line.number, reason, probable_mbid(line.body)))
        batch.lines = [line for line in batch.lines if len(line.body) <= self._largest]

        common = headers.origin_headers(batch.origin)
        if batch.was_sent_before:
            common[headers.RESENT] = True
        batch.was_sent_before = True
        usual = persistent(common)
        properties = persistent(common | {headers.EXPECTED: batch.expected}) if batch.expected else usual
        for line in batch.lines:
            self._publisher.publish(self._topology.exchange, line.body, properties)
            properties = usual
        batch.sent_up_to = self._publisher.published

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

    async def _confirmation(self, batch: MessageBatch) -> None:
        """Waits out an alarm. Any other long silence means that the queue is down."""
        silence, announced = 0, False
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await self._publisher.confirmed(batch.sent_up_to)
            silence = 0 if (alarm := self._broker.blocked_by) else silence + 1
            if silence > _CONFIRM_SECONDS:
                raise BrokerUnavailable(f"RabbitMQ confirms nothing for {self._topology.queue}: is it down?")
            if alarm and not announced:
                announced = True
                self._say(f"{self._topology.type_name}: paused, as RabbitMQ is {alarm}")
