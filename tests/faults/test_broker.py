import asyncio
import struct
from datetime import datetime
from decimal import Decimal

import pika
import pytest

from procs.broker.connection import Channel, connect
from procs.broker.topology import Topology, declare
from tests.support import brokers
from tests.support.messages import encode, file_complete, record, records
from tests.support.waiting import eventually, throughout

DELETIONS = {
    "exchange": lambda site, channel: channel.exchange_delete(site.exchange("labels")),
    "binding": lambda site, channel: channel.queue_unbind(site.queue("labels"), site.exchange("labels"), ""),
    "queue": lambda site, channel: channel.queue_delete(site.queue("labels")),
    "dead-letter exchange": lambda site, channel: channel.exchange_delete(site.queue("labels") + ".dlx"),
    "dead-letter queue": lambda site, channel: channel.queue_delete(site.queue("labels") + ".dlq"),
}


def routed(site, message):
    try:
        with site.channel() as channel:
            channel.confirm_delivery()
            channel.basic_publish(site.exchange("labels"), "", encode(message), mandatory=True)
    except pika.exceptions.AMQPError:
        return False
    site.model.receive("labels", [message])
    return True


@pytest.mark.parametrize("state", ["idle", "disconnected", "stopped"])
def test_whatever_is_deleted_is_declared_again(site, state):
    delay = 0.2 if state == "disconnected" else 0
    service = site.start(DATA_TYPES="labels", TOPOLOGY_REFRESH_INTERVAL=0.3, CONSUMER_CANCEL_DELAY=delay)
    site.publish("labels", [file_complete(0)])
    for number, delete in enumerate(DELETIONS.values(), 1):
        if state == "stopped":
            service.supervisorctl("stop", "labels")
        service.wait_until("labels", state=state, complete=True)
        with site.channel() as channel:
            delete(site, channel)
        eventually(lambda number=number: routed(site, record(number)))
        site.publish("labels", [bad := f"bad {number}".encode(), file_complete(2)])
        if state == "stopped":
            service.supervisorctl("start", "labels")
        service.wait_until("labels", dead_lettered=number, inserted=number, backlog=0, complete=True)
        assert site.dead_letters("labels")[-1][1] == bad
    site.assert_exact(dead_letters=1)


@pytest.mark.parametrize("which", ["exchange", "dead_letter_exchange"])
def test_an_exchange_that_is_deleted_while_it_is_being_bound_routes_again(site, monkeypatch, which):
    topology = Topology(site.name, "labels")
    exchange = getattr(topology, which)
    call = Channel.call

    async def declare_beside_a_deletion(head_start):
        async with connect(site.settings, "test") as broker:
            meddler = await broker.channel()

            async def meddling_call(channel, method, *arguments, **options):
                if options.get("exchange") != exchange:
                    return await call(channel, method, *arguments, **options)
                monkeypatch.undo()
                deletion = asyncio.create_task(call(meddler, meddler.raw.exchange_delete, exchange))
                await asyncio.sleep(head_start)
                try:
                    return await call(channel, method, *arguments, **options)
                finally:
                    await deletion

            monkeypatch.setattr(Channel, "call", meddling_call)
            await declare(broker, topology)
            assert not (await declare(broker, topology)).problems

    for head_start in [0, 0.0001, 0.001, 0.002] * 5:
        asyncio.run(declare_beside_a_deletion(head_start))
        with site.channel() as channel:
            channel.confirm_delivery()
            channel.basic_publish(exchange, "", b"", mandatory=True)  # raises unless it is routed


def test_a_dead_letter_is_not_lost_to_a_deleted_queue_even_without_the_refresh(site):
    service = site.start(DATA_TYPES="labels", TOPOLOGY_REFRESH_INTERVAL=0)
    for number, name in enumerate(("dead-letter queue", "dead-letter exchange", "dead-letter queue"), 1):
        with site.channel() as channel:
            DELETIONS[name](site, channel)
        site.publish("labels", [bad := f"bad {number}".encode()])
        service.wait_until("labels", dead_lettered=number)
        assert site.dead_letters("labels")[-1][1] == bad


def test_an_exchange_of_another_type_is_reported_while_consuming_goes_on(site, importing):
    service = importing(TOPOLOGY_REFRESH_INTERVAL=0.3)
    with site.channel() as channel:
        while True:  # the refresh may get there first
            channel.exchange_delete(site.exchange("releases"))
            try:
                channel.exchange_declare(site.exchange("releases"), "topic", durable=True)
                break
            except pika.exceptions.ChannelClosedByBroker:
                channel = channel.connection.channel()
        service.wait_for_reason("releases", "inequivalent arg 'type'")
        eventually(lambda: len(service.events("A declaration failed")) >= 3)
        site.assert_exact()
        channel.exchange_delete(site.exchange("releases"))
    service.wait_for("healthy")
    assert len(service.events("Consuming")) == 4


def test_a_queue_with_other_arguments_is_reported_and_never_deleted(site):
    with site.channel() as channel:
        channel.queue_declare(site.queue("labels"), durable=True)
    service = site.start(healthy=False, DATA_TYPES="labels", TOPOLOGY_REFRESH_INTERVAL=0.2)
    service.wait_for_reason("labels", "inequivalent arg")
    site.publish("labels", records(5))
    site.assert_exact()
    throughout(
        lambda: service.of("labels")["restarts"] == 0 and service.request("/health")[0] == 503, seconds=1
    )
    with site.channel() as channel:
        channel.queue_declare(site.queue("labels"), durable=True)  # refused, had it been replaced


def test_under_a_memory_alarm_records_are_stored_and_a_dead_letter_waits(site, servers):
    site.declare()
    site.publish("labels", [*records(100), b"bad", *records(900, first=101)])
    brokers.rabbitmqctl(servers.rabbitmq, "set_vm_memory_high_watermark", "0.0000001")
    try:
        service = site.start(healthy=False, DATA_TYPES="labels", POSTGRES_BATCH_SIZE=50)
        service.wait_for_reason("labels", "low on memory")
        service.wait_until("labels", acknowledged=1000, dead_lettered=0, backlog=1)
    finally:
        brokers.rabbitmqctl(servers.rabbitmq, "set_vm_memory_high_watermark", "0.6")
    site.assert_exact(dead_letters=1)
    service.wait_for("healthy")


def test_odd_headers_cost_no_record(site, monkeypatch):
    encode_value = pika.data._encode_value

    def encode_raw_too(pieces, value, depth):
        if isinstance(value, tuple):
            pieces.append(value[0])
            return len(value[0])
        return encode_value(pieces, value, depth)

    monkeypatch.setattr(pika.data, "_encode_value", encode_raw_too)
    odd = [
        *((b"T" + struct.pack(">Q", 1_800_000_000_000),), (b"d" + struct.pack(">d", 1e308),)),
        *(
            (b"S\0\0\0\2\xff\xfe",),
            b"\xff",
            datetime(2020, 1, 1),
            Decimal("1.5"),
            None,
            [{"a": [1]}],
            -1,
            2**62,
            '{"key": "k", "version": {"sequence": 1000000000000000000000000}}',
        ),
    ]
    service = site.start(DATA_TYPES="labels")
    names = (
        "x-other",
        "x-delivery-count",
        "x-expected-records",
        "x-replayed",
        "x-refused-at-us",
        "x-import",
        "x-resent",
        "x-refused-at-sighting",
    )
    for number, value in enumerate(odd, 1):
        site.publish("labels", [record(number), b"bad"], headers=dict.fromkeys(names, value))
    site.assert_exact(dead_letters=len(odd))
    assert (len(service.events("Consuming")), service.of("labels")["restarts"]) == (1, 0)
