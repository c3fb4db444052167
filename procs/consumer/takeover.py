"""Waits until this consumer may be the one writer of its type.

The broker decides between consumers: only one connection can have the type's lock queue, and the broker takes
it away when it gives that connection up. The database then shuts out whoever was the writer before.

In a cluster, a connection whose node is down still counts as a consumer, although its messages are returned.
With Khepri its lock stays and falls silent. With Mnesia its lock is deleted, so each lock has a durable
witness on the same node. Either way the lock is abandoned, and the next one by number takes its place.
"""

import asyncio
import time
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from procs.broker.connection import Broker, Channel
from procs.broker.errors import BrokerRefused, BrokerUnavailable
from procs.broker.topology import Topology, look_at
from procs.consumer.storage import Stopping, Storage
from procs.runtime.board import State
from procs.runtime.reporter import Reporter
from procs.runtime.waiting import wait_for_event

_LONGEST_PAUSE = 1.0
_QUIET_SECONDS = 0.5  # the broker needs a moment to notice that our own last connection has closed
# The broker gives a queue's leader 0.25 s to answer, and then says that the queue has no consumer.
_TRUSTED_ANSWER_SECONDS = 0.2
_SILENT_LOCK_SECONDS = 1.5
_LOCK_QUESTION_INTERVAL = 15  # for one that the broker logs
_SURVEYED_USABLE_LOCKS = 2
_WITNESS_MS = 3_600_000  # how long one lasts that a crash has left
_LOADING = "a load is writing this type, and hands it back when it is done"
_CONSUMED = "the broker delivers this type to another consumer; this one takes over when that one ends"
_WATCH_SECONDS = 1


class QueueWatch:
    """Keeps count of a type's queue, its consumers and its dead letters."""

    def __init__(self, topology: Topology, reporter: Reporter) -> None:
        self._topology = topology
        self._report = reporter.report
        self.others = 0  # consumers beside this one, while it is subscribed
        self.abandoned = 0  # consumers that the broker still counts, although their node is down

    async def watch_queue(self, broker: Broker) -> None:
        report = self._report
        while not broker.closed.done():
            with suppress(BrokerUnavailable):
                channel = await broker.channel()
                while True:
                    was_subscribed = report.subscribed
                    queue = await look_at(channel, self._topology.queue)
                    # A slow queue leader answers with zeros.
                    if queue.consumer_count or queue.message_count or not report.subscribed:
                        report.queued, report.queued_at = queue.message_count, time.monotonic()
                    if was_subscribed and queue.consumer_count:
                        self.abandoned = min(self.abandoned, queue.consumer_count - 1)
                    self.others = max(queue.consumer_count - 1 - self.abandoned, 0) if was_subscribed else 0
                    await asyncio.sleep(_WATCH_SECONDS)
            await asyncio.sleep(_WATCH_SECONDS)

    async def watch_dead_letters(self, broker: Broker) -> None:
        """Apart from the queue, because a dead-letter queue whose node is down gives no answer at all."""
        while not broker.closed.done():
            with suppress(BrokerUnavailable):
                channel = await broker.channel()
                while True:
                    letters = await look_at(channel, self._topology.dead_letter_queue)
                    if not letters.consumer_count:  # a `dlq` command holds them while it reads
                        self._report.dead_letters = letters.message_count
                    await asyncio.sleep(_WATCH_SECONDS)
            self._report.dead_letters = None
            await asyncio.sleep(10 * _WATCH_SECONDS)


async def wait_to_take_over(
    broker: Broker, topology: Topology, storage: Storage, reporter: Reporter, watch: QueueWatch
) -> Channel:
    """Returns the channel on which it is safe to subscribe. Tells the watch which consumers are abandoned."""
    channel = await broker.channel()
    storage.require_open_channel = channel.require_open
    await storage.migrate()
    started, pause = time.monotonic(), 0.02
    ask_locks_at = started + _QUIET_SECONDS
    while True:
        await storage.look()
        locks = _Locks()
        if time.monotonic() > ask_locks_at:
            locks = await _survey_locks(broker, channel, topology)
            ask_locks_at = time.monotonic() + locks.pause
        if not storage.must_make_way and await _is_unconsumed(channel, topology, locks.abandoned):
            # This may take hours, in which a node can return, or a consumer come that knows no lock.
            await storage.get_ready()
            if locks.abandoned and time.monotonic() > ask_locks_at:
                continue
            has_lock = await _take_lock(broker, topology.lock_queue(locks.first_usable))
            if has_lock and await _is_unconsumed(channel, topology, locks.abandoned):
                await _leave_witness(broker, topology.witness_queue(locks.first_usable))
                watch.abandoned = locks.abandoned
                return channel
        if time.monotonic() - started > _QUIET_SECONDS:
            reporter.enter(State.STANDBY, _LOADING if storage.must_make_way else _CONSUMED)
        if await wait_for_event(storage.stopping, pause):
            raise Stopping
        pause = min(pause * 1.5, _LONGEST_PAUSE)


class _Answer(Enum):
    IN_USE = auto()
    UNUSED = auto()
    REFUSED = auto()  # absent or locked, and the broker logs that
    NODE_DOWN = auto()


class _Locks(NamedTuple):
    abandoned: int = 0
    first_usable: int = 0
    pause: float = _LONGEST_PAUSE  # before they may be asked about again


async def _survey_locks(broker: Broker, channel: Channel, topology: Topology) -> _Locks:
    """A lock whose node has returned is usable again, and a later one may have been abandoned since."""
    usable: list[int] = []
    number = 0
    while len(usable) < _SURVEYED_USABLE_LOCKS:
        answer = await _ask_about(topology.witness_queue(number), broker, channel, topology)
        if answer is _Answer.IN_USE:
            return _Locks(
                number - len(usable),
                min([*usable, number]),
                _LOCK_QUESTION_INTERVAL if usable else _LONGEST_PAUSE,
            )
        if answer is _Answer.REFUSED:
            answer = await _ask_about(topology.lock_queue(number), broker, channel, topology)
        if answer is not _Answer.NODE_DOWN:
            usable.append(number)
        number += 1
    return _Locks(number - len(usable), usable[0], _LOCK_QUESTION_INTERVAL)


async def _ask_about(queue: str, broker: Broker, channel: Channel, topology: Topology) -> _Answer:
    """A question about a queue whose node is down may get no answer, while other questions do."""
    asking = await broker.channel()  # a refusal closes it
    question = asyncio.create_task(look_at(asking, queue))
    try:
        await asyncio.wait([question], timeout=_SILENT_LOCK_SECONDS)
        await look_at(channel, topology.queue)
        await asyncio.wait([question], timeout=_SILENT_LOCK_SECONDS)
    finally:
        is_silent = question.cancel()
        [outcome] = await asyncio.gather(question, return_exceptions=True)
    if is_silent or (isinstance(outcome, BrokerRefused) and outcome.is_node_down):
        return _Answer.NODE_DOWN
    if isinstance(outcome, BaseException):
        return _Answer.REFUSED
    await asking.close()
    return _Answer.IN_USE if outcome.consumer_count else _Answer.UNUSED


async def _leave_witness(broker: Broker, witness: str) -> None:
    """Our subscription keeps it, and the broker deletes it when that ends. A user who may not has none."""
    with suppress(BrokerRefused):
        channel = await broker.channel()
        await channel.call(channel.raw.queue_delete, witness)  # one that a crash left may be on another node
        arguments = {
            "x-queue-type": "classic",
            "x-queue-master-locator": "client-local",
            "x-expires": _WITNESS_MS,
        }
        await channel.call(
            channel.raw.queue_declare, witness, durable=True, auto_delete=True, arguments=arguments
        )
        await channel.call(channel.raw.basic_consume, witness, lambda *_: None)


async def _is_unconsumed(channel: Channel, topology: Topology, abandoned: int) -> bool:
    asked_at = time.monotonic()
    queue = await look_at(channel, topology.queue)
    is_trusted = queue.message_count > 0 or time.monotonic() - asked_at < _TRUSTED_ANSWER_SECONDS
    return is_trusted and queue.consumer_count <= abandoned


async def _take_lock(broker: Broker, lock: str) -> bool:
    channel = await broker.channel()  # a refusal closes it
    try:
        await channel.call(channel.raw.queue_declare, lock, exclusive=True)
    except BrokerRefused as refusal:
        if refusal.is_locked:
            return False
        raise
    await channel.close()
    return True
