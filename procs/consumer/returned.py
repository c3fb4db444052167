"""Messages that the broker has taken back several times. One of them may be what kills the consumer.

They are moved into the database unread, and written from there in their order. Each death is counted, and
makes the next try smaller, until the deadly message stands alone and is refused without being read.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from db import held
from db.errors import DatabaseUnavailable
from db.held import Held, Purpose
from db.model.envelopes import BadMessage
from db.model.messages import only_mbid_in
from procs.consumer.handler import Handler
from procs.consumer.storage import Stopping, Storage
from procs.consumer.subscription import Delivery, DeliveryReader, Inbox, identify
from procs.runtime.reporter import Reporter

# How many are tried together, by the number of deaths so far. Past the end, the first one is refused.
_TRIED_TOGETHER = (2000, 40, 1, 1, 1)


class Returned:
    def __init__(self, storage: Storage, handler: Handler, reporter: Reporter) -> None:
        self._storage = storage
        self._handler = handler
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
                delivery.mbid = only_mbid_in(message.body)
            else:
                identify(delivery)
            inbox.add(delivery)

        done = 0
        while inbox:
            batch = inbox.take()
            stored = await self._handler.handle(batch, partial(self._take_back_death, messages))
            await self._storage.write(partial(held.remove, messages=messages[done : done + len(batch)]))
            self._reporter.note_acknowledged(stored)
            done += len(batch)

    async def _take_back_death(self, messages: Sequence[Held]) -> None:
        """The consumer has lived to see the database fail, so a restart now is not these messages' doing."""
        take_back = partial(held.add_deaths, messages=messages, deaths=0)
        with suppress(DatabaseUnavailable):
            await self._storage.run(partial(self._storage.write_now, take_back))
