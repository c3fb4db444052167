"""Messages that wait in the database: refused ones on their way out, and returned ones on their way in."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from db import held
from db.errors import DatabaseUnavailable
from db.held import Held, Purpose
from db.model.envelopes import BadMessage, Position
from db.model.messages import probable_mbid
from db.retrying import Retry
from procs.broker.connection import Broker, connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.headers import reason_of, refusal_headers
from procs.broker.publisher import Publisher, persistent
from procs.broker.topology import Topology, declare, look_at
from procs.consumer.storage import OnFailure, Stopping, Storage
from procs.consumer.subscription import Delivery, DeliveryReader, Inbox, identify
from procs.runtime.board import Dependency
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings

_PAGE_LETTERS = 2000
_SLOW_SECONDS = 2
# Kept beside the headers while a letter is held, for the counters. It is not sent.
_MBID = "mbid"
# How many are tried together, by the number of deaths so far. Past the end, the first one is refused.
_TRIED_TOGETHER = (2000, 40, 1, 1, 1)
Store = Callable[[Sequence[Delivery], OnFailure], Awaitable[int]]


class DeadLetters:
    """Sets refused messages aside. They are held until the broker has confirmed their dead letters.

    They go over a connection of their own, because under a memory alarm the broker blocks whoever publishes.
    """

    def __init__(self, settings: Settings, topology: Topology, storage: Storage, reporter: Reporter) -> None:
        self._settings = settings
        self._topology = topology
        self._storage = storage
        self._reporter = reporter
        self._added = asyncio.Event()
        self.waiting = 0
        self.drained = asyncio.Event()
        self.drained.set()

    async def resume(self) -> None:
        """Take up the letters that an earlier consumer left."""
        count = partial(held.count, data_type=self._storage.data_type, purpose=Purpose.REFUSED)
        self._note_added(await self._storage.write(count))

    async def add(self, batch: Sequence[Delivery], position: Position) -> None:
        """Take the refused messages of a committed batch, which may then be acknowledged."""
        stored_later: set[str | None] = set()
        letters = []
        for delivery in reversed(batch):
            if delivery.refusal:
                refused_at = delivery.refused_at or position
                headers = refusal_headers(
                    delivery.refusal, refused_at, is_superseded=delivery.mbid in stored_later
                )
                letters.append(Held(headers | {_MBID: delivery.mbid}, delivery.body))
            else:
                stored_later.add(delivery.mbid)
        letters.reverse()
        data_type = self._storage.data_type
        await self._storage.write(
            lambda connection: held.add(connection, data_type, Purpose.REFUSED, letters)
        )
        self._note_added(len(letters))

    async def forward(self) -> None:
        """Runs for as long as the consumer holds its type."""
        try:
            await Retry(BrokerUnavailable, tell=self._report_outage).call_async(
                self._connect_and_forward, asyncio.sleep
            )
        finally:
            self._reporter.report.waiting_for.pop(Dependency.DEAD_LETTER_QUEUE, None)

    def _note_added(self, count: int) -> None:
        if count:
            self.waiting += count
            self.drained.clear()
            self._added.set()

    def _report_outage(self, reason: str | None) -> None:
        if self.waiting:
            self._reporter.note_outage(Dependency.DEAD_LETTER_QUEUE, reason)

    async def _connect_and_forward(self) -> None:
        await self._added.wait()
        async with connect(self._settings, f"{self._topology.type_name} dead letters") as broker:
            await declare(broker, self._topology)
            publisher = await Publisher.open(broker)
            while await self._added.wait():
                await self._forward_page(broker, publisher)

    async def _forward_page(self, broker: Broker, publisher: Publisher) -> None:
        expected, data_type = self.waiting, self._storage.data_type
        letters = await self._storage.write(
            lambda connection: held.oldest(connection, data_type, Purpose.REFUSED, _PAGE_LETTERS)
        )
        mbids_by_reason = defaultdict(list)
        for letter in letters:
            mbids_by_reason[reason_of(letter.headers)].append(letter.headers.pop(_MBID))
            publisher.publish(self._topology.dead_letter_exchange, letter.body, persistent(letter.headers))
        slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._report_slowness, broker)
        try:
            await publisher.confirmed()
        finally:
            slow.cancel()
        await self._storage.write(lambda connection: held.remove(connection, letters))
        queue = await look_at(publisher.channel, self._topology.dead_letter_queue)

        self._reporter.report.dead_letters = queue.message_count
        for reason, mbids in mbids_by_reason.items():
            for mbid in mbids:
                self._reporter.add_refusal(reason, mbid)
            log.warning("🚫 Dead-lettered", reason=reason, count=len(mbids), mbid=mbids[0])
        self.waiting = max(self.waiting - (len(letters) or expected), 0)
        self._reporter.reached(Dependency.DEAD_LETTER_QUEUE)
        if not self.waiting:
            self._added.clear()
            self.drained.set()

    def _report_slowness(self, broker: Broker) -> None:
        cause = f"it blocks publishers: {broker.blocked_by}" if broker.blocked_by else "no confirmation yet"
        self._reporter.waiting(Dependency.DEAD_LETTER_QUEUE, f"RabbitMQ is not taking dead letters ({cause})")


class Returned:
    """Messages that the broker has taken back several times. One of them may be what kills the consumer.

    They are moved into the database unread, and written from there in their order. Each death is counted, and
    makes the next try smaller, until the deadly message stands alone and is refused without being read.
    """

    def __init__(self, storage: Storage, store: Store, reporter: Reporter) -> None:
        self._storage = storage
        self._store = store
        self._reporter = reporter
        self.waiting = 0

    async def resume(self) -> None:
        """Take up those that an earlier consumer left."""
        count = partial(held.count, data_type=self._storage.data_type, purpose=Purpose.RETURNED)
        self.waiting = await self._storage.write(count)

    async def add(self, deliveries: Sequence[Delivery]) -> None:
        """They may then be acknowledged. Nothing that came after them may be written before `write_all`."""
        messages = [delivery.as_held() for delivery in deliveries]
        data_type = self._storage.data_type
        await self._storage.write(
            lambda connection: held.add(connection, data_type, Purpose.RETURNED, messages)
        )
        self.waiting += len(messages)

    async def write_all(self) -> None:
        most = _TRIED_TOGETHER[0]
        while self.waiting:
            if self._storage.stopping.is_set():
                raise Stopping
            read = partial(
                held.oldest, data_type=self._storage.data_type, purpose=Purpose.RETURNED, most=most
            )
            messages = await self._storage.write(read)
            if not messages:
                self.waiting = 0
                return
            deaths = messages[0].deaths
            is_deadly = deaths >= len(_TRIED_TOGETHER)
            most = 1 if is_deadly else _TRIED_TOGETHER[deaths]
            await self._write(messages[:most], is_deadly=is_deadly)
            self.waiting = max(self.waiting - len(messages[:most]), 1)  # only an empty read ends it
            most = min(most * 2, _TRIED_TOGETHER[0])

    async def _write(self, messages: Sequence[Held], *, is_deadly: bool) -> None:
        await self._storage.write(partial(held.add_deaths, messages=messages, deaths=1))
        inbox = Inbox(len(messages), flush_interval=0)
        reader = DeliveryReader()
        for message in messages:
            delivery = reader.read(0, True, message.headers, message.body)
            if is_deadly:
                delivery.refusal = BadMessage("its consumer died each time it was delivered")
                delivery.mbid = probable_mbid(message.body)
            else:
                identify(delivery)
            inbox.add(delivery)

        done = 0
        while inbox:
            batch = inbox.take()
            stored = await self._store(batch, partial(self._take_back_death, messages))
            await self._storage.write(partial(held.remove, messages=messages[done : done + len(batch)]))
            self._reporter.note_acknowledged(stored)
            done += len(batch)

    async def _take_back_death(self, messages: Sequence[Held]) -> None:
        """The consumer has lived to see the database fail, so a restart now is not these messages' doing."""
        take_back = partial(held.add_deaths, messages=messages, deaths=0)
        with suppress(DatabaseUnavailable):
            await self._storage.run(partial(self._storage.write_now, take_back))
