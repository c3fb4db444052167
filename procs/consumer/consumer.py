"""A consumer's life: connect, wait until it can write, consume, disconnect when all is done."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from db.data_types import DataType
from db.errors import Contention, DatabaseUnavailable
from db.imports import Origin
from procs.broker.connection import Broker, Channel, connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.topology import Topology, declare, look_at
from procs.consumer.dead_letters import DEPENDENCY as DEAD_LETTER_QUEUE
from procs.consumer.reporter import Reporter
from procs.consumer.store import Store
from procs.consumer.subscription import Subscription
from procs.logs import log
from procs.settings import Settings
from procs.waiting import retry_delay, wait_for_event

T = TypeVar("T")
_POLL_SECONDS = 2.0
_QUIET_CONTENTION_SECONDS = 3


class _Stopping(Exception):
    """Asked to stop while waiting for the database."""


def should_disconnect(*, complete: bool, in_flight: int, quiet_for: float, delay: float) -> bool:
    return complete and not in_flight and 0 < delay <= quiet_for


class Consumer:
    def __init__(self, settings: Settings, data_type: DataType, reporter: Reporter) -> None:
        self._settings = settings
        self._topology = Topology(settings.musicbrainz_exchange_prefix, data_type.name)
        self._reporter = reporter
        self._report = reporter.report
        self._store = Store(settings, data_type, reporter)
        self._subscription: Subscription | None = None
        self._stopping = asyncio.Event()
        self._woken = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()
        if self._subscription:
            self._subscription.receiving = False
            self._subscription.changed.set()

    def wake(self) -> None:
        self._woken.set()

    async def run(self, delay: float) -> None:
        async with self._beside(self._beat()):
            await wait_for_event(self._stopping, delay)
            failures = 0
            while not self._stopping.is_set():
                started = time.monotonic()
                try:
                    await self._connect_and_consume()
                    await self._rest()
                except BrokerUnavailable as error:
                    self._report.state, self._report.queued = "starting", None
                    self._reporter.waiting("broker", error)
                    failures = 0 if time.monotonic() - started > 10 else failures + 1
                    await wait_for_event(self._stopping, retry_delay(failures))
                except _Stopping:
                    pass
        self._store.close()
        self._reporter.publish()

    async def _beat(self) -> None:
        while True:
            self._publish()
            await asyncio.sleep(min(0.5, self._settings.heartbeat_timeout / 4))

    def _publish(self) -> None:
        self._report.subscribed = self._subscription is not None
        self._report.in_flight = self._subscription.in_flight if self._subscription else 0
        if self._subscription:
            self._report.state = "working" if self._report.in_flight else "idle"
        self._reporter.publish()

    async def _connect_and_consume(self) -> None:
        async with connect(self._settings, self._topology.type_name) as broker:
            self._report.declared = await declare(broker, self._topology)
            for problem in self._report.declared.problems:
                log.error("🧭 A declaration failed", reason=problem)
            channel = await broker.channel()
            self._report.connected_to.add("broker")
            async with self._beside(self._watch_backlog(broker)):
                await self._insist(self._store.get_ready, channel)
                subscription = Subscription(self._settings, self._topology, broker, channel, self._reporter)
                try:
                    await subscription.start()
                    self._subscription = subscription
                    self._reporter.reached("broker")
                    log.info("🎧 Consuming", queue=self._topology.queue)
                    async with self._beside(subscription.dead_letters.run()):
                        await self._consume(subscription, channel)
                finally:
                    self._subscription, subscription.receiving = None, False
                    self._report.waiting_for.pop(DEAD_LETTER_QUEUE, None)
                    self._publish()

    async def _consume(self, subscription: Subscription, channel: Channel) -> None:
        channel.closed.add_done_callback(lambda _: subscription.changed.set())
        subscription.receiving = not self._stopping.is_set()
        next_poll = idle_at = time.monotonic()
        while subscription.receiving or subscription.inbox:
            subscription.changed.clear()
            channel.require_open()
            await subscription.widen_if_safe()
            due_in = subscription.seconds_until_due()
            if (now := time.monotonic()) >= next_poll:
                await self._read_imports(channel, with_chores=subscription.receiving and due_in is None)
                next_poll = time.monotonic() + _POLL_SECONDS
            elif due_in == 0:
                await self._handle_batch(subscription, channel, busy_for=now - idle_at)
            elif self._is_done(subscription):
                return
            else:
                await wait_for_event(subscription.changed, min(due_in or _POLL_SECONDS, next_poll - now))
                idle_at = idle_at if due_in else time.monotonic()
        await wait_for_event(subscription.dead_letters.drained, 2)

    def _is_done(self, subscription: Subscription) -> bool:
        return should_disconnect(
            complete=self._reporter.tally.complete,
            in_flight=subscription.in_flight,
            quiet_for=time.monotonic() - subscription.last_delivery_at,
            delay=self._settings.consumer_cancel_delay,
        )

    async def _read_imports(self, channel: Channel, *, with_chores: bool) -> None:
        await self._insist(partial(self._store.read_imports, with_chores=with_chores), channel)
        self._publish()

    async def _handle_batch(self, subscription: Subscription, channel: Channel, busy_for: float) -> None:
        batch, taken_at = subscription.take(), time.monotonic()
        expected, subscription.expected = subscription.expected, None

        async def commit() -> float:
            origin = Origin(self._store.instance, busy_for + time.monotonic() - taken_at, expected)
            if not batch[0].marker:
                return await self._store.write(batch, origin)
            await self._store.apply_marker(batch[0], origin)
            return 0

        await subscription.settle(batch, await self._insist(commit, channel))
        self._publish()
        tally = self._reporter.tally
        if batch[0].marker or not tally.imports or (tally.complete and not batch[0].repeated):
            await self._read_imports(channel, with_chores=bool(batch[0].marker) and subscription.receiving)

    async def _insist(self, attempt: Callable[[], Awaitable[T]], channel: Channel) -> T:
        """Try until the database lets it through. Never by requeueing, which counts against a message."""
        failures, started = 0, time.monotonic()
        while True:
            try:
                result = await attempt()
            except DatabaseUnavailable as error:
                # One lost connection, or a short wait for a lock, is no outage.
                patience = _QUIET_CONTENTION_SECONDS if isinstance(error, Contention) else 0
                if failures and time.monotonic() - started > patience:
                    self._reporter.reached("broker")  # as far as we can tell until we subscribe
                    self._reporter.waiting("database", error)
                delay = retry_delay(min(failures, 2) if patience else failures)
                if await wait_for_event(self._stopping, delay):
                    raise _Stopping from None
                channel.require_open()
                failures += 1
            else:
                self._reporter.reached("database")
                return result

    async def _watch_backlog(self, broker: Broker) -> None:
        while not broker.closed.done():
            with suppress(BrokerUnavailable):
                channel = await broker.channel()
                while True:
                    queue = await look_at(channel, self._topology.queue)
                    # A slow queue leader answers with zeros.
                    if queue.consumer_count or queue.message_count or not self._subscription:
                        self._report.queued, self._report.queued_at = queue.message_count, time.monotonic()
                    await asyncio.sleep(1)
            await asyncio.sleep(1)

    async def _rest(self) -> None:
        """Stay disconnected until the queue has something."""
        if self._stopping.is_set():
            return
        log.info("💤 Import complete and queue quiet: disconnected")
        self._store.close()
        self._report.connected_to.clear()
        self._reporter.enter("disconnected")
        self._woken.clear()
        while not await wait_for_event(self._woken, self._settings.queue_check_interval):
            async with connect(self._settings, f"{self._topology.type_name} queue check") as broker:
                self._report.declared = await declare(broker, self._topology)
            if self._report.declared.queued:
                return

    @asynccontextmanager
    async def _beside(self, work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """Run `work` for the length of the block. If it crashes, so does the process."""

        def escalate(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.critical("💥 Crashed", exc_info=error)
                self._reporter.give_up(f"crashed: {type(error).__name__}")

        task = asyncio.create_task(work)
        task.add_done_callback(escalate)
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
