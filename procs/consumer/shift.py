"""One stretch of being a type's writer: from the claim until the consumer stops, rests or steps down."""

import time
from enum import Enum, auto

from db.model.digests import digest
from procs.broker.connection import Broker, Channel
from procs.broker.topology import Topology
from procs.consumer.aftermath import Aftermath
from procs.consumer.dead_letters import DeadLetters
from procs.consumer.handler import Handler
from procs.consumer.returned import Returned
from procs.consumer.storage import Storage
from procs.consumer.subscription import Delivery, Inbox, Subscription
from procs.consumer.takeover import QueueWatch
from procs.runtime.board import State
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings
from procs.runtime.waiting import in_background, wait_for_event

_LOOK_SECONDS = 1.0
_HANDOVER_QUIET_SECONDS = 0.2  # with nothing in hand for this long, the queue is empty
_LAST_LETTERS_SECONDS = 2


class ShiftEnd(Enum):
    STOPPED = auto()
    FINISHED = auto()  # the import is complete and the queue quiet
    HANDED_OVER = auto()  # to a load, or to a consumer that knows no lock


def should_disconnect(*, complete: bool, in_flight: int, quiet_for: float, delay: float) -> bool:
    return complete and not in_flight and 0 < delay <= quiet_for


class Shift:
    def __init__(
        self, settings: Settings, topology: Topology, storage: Storage, reporter: Reporter, watch: QueueWatch
    ) -> None:
        self._settings = settings
        self._topology = topology
        self._storage = storage
        self._reporter = reporter
        self._watch = watch
        self._dead_letters = DeadLetters(settings, topology, storage, reporter)
        self._aftermath = Aftermath(storage, reporter, prunes=settings.prune_after_import)
        self._handler = Handler(storage, self._dead_letters, self._aftermath, reporter)
        self._returned = Returned(storage, self._handler, reporter)
        self._subscription: Subscription | None = None

    async def work(self, broker: Broker, channel: Channel, window: int) -> ShiftEnd:
        try:
            await self._dead_letters.resume()
            await self._returned.resume()
            async with in_background(self._dead_letters.forward()):
                await self._returned.write_all()  # before subscribing, so that a crash returns nothing
                inbox = Inbox(
                    self._settings.postgres_batch_size, self._settings.postgres_batch_flush_interval
                )
                subscription = Subscription(broker, channel, inbox, window)
                await subscription.start(self._topology.queue)
                self._subscription = subscription
                log.info("🎧 Consuming", queue=self._topology.queue)
                end = await self._consume(subscription)
                await wait_for_event(self._dead_letters.drained, _LAST_LETTERS_SECONDS)
                return end
        finally:
            self.stop()
            self._handler.close()

    def stop(self) -> None:
        if self._subscription:
            self._subscription.stop_receiving()

    def report(self) -> None:
        report = self._reporter.report
        report.subscribed = self._subscription is not None
        report.in_flight = self._in_flight
        if report.subscribed or report.in_flight:
            self._reporter.enter(State.WORKING if report.in_flight else State.IDLE)
        else:
            self._reporter.publish()

    @property
    def _in_flight(self) -> int:
        unacknowledged = self._subscription.unacknowledged if self._subscription else 0
        return unacknowledged + self._returned.waiting + self._dead_letters.waiting

    async def _consume(self, subscription: Subscription) -> ShiftEnd:
        if self._storage.stopping.is_set():
            self.stop()
        self._watch.others = 0
        next_look = 0.0
        while subscription.is_receiving or subscription.inbox:
            subscription.changed.clear()
            subscription.channel.require_open()
            due_in = subscription.seconds_until_due()
            if self._watch.others:
                # What we hold may be newer than what the other consumer holds, so it goes back unwritten.
                log.warning("👥 Another program consumes our queue: standing by", queue=self._topology.queue)
                return ShiftEnd.HANDED_OVER
            if subscription.is_receiving and (self._aftermath.is_due or time.monotonic() >= next_look):
                await self._aftermath.catch_up(is_idle=not self._in_flight)
                next_look = time.monotonic() + _LOOK_SECONDS
            elif due_in == 0:
                await self._take_batch(subscription)
            elif due_in is None and self._returned.waiting:
                await self._returned.write_all()
            elif end := self._reason_to_end(subscription):
                return end
            else:
                until_look = next_look - time.monotonic()
                await wait_for_event(subscription.changed, min(due_in or _LOOK_SECONDS, until_look))
                continue
            self.report()
        return ShiftEnd.STOPPED

    async def _take_batch(self, subscription: Subscription) -> None:
        batch = subscription.take()
        if batch[0].route.must_be_held:
            await self._returned.add(batch)
            subscription.acknowledge(batch)
            return
        current = self._without_overtaken(batch, subscription.inbox)
        await self._returned.write_all()
        stored = await self._handler.handle(current) if current else 0
        if subscription.acknowledge(batch):
            self._reporter.note_acknowledged(stored)

    def _without_overtaken(self, batch: list[Delivery], inbox: Inbox) -> list[Delivery]:
        """All before an applied marker was stored, and so perhaps were the versions behind it."""
        if not batch[0].route.is_redelivered:
            return batch
        applied = {each.marker_digest for each in self._reporter.tally.imports or ()}
        overtaken = inbox.redelivered_after(lambda marker: digest(marker.body) in applied)
        return [delivery for delivery in batch if delivery.mbid not in overtaken]

    def _reason_to_end(self, subscription: Subscription) -> ShiftEnd | None:
        quiet_for = time.monotonic() - subscription.last_delivery_at
        is_drained = not subscription.unacknowledged and quiet_for > _HANDOVER_QUIET_SECONDS
        if self._storage.is_wanted_by_load and is_drained and not self._reporter.report.queued:
            return ShiftEnd.HANDED_OVER
        is_finished = should_disconnect(
            complete=self._reporter.tally.complete,
            in_flight=self._in_flight,
            quiet_for=quiet_for,
            delay=self._settings.consumer_cancel_delay,
        )
        return ShiftEnd.FINISHED if is_finished else None
