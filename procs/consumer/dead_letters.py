"""Sets refused messages aside. They wait in the database until the broker has confirmed their dead letters.

They go over a connection of their own, because under a memory alarm the broker blocks whoever publishes.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from db import held
from db.held import Held, Purpose
from db.model.envelopes import Position
from db.retrying import Backoff
from procs.broker.connection import Broker, connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.headers import reason_of, refusal_headers
from procs.broker.publisher import Publisher, persistent
from procs.broker.reconnecting import reconnecting
from procs.broker.topology import Topology, declare, look_at
from procs.consumer.storage import Storage
from procs.consumer.subscription import Delivery
from procs.runtime.board import Dependency
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings

_PAGE_LETTERS = 2000
_SLOW_SECONDS = 2
# Kept beside the headers while a letter is held, for the counters. It is not sent.
_MBID = "mbid"


class DeadLetters:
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
            await reconnecting(self._connect_and_forward, self._report_failure)
        finally:
            self._reporter.report.waiting_for.pop(Dependency.DEAD_LETTER_QUEUE, None)

    def _note_added(self, count: int) -> None:
        if count:
            self.waiting += count
            self.drained.clear()
            self._added.set()

    def _report_failure(self, failure: BrokerUnavailable, backoff: Backoff) -> None:
        if self.waiting and backoff.is_outage(failure):  # the first may only be a deleted queue
            self._reporter.waiting(Dependency.DEAD_LETTER_QUEUE, failure)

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
