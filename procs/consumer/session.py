"""A consumer at work: it stores batch after batch, from its claim until it stops, rests or steps down."""

import time
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial

from db.errors import TimedOut
from db.imports import pruning, verdicts
from db.model.digests import digest
from db.model.envelopes import Batch, WriteOptions
from db.model.imports import Import, ImportState
from procs.broker.connection import Broker, Channel
from procs.broker.topology import Topology
from procs.consumer.held import DeadLetters, Returned
from procs.consumer.storage import UNQUEUED_ENTITIES, OnFailure, Storage
from procs.consumer.subscription import Delivery, Inbox, Subscription
from procs.consumer.takeover import QueueWatch
from procs.ingest.ingest import Ingest, Job
from procs.runtime.board import State
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings
from procs.runtime.waiting import in_background, wait_for_event

_LOOK_SECONDS = 1.0
_HANDOVER_QUIET_SECONDS = 0.2  # with nothing in hand for this long, the queue is empty
_LAST_LETTERS_SECONDS = 2
_MBIDS_A_LINE = 80
# Entities that could not be pruned are tried again, at longer and longer intervals.
_FIRST_PRUNE_INTERVAL = 2
_LONGEST_PRUNE_INTERVAL = 3600


class SessionEnd(Enum):
    STOPPED = auto()
    FINISHED = auto()  # the import is complete and the queue quiet
    HANDED_OVER = auto()  # to a load, or to a consumer that knows no lock


def should_disconnect(*, complete: bool, in_flight: int, quiet_for: float, delay: float) -> bool:
    return complete and not in_flight and 0 < delay <= quiet_for


class Session:
    def __init__(
        self, settings: Settings, topology: Topology, storage: Storage, reporter: Reporter, watch: QueueWatch
    ) -> None:
        self._settings = settings
        self._topology = topology
        self._storage = storage
        self._reporter = reporter
        self._watch = watch
        self._dead_letters = DeadLetters(settings, topology, storage, reporter)
        self._returned = Returned(storage, self._store, reporter)
        self._ingest = Ingest(storage.pool, storage.lease, WriteOptions(unwritten_entities=UNQUEUED_ENTITIES))
        self._pruner = _Pruner(storage, reporter) if settings.prune_after_import else None
        self._look_at = 0.0
        self._last_import_id: int | None = None
        self._subscription: Subscription | None = None

    async def work(self, broker: Broker, channel: Channel, window: int) -> SessionEnd:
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
            self._ingest.close()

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

    async def _consume(self, subscription: Subscription) -> SessionEnd:
        if self._storage.stopping.is_set():
            self.stop()
        self._watch.others = 0
        while subscription.is_receiving or subscription.inbox:
            subscription.changed.clear()
            subscription.channel.require_open()
            due_in = subscription.seconds_until_due()
            if self._watch.others:
                # What we hold may be newer than what the other consumer holds, so it goes back unwritten.
                log.warning("👥 Another program consumes our queue: standing by", queue=self._topology.queue)
                return SessionEnd.HANDED_OVER
            if subscription.is_receiving and time.monotonic() >= self._look_at:
                await self._catch_up()
            elif due_in == 0:
                await self._take_batch(subscription)
            elif due_in is None and self._returned.waiting:
                await self._returned.write_all()
            elif end := self._reason_to_end(subscription):
                return end
            else:
                until_look = self._look_at - time.monotonic()
                await wait_for_event(subscription.changed, min(due_in or _LOOK_SECONDS, until_look))
                continue
            self.report()
        return SessionEnd.STOPPED

    async def _take_batch(self, subscription: Subscription) -> None:
        batch = subscription.take()
        if batch[0].route.must_be_held:
            await self._returned.add(batch)
            subscription.acknowledge(batch)
            return
        current = self._without_overtaken(batch, subscription.inbox)
        await self._returned.write_all()
        stored = await self._store(current) if current else 0
        if subscription.acknowledge(batch):
            self._reporter.note_acknowledged(stored)

    async def _store(self, deliveries: Sequence[Delivery], on_failure: OnFailure = None) -> int:
        """Take a batch through ingest, until it may be acknowledged. Returns how many were not refused."""
        first = deliveries[0]
        if first.marker:
            await self._storage.retrying(partial(self._ingest.end_import, first.as_ending()), on_failure)
            self._look_at = 0
            return 0

        expected = max(delivery.expected for delivery in deliveries) or None
        job = Job(Batch(list(deliveries), first.route.origin, first.route.arrival, expected), self._reporter)
        started = time.monotonic()
        await self._storage.retrying(partial(self._write, job), on_failure)
        self._reporter.tally.add_write(time.monotonic() - started)

        for first_mbid in range(0, len(job.with_skipped_items), _MBIDS_A_LINE):
            mbids = job.with_skipped_items[first_mbid : first_mbid + _MBIDS_A_LINE]
            log.info("⏭️ Stored records without their unusable relations or links", mbids=mbids)
        assert job.admission and job.admission.position
        refused = sum(delivery.refusal is not None for delivery in deliveries)
        if refused:
            await self._dead_letters.add(deliveries, job.admission.position)
        entry = job.admission.entry
        if entry and entry.id != self._last_import_id:
            self._last_import_id = entry.id
            self._look_at = 0  # so that the new import shows at once
            if entry.state is ImportState.OUTDATED:
                log.warning("⏮️ Passing over an outdated dump", **_naming(entry), reason=entry.reason)
        return len(deliveries) - refused

    def _write(self, job: Job) -> None:
        try:
            self._ingest.write(job)
        except TimedOut as timeout:
            log.warning("⌛ A write was cancelled", reason=timeout.problem)
            raise

    async def _catch_up(self) -> None:
        """Read the standing anew, judge any import that has ended, and prune if the settings ask for it."""
        storage = self._storage
        standing = await storage.look()
        if any(each.state is ImportState.COUNTING for each in standing.recent):
            judged = await storage.retrying(
                partial(verdicts.give_verdicts, storage.database, storage.data_type)
            )
            for entry in judged:
                _log_verdict(entry)
            standing = await storage.look()
        if self._pruner:
            whole = None if standing.why_not_prune else standing.awaits_pruning
            await self._pruner.follow(whole, is_idle=not self._in_flight)
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def _without_overtaken(self, batch: list[Delivery], inbox: Inbox) -> list[Delivery]:
        """All before an applied marker was stored, and so perhaps were the versions behind it."""
        if not batch[0].route.is_redelivered:
            return batch
        applied = {each.marker_digest for each in self._reporter.tally.imports or ()}
        overtaken = inbox.redelivered_after(lambda marker: digest(marker.body) in applied)
        return [delivery for delivery in batch if delivery.mbid not in overtaken]

    def _reason_to_end(self, subscription: Subscription) -> SessionEnd | None:
        quiet_for = time.monotonic() - subscription.last_delivery_at
        is_drained = not subscription.unacknowledged and quiet_for > _HANDOVER_QUIET_SECONDS
        if self._storage.holder.is_wanted_by_load and is_drained and not self._reporter.report.queued:
            return SessionEnd.HANDED_OVER
        is_finished = should_disconnect(
            complete=self._reporter.tally.complete,
            in_flight=self._in_flight,
            quiet_for=quiet_for,
            delay=self._settings.consumer_cancel_delay,
        )
        return SessionEnd.FINISHED if is_finished else None


class _Pruner:
    """Prunes once after each whole dump, and again in idle moments for as long as something is left."""

    def __init__(self, storage: Storage, reporter: Reporter) -> None:
        self._storage = storage
        self._report = reporter.report
        self._last_import_id: int | None = None
        self._again_at = 0.0
        self._interval = _FIRST_PRUNE_INTERVAL

    async def follow(self, whole: Import | None, *, is_idle: bool) -> None:
        if whole is None:
            self._report.prune_problem = None
            return
        if whole.id != self._last_import_id:
            self._last_import_id, self._interval = whole.id, _FIRST_PRUNE_INTERVAL
        elif not is_idle or time.monotonic() < self._again_at:
            return
        storage = self._storage
        outcome = await storage.retrying(
            partial(pruning.prune_by, storage.database, storage.data_type, whole)
        )
        if outcome.removed:
            log.info("✂️ Pruned", removed=outcome.removed)
        if outcome.problem and outcome.problem != self._report.prune_problem:
            log.warning("✂️ Not pruning", reason=outcome.problem)
        self._report.prune_problem = outcome.problem
        self._again_at = time.monotonic() + (_LONGEST_PRUNE_INTERVAL if outcome.refusal else self._interval)
        self._interval = min(self._interval * 2, _LONGEST_PRUNE_INTERVAL)
        await storage.look()


def _naming(entry: Import) -> dict[str, object]:
    return {"import_id": entry.id, "dump": entry.version}


def _log_verdict(entry: Import) -> None:
    figures = _naming(entry) | {"expected": entry.expected, "shortfall": entry.shortfall}
    if entry.shortfall:
        log.warning("🕳️ Records were announced that never reached us", **figures)
    else:
        log.info(
            "🏁 Import complete", **figures, verdict=entry.state, reason=entry.reason, vanished=entry.vanished
        )
