"""The exchanges, queues and bindings of one data type: the one definition that everything declares."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from procs.broker.connection import Broker, Channel
from procs.broker.errors import BrokerRefused
from procs.runtime.board import Declared

DELIVERY_LIMIT = 20
# In a cluster, a classic queue whose node is down keeps silent for a minute. Records must not wait for it.
_DEAD_LETTER_SECONDS = 3


class Declaration(NamedTuple):
    method: str  # of pika's channel
    name: str
    options: dict[str, Any]


class Inspection(NamedTuple):
    missing: list[str]  # names
    problems: list[str]


@dataclass(frozen=True)
class Topology:
    prefix: str
    type_name: str

    @property
    def exchange(self) -> str:
        return f"{self.prefix}-{self.type_name}"

    @property
    def queue(self) -> str:
        return f"{self.prefix}-brainztableinator-{self.type_name}"

    @property
    def dead_letter_exchange(self) -> str:
        return f"{self.queue}.dlx"

    @property
    def dead_letter_queue(self) -> str:
        return f"{self.queue}.dlq"

    def lock_queue(self, number: int) -> str:
        """Exclusive to the connection that consumes, and gone with it."""
        return f"{self.queue}.lock{number or ''}"

    def witness_queue(self, number: int) -> str:
        """On the node of the connection that has that lock. Unlike the lock, it always outlasts that node."""
        return f"{self.lock_queue(number)}.node"

    @property
    def objects(self) -> list[Declaration]:
        """The dead-letter side comes first, to be there when it is needed."""
        quorum = {
            "x-queue-type": "quorum",
            "x-delivery-limit": DELIVERY_LIMIT,
            "x-dead-letter-exchange": self.dead_letter_exchange,
        }
        classic = {"x-queue-type": "classic"}
        return [
            *_bound_pair(self.dead_letter_exchange, self.dead_letter_queue, classic),
            *_bound_pair(self.exchange, self.queue, quorum),
        ]


def _bound_pair(exchange: str, queue: str, arguments: dict[str, Any]) -> list[Declaration]:
    return [
        Declaration("exchange_declare", exchange, {"exchange_type": "fanout", "durable": True}),
        Declaration("queue_declare", queue, {"durable": True, "arguments": arguments}),
        Declaration("queue_bind", queue, {"exchange": exchange, "routing_key": ""}),
    ]


async def declare(broker: Broker, topology: Topology) -> Declared:
    """Declare whatever can be declared, on channels of its own. Deletes no queue and no exchange."""
    declared = await _declare_all(broker, topology, topology.objects)
    # If an exchange is deleted while a queue is being bound to it, RabbitMQ 4.2 may keep a binding that
    # routes nothing, even once the exchange is back. Binding again changes nothing: it has to be unbound.
    exchanges = (topology.exchange, topology.dead_letter_exchange)
    if deleted := [name for name in exchanges if await _is_missing(broker, name)]:
        steps = []
        for step in topology.objects:
            if step.method == "queue_bind" and step.options["exchange"] in deleted:
                steps += [Declaration("queue_unbind", step.name, step.options), step]
            else:
                steps.append(step)
        declared = await _declare_all(broker, topology, steps)
    return declared


async def _is_missing(broker: Broker, exchange: str) -> bool:
    channel = await broker.channel()
    try:
        await channel.call(channel.raw.exchange_declare, exchange, passive=True)
    except BrokerRefused as refusal:
        return refusal.not_found
    await channel.close()
    return False


async def _declare_all(broker: Broker, topology: Topology, steps: list[Declaration]) -> Declared:
    declared = Declared(time.monotonic(), [], bound=False)
    channel = await broker.channel()
    silent: set[str] = set()
    counts: dict[str, int | None] = {}
    # Looking comes last and apart, so that a queue with other arguments is still counted.
    looks = [
        Declaration("queue_declare", name, {"passive": True})
        for name in (topology.queue, topology.dead_letter_queue)
    ]
    for method, name, options in [*steps, *looks]:
        if name in silent:
            continue
        try:
            async with asyncio.timeout(_DEAD_LETTER_SECONDS if name == topology.dead_letter_queue else None):
                answer = await channel.call(getattr(channel.raw, method), name, **options)
        except BrokerRefused as refusal:
            declared.problems.append(_explain(refusal))
        except TimeoutError:
            declared.problems.append(f"RabbitMQ: {name} does not answer (is its node down?)")
            silent.add(name)
        else:
            declared.bound |= (method, name) == ("queue_bind", topology.queue)
            counts[name] = getattr(answer, "message_count", None)
            continue
        channel = await broker.channel()  # a refusal has closed the last one, and a silence blocks it
    await channel.close()
    declared.queued = counts.get(topology.queue)
    declared.dead_letters = counts.get(topology.dead_letter_queue)
    return declared


async def inspect(broker: Broker, topology: Topology) -> Inspection:
    """Changes nothing. AMQP cannot show bindings."""
    missing, problems = [], []
    for method, name, options in topology.objects:
        if method != "queue_bind":
            channel = await broker.channel()
            try:
                for passive in (True, False):  # declaring what exists only compares the arguments
                    await channel.call(getattr(channel.raw, method), name, **options, passive=passive)
            except BrokerRefused as refusal:
                if refusal.not_found:
                    missing.append(name)
                else:
                    problems.append(_explain(refusal))
            await channel.close()
    return Inspection(missing, problems)


async def look_at(channel: Channel, queue: str) -> Any:
    """The queue's `message_count`, which omits unacknowledged messages, and `consumer_count`."""
    return await channel.call(channel.raw.queue_declare, queue, passive=True)


def _explain(refusal: BrokerRefused) -> str:
    if "inequivalent" in str(refusal):
        return f"{refusal} (delete it once it is empty, and it is declared anew)"
    return str(refusal)
