"""`run`, from the queues to the tables."""

import signal
import socket
from datetime import datetime, timedelta

import pytest

from tests.support import original
from tests.support.messages import TYPES, encode, file_complete, mbid, record, records, relation
from tests.support.waiting import eventually, throughout
from tests.support.workload import generate, next_dump

TRANSACTIONS = "SELECT count(DISTINCT xmin::text) FROM musicbrainz.labels"


@pytest.mark.cold
def test_two_dumps_are_stored_exactly_and_health_reports_them(site):
    service, dump = site.start(), generate(4000, seed=1)
    site.declare()
    for version in (dump, next_dump(dump, 0.1, seed=2)):
        site.publish_dump(version)
        site.assert_exact()
    eventually(lambda: service.handled() == 8000 and service.progress()["totals"]["complete"])

    health = service.wait_for("healthy")
    assert health["message_counts"] == {kind: 2 * len(dump[kind]) for kind in TYPES}
    assert health["active_consumers"] == health["completed_files"] == list(TYPES)
    assert (health["service"], health["progress"], health["current_task"]) == ("brainztableinator", 1, None)
    assert datetime.fromisoformat(health["timestamp"]).utcoffset() == timedelta(0)
    assert all(health["last_message_time"].values())
    assert len({entry["pid"] for entry in health["consumers"].values()}) == 4
    assert all(entry["memory_bytes"] and "reason" not in entry for entry in health["consumers"].values())
    totals = service.progress()["totals"]
    assert (totals["inserted"], totals["updated"] + totals["unchanged"]) == (4000, 4000)
    assert service.request("/live")[0] == 200
    assert {service.request(path, "POST")[0] for path in ("/", "/health", "/RPC2")} == {404, 405}

    assert service.stop() == 0
    assert len(events := service.events()) < 60
    assert all(not event["event"][0].isascii() and event["data_type"] in (*TYPES, "all") for event in events)


def test_a_lone_record_is_written_by_the_timer_and_a_burst_after_silence_is_one_batch(site):
    site.start(DATA_TYPES="labels", POSTGRES_BATCH_FLUSH_INTERVAL=1)
    site.publish("labels", [record(1)])
    eventually(lambda: site.count("labels") == 1)
    throughout(lambda: site.value(TRANSACTIONS) == 1, seconds=1.2)
    site.publish("labels", records(50, first=2))
    site.assert_exact()
    assert site.value(TRANSACTIONS) == 2


def test_a_full_batch_does_not_wait_for_the_timer(site):
    site.declare()
    site.publish("labels", records(50))
    site.publish("artists", records(10, padding="x" * 2**20))
    site.start(POSTGRES_BATCH_FLUSH_INTERVAL=600, POSTGRES_BATCH_SIZE=25)
    eventually(lambda: site.count("labels") == 50 and site.count("artists") == 8)


def test_a_marker_takes_effect_only_after_the_records_before_it(site):
    service = site.start(DATA_TYPES="labels")
    with site.locked("labels"):
        site.publish("labels", [*records(10), file_complete(10)])
        service.wait_until("labels", backlog=11)
        throughout(lambda: not service.of("labels")["complete"] and not service.handled(), seconds=1)
    service.wait_until("labels", complete=True, inserted=10, shortfall=0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.cold
def test_a_signal_commits_and_acknowledges_what_is_in_hand(site, number):
    service = site.start(DATA_TYPES="labels", POSTGRES_BATCH_FLUSH_INTERVAL=600)
    site.publish("labels", records(30))
    eventually(
        lambda: service.of("labels")["backlog"] == 30 and not site.look_at(site.queue("labels")).message_count
    )
    assert service.stop(number) == 0
    assert (site.count("labels"), site.messages_in(site.queue("labels"))) == (30, [])


def test_it_stops_in_time_while_the_database_holds_a_write(site):
    service = site.start(DATA_TYPES="labels")
    site.slow_down_writes(60)
    site.publish("labels", records(3))
    service.wait_until("labels", state="working")
    assert service.stop() == 0
    eventually(lambda: len(site.messages_in(site.queue("labels"))) == 3)


def test_bad_messages_go_to_the_dead_letter_queue_untouched_with_their_reasons(site):
    bad = [b"\xff not JSON", encode(record(50, label_code="LC 1")), encode(record(51, area="\0"))]
    site.declare()
    site.publish("labels", [bad[0], *records(5), bad[1], *records(5, first=6), bad[2]])
    service = site.start(DATA_TYPES="labels")
    site.assert_exact(dead_letters=3)
    letters = site.dead_letters("labels")
    assert [body for _, body in letters] == bad
    assert [headers["x-refusal-field"] for headers, _ in letters] == ["", "label_code", "area"]
    assert letters[1][0]["x-refusal-reason"] == "label_code: expected int | null, got str"
    assert service.wait_until("labels", dead_lettered=3)["acknowledged"] == 10
    assert service.stop() == 0
    assert site.messages_in(site.queue("labels")) == []


def test_a_skipped_relation_can_be_traced_to_its_record(site):
    service = site.start(DATA_TYPES="labels")
    site.publish("labels", [record(1), record(2, relations=[relation(1, type="")])])
    assert eventually(lambda: service.events("unusable relations"))[0]["mbids"] == [mbid(2)]


def test_a_record_of_100_megabytes_is_stored(site):
    service = site.start(DATA_TYPES="artists")
    relations = [relation(number, "recording") for number in range(20_000)]
    site.publish(
        "artists", [record(1), record(2, relations=relations, annotation="ab" * 50 * 10**6), record(3)]
    )
    service.wait_until("artists", inserted=3, restarts=0, seconds=120)
    assert site.count("relationships") == 20_000
    assert (
        site.value("SELECT length(data ->> 'annotation') FROM musicbrainz.artists WHERE mbid = %s", [mbid(2)])
        == 10**8
    )


def test_several_writers_keep_each_records_versions_in_order_within_the_pool(site):
    site.declare()
    site.publish("artists", [record(n, name=f"version {v}") for v in range(10) for n in range(1, 400)])
    site.start(DATA_TYPES="artists,labels", POSTGRES_WRITERS=8, POSTGRES_POOL_MAX_SIZE=7)
    site.assert_exact()
    ours = "application_name = 'brainztableinator' AND datname = current_database()"
    assert 2 + 1 <= site.value(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}") <= 3 + 1


def test_health_says_starting_while_a_migration_waits(site):
    site.sql("; ".join(original.layout(early=True)))
    with site.locked("artists"):
        service = site.start(healthy=False)
        service.wait_for("starting")
        throughout(lambda: service.health()["status"] == "starting", seconds=2)
        assert service.request("/health")[0] == 503
    service.wait_for("healthy")


def test_a_newer_schema_ends_the_service_with_the_reason(site):
    assert "Applied 001" in site.command("migrate").stdout
    site.sql("INSERT INTO musicbrainz.ingest_migrations VALUES (99, 'future')")
    for command in ("run", "migrate"):
        assert "upgrade brainztableinator" in site.command(command, status=1).stderr


def test_every_wrong_setting_is_named_in_one_message(site):
    wrong = {
        "POSTGRES_HOST": "",
        "HEALTH_PORT": "http",
        "DATA_TYPES": "songs",
        "POSTGRES_PASSWORD_FILE": "/no",
    }
    error = site.command("run", status=2, **wrong).stderr
    assert all(name in error for name in wrong)


def test_a_busy_port_is_named(site):
    with socket.create_server(("127.0.0.1", site.settings.health_port)):
        assert f":{site.settings.health_port}: Address already in use" in site.command("run", status=2).stderr


@pytest.mark.cold
def test_a_folder_named_db_where_the_service_starts_is_not_imported(site):
    (site.folder / "db").mkdir()
    (site.folder / "db/__init__.py").write_text("raise SystemExit(3)")
    assert site.start().stop() == 0
