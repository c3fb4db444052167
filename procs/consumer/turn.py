"""Waits until this consumer may be the one writer of its type.

The broker decides between consumers: only one connection can have the type's lock queue, and the broker takes
it away when it gives that connection up. The database then shuts out whoever was the writer before.
"""

import time

from procs.broker.connection import Broker, Channel
from procs.broker.errors import BrokerRefused
from procs.broker.topology import Topology, look_at
from procs.consumer.storage import Stopping, Storage
from procs.runtime.board import State
from procs.runtime.reporter import Reporter
from procs.runtime.waiting import wait_for_event

_LONGEST_PAUSE = 1.0
_QUIET_SECONDS = 0.5  # the broker needs a moment to notice that our own last connection has closed
# The broker gives a queue's leader 0.25 s to answer, and then says that the queue has no consumer.
_TRUSTED_ANSWER_SECONDS = 0.2
_LOADING = "a load is writing this type, and hands it back when it is done"
_CONSUMED = "the broker delivers this type to another consumer; this one takes over when that one ends"


async def wait_for_turn(broker: Broker, topology: Topology, storage: Storage, reporter: Reporter) -> Channel:
    """Returns a channel on which it is safe to subscribe."""
    channel = await broker.channel()
    storage.require_purpose = channel.require_open
    await storage.migrate()
    started, pause = time.monotonic(), 0.02
    while True:
        await storage.look()
        if storage.is_wanted_by_load:
            reason = _LOADING
        elif not await _is_unconsumed(channel, topology):
            reason = _CONSUMED
        else:
            await storage.get_ready()
            # That may have taken hours, and a consumer that knows no lock may have come meanwhile.
            if await _take_lock(broker, topology) and await _is_unconsumed(channel, topology):
                return channel
            reason = _CONSUMED
        if time.monotonic() - started > _QUIET_SECONDS:
            reporter.enter(State.STANDBY, reason)
        if await wait_for_event(storage.stopping, pause):
            raise Stopping
        pause = min(pause * 1.5, _LONGEST_PAUSE)


async def _is_unconsumed(channel: Channel, topology: Topology) -> bool:
    asked_at = time.monotonic()
    queue = await look_at(channel, topology.queue)
    is_trusted = queue.message_count > 0 or time.monotonic() - asked_at < _TRUSTED_ANSWER_SECONDS
    return is_trusted and not queue.consumer_count


async def _take_lock(broker: Broker, topology: Topology) -> bool:
    channel = await broker.channel()  # a refusal closes it
    try:
        await channel.call(channel.raw.queue_declare, topology.lock_queue, exclusive=True)
    except BrokerRefused as refusal:
        if refusal.is_locked:
            return False
        raise
    await channel.close()
    return True
