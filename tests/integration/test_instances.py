"""More than one instance: each type has one writer at a time."""

import signal

from tests.support import brokers
from tests.support.messages import TYPES, encode, record, records
from tests.support.waiting import eventually, throughout
from tests.support.workload import generate

TAKEOVER_SECONDS = 10


def versions(count, size=1000):
    return [each for version in range(count) for each in records(size, name=f"version {version}")]


def writer_and_standby(site, **settings):
    services = [site.start_another(healthy=False, DATA_TYPES="labels", **settings) for _ in range(2)]
    eventually(lambda: sorted(each.of("labels")["state"] for each in services) == ["idle", "standby"])
    for service in services:
        service.wait_for("healthy")
    return sorted(services, key=lambda each: each.of("labels")["state"])


def test_one_instance_consumes_and_the_other_takes_over_with_every_version_in_order(site):
    writer, standby = writer_and_standby(site, POSTGRES_BATCH_SIZE=100)
    assert (site.look_at(site.queue("labels")).consumer_count, standby.health()["active_consumers"]) == (
        1,
        [],
    )
    site.slow_down_writes(0.05)
    site.publish_dump({"labels": versions(4)})
    eventually(lambda: writer.handled() > 1000)
    assert standby.handled() == 0
    writer.kill()
    eventually(standby.handled, TAKEOVER_SECONDS)
    site.assert_exact()
    assert len(standby.wait_until("labels", complete=True)["imports"]) == 1


def test_a_frozen_writer_that_the_broker_gave_up_cannot_commit_when_it_thaws(private_site, servers):
    site = private_site
    writer, standby = writer_and_standby(site)
    site.add_trigger("labels", "PERFORM pg_sleep(CASE NEW.name WHEN 'older' THEN 1 ELSE 0 END)")
    site.publish("labels", [record(1, name="older")])
    eventually(lambda: site.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
    writer.signal_consumer("labels", signal.SIGSTOP)
    site.publish("labels", [record(1, name="newer")])
    brokers.rabbitmqctl(servers.rabbitmq, "close_all_connections", "as when heartbeats stop")
    eventually(lambda: site.names("labels") == ["newer"], TAKEOVER_SECONDS)
    writer.signal_consumer("labels", signal.SIGCONT)
    writer.wait_until("labels", state="standby", restarts=0)
    site.assert_exact()
    assert standby.of("labels")["state"] == "idle"


def test_nothing_is_taken_while_the_original_holds_deliveries(site):
    site.declare()
    site.publish("labels", versions(2, size=5))
    with site.channel() as original:
        original.basic_qos(prefetch_count=5)
        original.basic_consume(site.queue("labels"), lambda *_: None)
        service = site.start(DATA_TYPES="labels")
        throughout(lambda: service.of("labels")["state"] == "standby" and not site.count("labels"), seconds=1)
    site.assert_exact(seconds=TAKEOVER_SECONDS)


def test_two_publishes_at_once_report_no_shortfall(site):
    (site.folder / "labels.jsonl").write_bytes(b"\n".join(map(encode, records(5000))))
    service = site.start(DATA_TYPES="labels")
    assert [
        each.wait(60) for each in [site.launch("publish", "labels.jsonl", "--wait") for _ in range(2)]
    ] == [0, 0]
    eventually(
        lambda: (
            [(each["state"], each["shortfall"]) for each in service.of("labels")["imports"]]
            == [("whole", 0)] * 2
        )
    )


def test_instances_can_split_the_types(site):
    halves = [site.start_another(DATA_TYPES=",".join(kinds)) for kinds in (TYPES[:2], TYPES[2:])]
    site.publish_dump(generate(1000, seed=1))
    site.assert_exact()
    assert [tuple(service.health()["active_consumers"]) for service in halves] == [TYPES[:2], TYPES[2:]]
