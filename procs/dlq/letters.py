"""Reads a dead-letter queue a page at a time. What is not removed goes back, in its old order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from db.model.envelopes import Position
from db.model.messages import probable_mbid
from procs.broker import headers as amqp_headers
from procs.broker.connection import Broker, Channel
from procs.broker.errors import BrokerRefused
from procs.broker.topology import look_at
from procs.runtime.errors import Failure
from procs.runtime.waiting import wait_for_event

_PAGE_LETTERS = 1000
_PAGE_BYTES = 4 * 2**20


@dataclass
class Letter:
    tag: int
    headers: dict[str, Any]
    body: bytes

    @property
    def reason(self) -> str:
        return amqp_headers.reason_of(self.headers)

    @property
    def refused_at(self) -> float | None:
        return self.position.time or None

    @property
    def position(self) -> Position:
        return amqp_headers.position_of(self.headers)

    @cached_property
    def mbid(self) -> str | None:
        return probable_mbid(self.body)


@dataclass(frozen=True)
class Selection:
    reason: str | None = None
    mbid: str | None = None

    def includes(self, letter: Letter) -> bool:
        has_reason = self.reason is None or self.reason.strip().casefold() in letter.reason.casefold()
        return has_reason and (self.mbid is None or self.mbid == letter.mbid)


class Scan:
    def __init__(self, broker: Broker, channel: Channel, queue: str) -> None:
        self.total = 0
        self._broker = broker
        self._channel = channel
        self._queue = queue
        self._page: list[Letter] = []
        self._page_bytes = self._received = 0
        self._page_ready = asyncio.Event()

    async def start(self, most: int | None) -> None:
        try:
            waiting = await look_at(self._channel, self._queue)
            if not waiting.consumer_count:
                self.total = waiting.message_count if most is None else min(waiting.message_count, most)
                # Letters that stay are held unacknowledged, so no prefetch limit can apply.
                await self._channel.subscribe(self._queue, 0, self._receive, exclusive=True)
                return
        except BrokerRefused as refusal:
            if refusal.not_found:
                return
            if "exclusive" not in str(refusal):
                raise
        raise Failure(f"Another program is reading {self._queue}: try again when it is done.")

    async def pages(self) -> AsyncIterator[list[Letter]]:
        """Only those that were there at the start, so that letters which fail again cannot keep it going."""
        while self._page or self._received < self.total:
            if not await wait_for_event(self._page_ready, 2) and not self._page:
                await self._give_up_if_gone()
                continue
            page, self._page, self._page_bytes = self._page, [], 0
            self._page_ready.clear()
            self._broker.valve.open()
            yield page

    def remove(self, letters: list[Letter]) -> None:
        for letter in letters:
            self._channel.require_open()
            self._channel.acknowledge(letter.tag)

    async def _give_up_if_gone(self) -> None:
        # The answer travels behind any deliveries, so none can still be on its way.
        if not (await look_at(self._channel, self._queue)).message_count and not self._page:
            self.total = self._received

    def _receive(self, tag: int, _redelivered: bool, headers: dict[str, Any] | None, body: bytes) -> None:
        if self._received < self.total:
            self._received += 1
            self._page.append(Letter(tag, headers or {}, body))
            self._page_bytes += len(body)
            if len(self._page) >= _PAGE_LETTERS or self._page_bytes >= _PAGE_BYTES:
                self._broker.valve.shut()
                self._page_ready.set()
            if self._received == self.total:
                self._page_ready.set()

    async def finish(self) -> None:
        self.total = self._received
        self._broker.valve.open()
        await self._channel.close()


@asynccontextmanager
async def scan(broker: Broker, queue: str, most: int | None = None) -> AsyncIterator[Scan]:
    reading = Scan(broker, await broker.channel(), queue)
    await reading.start(most)
    yield reading
    await reading.finish()
