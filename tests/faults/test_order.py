"""Faults that make the broker deliver messages again. None may let an older version win."""

import asyncio
import signal

import pytest

from procs.broker.connection import connect
from tests.support.messages import encode, file_complete, mbid, record, records
from tests.support.waiting import eventually, throughout

HISTORY = "CREATE TABLE history (id serial, name text)"


def test_what_the_broker_still_delivers_to_our_dead_connection_comes_first(site, servers, proxy_to):
    proxy = proxy_to(servers.rabbitmq)
    service = site.start(DATA_TYPES="labels", RABBITMQ_PORT=proxy.port, POSTGRES_BATCH_SIZE=1)
    proxy.reset_clients()
    site.publish("labels", [record(1, name=f"version {number}") for number in range(6)])
    service.wait_until("labels", state="standby", healthy=True)
    throughout(lambda: not site.count("labels"), seconds=1)
    proxy.end_swallowed()
    site.assert_exact(seconds=10)


def test_restarts_while_a_row_is_locked_neither_rotate_its_versions_nor_use_up_their_deliveries(site):
    service = site.start(DATA_TYPES="labels", POSTGRES_BATCH_SIZE=1, BATCH_TIMEOUT=0.2)
    site.publish("labels", [record(1)])
    service.wait_until("labels", inserted=1)
    with site.row_locked("labels", mbid(1)):
        site.publish("labels", [record(1, name="older"), record(1, name="newer")])
        for _ in range(9):
            eventually(lambda: site.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
            assert service.supervisorctl("restart", "labels").returncode == 0
        assert (site.count("ingest_held"), site.look_at(site.queue("labels")).message_count) == (2, 0)
    site.assert_exact()


def test_a_smaller_batch_size_does_not_rotate_what_was_returned(site):
    first = site.start(DATA_TYPES="labels")
    with site.locked("labels"):
        site.publish("labels", [record(1, name=f"version {number}") for number in range(20)])
        first.wait_until("labels", backlog=20, state="waiting")
        first.kill()
    site.slow_down_writes(60)
    second = site.start(DATA_TYPES="labels", POSTGRES_BATCH_SIZE=1)
    second.wait_until("labels", state="working")
    second.kill()
    site.sql("DROP FUNCTION dawdle CASCADE")
    site.start(DATA_TYPES="labels")
    site.assert_exact()


def test_a_marker_that_only_looks_like_an_applied_one_costs_no_record(site):
    first, marker = site.start(DATA_TYPES="labels"), file_complete(3)
    site.publish("labels", [*records(3), marker])
    first.wait_until("labels", complete=True)
    with site.locked("labels"):
        site.publish("labels", [*records(3, name="newer"), marker])
        first.wait_until("labels", backlog=4)
        first.kill()
    site.start(DATA_TYPES="labels")
    site.assert_exact()


@pytest.mark.parametrize("between", [[], [file_complete(3)]], ids=["nothing", "a marker"])
def test_versions_whose_acknowledgements_were_lost_are_not_written_again(site, servers, proxy_to, between):
    proxy = proxy_to(servers.rabbitmq)
    service = site.start(DATA_TYPES="labels", RABBITMQ_PORT=proxy.port, POSTGRES_BATCH_SIZE=3)
    site.sql(HISTORY)
    site.add_trigger("labels", "INSERT INTO history (name) VALUES (NEW.name)", "AFTER INSERT OR UPDATE")
    proxy.swallow_requests()
    site.publish("labels", [*records(3, name="older"), *between, *records(3, name="newer")])
    eventually(lambda: site.names("labels") == ["newer"] * 3)
    service.signal_consumer("labels", signal.SIGKILL)
    proxy.end_swallowed()
    eventually(lambda: service.of("labels")["unchanged"] >= 3)
    site.assert_exact()
    assert site.sql("SELECT name FROM history ORDER BY id") == [("older",)] * 3 + [("newer",)] * 3


def test_closing_just_after_an_acknowledgement_keeps_the_order_of_the_queue(site):
    site.declare()
    site.publish("artists", messages := records(1000))
    queue = site.queue("artists")

    async def acknowledge_the_first_third_of_a_window():
        received = asyncio.Queue()
        async with connect(site.settings, "test") as broker:
            channel = await broker.channel()
            await channel.subscribe(
                queue, 150, lambda _tag, _again, _headers, body: received.put_nowait(body)
            )
            window = [await asyncio.wait_for(received.get(), 30) for _ in range(150)]
            channel.acknowledge(50, multiple=True)
        return window

    for first in range(0, 250, 50):
        expected = list(map(encode, messages[first : first + 150]))
        assert asyncio.run(acknowledge_the_first_third_of_a_window()) == expected
        eventually(lambda left=950 - first: site.look_at(queue).message_count == left)
