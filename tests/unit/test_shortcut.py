import asyncio

import pika
from hypothesis import given
from hypothesis import strategies as st
from pika.frame import Body, Header, Heartbeat, Method
from pika.spec import Basic

from procs.broker.pika_internals.shortcut import ShortcutConnection

HEADERS = st.sampled_from([None, {}, {"x-delivery-count": 3}])
MESSAGES = st.lists(st.tuples(st.booleans(), HEADERS, st.binary(max_size=60), st.booleans()), max_size=8)


class Unconnected(ShortcutConnection):
    def _adapter_connect_stream(self):
        pass


@given(MESSAGES, st.lists(st.integers(0, 1000), max_size=8))
def test_deliveries_arrive_whole_and_in_order_however_the_stream_is_cut(messages, cuts):
    frames, received = [], []
    for tag, (redelivered, headers, body, then_heartbeat) in enumerate(messages, 1):
        frames += [Method(1, Basic.Deliver("tag", tag, redelivered, "exchange", ""))]
        frames += [Header(1, len(body), pika.BasicProperties(content_type="text", headers=headers))]
        frames += [Body(1, body[at : at + 40]) for at in range(0, len(body), 40)] + [
            Heartbeat()
        ] * then_heartbeat
    stream = b"".join(each.marshal() for each in frames)

    async def receive():
        connection = Unconnected()
        connection.receivers[1] = note = lambda *delivery: received.append(delivery)
        channel = connection._channels[1] = pika.channel.Channel(connection, 1, print)
        channel._set_state(channel.OPEN)
        channel._consumers["tag"] = lambda _, m, p, body: note(m.delivery_tag, m.redelivered, p.headers, body)
        channel._add_callbacks()
        for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
            connection._on_data_available(stream[start:end])
        return connection.bytes_received

    assert asyncio.run(receive()) == len(stream)
    assert received == [(tag, *message[:3]) for tag, message in enumerate(messages, 1)]
