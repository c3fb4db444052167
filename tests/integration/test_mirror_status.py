"""Whether a mirror is current, and what the page says of a load or a sync."""

import json
import os
import re
import shutil
import signal
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from psycopg.conninfo import make_conninfo

from procs.runtime.database import connection_parameters
from tests.support.browser import opened
from tests.support.catalogue_model import CatalogueModel
from tests.support.dump_server import TOKEN, DumpServer
from tests.support.dumps import archive, lines_of, write_checksums, write_dump
from tests.support.messages import mbid, record, records
from tests.support.mirror import FIRST, LABELS, SECOND, release, release_hourly, release_types, sync
from tests.support.service import Client
from tests.support.waiting import eventually

STATUS = "SELECT entity_type, dump, is_current, reason FROM musicbrainz.mirror_status"


def days_ago(days):
    return f"{datetime.now(UTC) - timedelta(days):%Y%m%d-%H%M%S}"


def address(site):
    return make_conninfo(**connection_parameters(site.settings))


def page_of(site):
    eventually(Client(site.settings.health_port).health)
    return opened(f"{site.settings.health_url}/")


def test_the_view_and_status_say_whether_it_is_current(site, server):
    def reason():
        [(entity_type, _, is_current, why)] = site.sql(STATUS)
        done = site.command("status", "--database", address(site), "--json", status=int(not is_current))
        assert (json.loads(done.stdout)["types"][entity_type]["reason"], is_current) == (why, why is None)
        return why

    assert "no mirror yet" in site.command("status", "--database", address(site), status=1).stdout
    release(server, FIRST, records(100))
    assert "leaves out artists, release-groups" in sync(site, *LABELS)["stderr"]
    assert (site.sql(STATUS), sync(site, "--dry-run")["behind"]) == ([("label", FIRST, True, None)], {})
    assert "The mirror is current" in site.command("status", "--database", address(site)).stdout
    assert "RabbitMQ" not in site.command("check", "--database", address(site)).stdout
    assert "RabbitMQ" not in site.command("check", RABBITMQ_HOST="").stdout
    assert "only `run`" in site.command("check", RABBITMQ_PORT=1, RABBITMQ_HOST="127.0.0.1").stdout

    site.sql(f"DELETE FROM musicbrainz.labels WHERE mbid = '{mbid(1)}'")
    assert "another program" in reason()
    sync(site)
    service = site.start(DATA_TYPES="labels")
    site.publish("labels", [record(1, name="of unknown age")])
    service.wait_until("labels", updated=1)
    service.stop()
    assert "has written to it" in reason()
    sync(site)

    (server.full / "LATEST").write_text(SECOND)
    assert SECOND in sync(site, "--dry-run", status=1)["behind"]["labels"]
    assert reason() is None
    sync(site, status=1)
    assert f"{SECOND} is out" in reason()


def test_a_change_by_hand_to_any_of_our_columns_is_noticed_and_mended_but_not_one_to_a_users(
    site, server, editions
):
    shutil.copytree(editions[0], server.full / FIRST)
    (server.full / "LATEST").write_text(FIRST)
    sync(site)
    site.sql(
        "ALTER TABLE musicbrainz.labels ADD mine text; UPDATE musicbrainz.labels SET mine = 'x', name = name"
    )
    assert site.count("mirror_status WHERE is_current") == 11
    changes = {"artists": "country = 'XX'", "tracks": "length_ms = 1", "recordings": "isrcs = '{x}'"}
    changes |= {"relationships": "ended = NOT ended", "external_links": "url = url || 'x'"}
    for table, change in changes.items():
        site.sql(f"UPDATE musicbrainz.{table} SET {change}")
        assert site.count(f"ingest_damage WHERE table_name = '{table}'")
    assert site.count("mirror_status WHERE NOT is_current") > 3
    sync(site)
    model = CatalogueModel()
    model.read_edition(editions.content[0])
    with site.connect() as connection:
        assert not model.differences(connection)
    assert site.count("mirror_status WHERE is_current") == 11


def test_a_mirror_whose_server_is_stuck_is_unhealthy_and_a_single_sync_warns(site, server):
    del site.environment["MIRROR_MAX_AGE_DAYS"]
    release(server, days_ago(58), records(3))
    assert "58 days old, and the server has nothing newer" in sync(site, *LABELS)["stderr"]
    assert "up to date" not in site.command("sync").stdout
    assert "58 days old" in site.command("status", "--database", address(site), status=1).stdout

    site.launch("sync", "--watch", SYNC_INTERVAL=0.2)
    with page_of(site) as page:
        eventually(lambda: page.text("#status") == "unhealthy" and "nothing newer" in page.text("#remarks"))
        (server.full / "LATEST").write_text(newer := days_ago(1))
        eventually(lambda: f"{newer} is out" in page.text("#remarks .bad"))
        release(server, newer, records(3), sequence=200)
        eventually(lambda: page.text("#status") == "healthy" and not page.text("#remarks"))
        shown = page.evaluate("document.body.innerText")
        assert not re.search("Backlog|Dead letters|dead letters|restarts", shown), shown
        assert page.evaluate("document.querySelector('nav a').getBoundingClientRect().height") >= 44


def test_a_download_that_waits_shows_its_own_cause_until_it_goes_on(site, server):
    release_types(server.full / FIRST, 100, labels=records(500), artists=records(3))
    sync(site, "--type", "labels,artists")
    release_types(server.full / SECOND, 200, labels=records(500, name="New"), artists=records(3))
    server.mishaps["label.tar.xz"] = ["break", *["busy"] * 1000]
    syncing = site.launch("sync", "--watch", DOWNLOAD_TIMEOUT=30)
    with page_of(site) as page:
        eventually(lambda: re.match(r"labels: http://.*label.tar.xz .* 503", page.text("#remarks")))
        assert (page.text("#status"), "artists" in page.text("#remarks .bad")) == ("unhealthy", False)
        assert re.search(rf"{SECOND}\s+after {FIRST}\s+(\d+ %|not begun)", page.text("#types"))
        assert "100 %" not in page.text("#types")
        site.slow_down_writes(2)
        server.mishaps.clear()
        eventually(lambda: page.text("#status") == "healthy" and "working" in page.text("#types"))
    syncing.terminate()
    assert re.search("Waiting: http.*503.*The download goes on", syncing.communicate()[0], re.DOTALL)


@pytest.mark.parametrize("when", ["before its headers", "midway"])
def test_a_download_that_falls_silent_shows_long_before_its_timeout(site, server, when):
    release(server, FIRST, records(500))
    server.mishaps["label.tar.xz"] = ["stall" if when == "midway" else lambda: server.released.wait(30)]
    syncing = site.launch("sync", "--watch", *LABELS, DOWNLOAD_TIMEOUT=600)
    client = Client(site.settings.health_port)
    client.wait_for_reason(
        "labels", "label.tar.xz cannot be fetched now: the server has kept us waiting", seconds=25
    )
    server.released.set()
    client.wait_until("labels", state="idle", dump=FIRST, reason=None)
    syncing.terminate()
    assert re.search("kept us waiting.*The download goes on", syncing.communicate(timeout=10)[0], re.DOTALL)


def test_a_load_is_healthy_names_its_dump_and_ends_without_looking_like_a_crash(site, editions):
    site.command("migrate", "--catalogue")
    with site.locked("ingest_sightings"):
        loading = site.launch("load", editions[0], "--workers", "1")
        eventually(Client(site.settings.health_port).health)
        page = site.entering(opened(f"{site.settings.health_url}/"))
        eventually(lambda: page.text("#types").count(FIRST) == 11 and "queued" in page.text("#types"))
        assert "starting" not in page.text("body")
        colours = page.evaluate("[...document.querySelectorAll('#legend [style]')].map(e => e.style.color)")
        assert len(set(colours)) == 11
    eventually(lambda: page.text("#status") == "healthy")
    assert loading.wait(60) == 0
    eventually(lambda: page.text("#status") and str(page.events).count("Network.loadingFailed") > 1)
    assert (page.text("#status"), page.evaluate("document.querySelector('#lost').hidden")) == (
        "finished",
        True,
    )
    assert page.text("#types").count("100 %") == 11


def test_a_disconnected_service_shows_a_later_load_and_prune_and_its_commands_can_be_pasted(site):
    service = site.start(DATA_TYPES="labels", CONSUMER_CANCEL_DELAY=0.2, TOPOLOGY_REFRESH_INTERVAL=0.3)
    site.command("publish", write_dump(site.folder / FIRST, {"labels": records(100)}), "--wait")
    service.wait_until("labels", state="disconnected")

    def paste(selector):
        environment = site.environment | {"PATH": os.defpath}
        command = eventually(lambda: page.text(selector))
        return subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)

    with page_of(site) as page:
        site.slow_down_writes(0.3)
        later = write_dump(
            site.folder / SECOND, {"labels": records(99), "artists": records(400)}, block_size=5000
        )
        loading = site.launch("load", later)
        eventually(lambda: service.progress()["other_types"].get("artists", {}).get("rate"))
        assert loading.wait(60) == 0
        eventually(lambda: page.text("#types").count(SECOND) == 2 and "Vanished: 1" in page.text("#remarks"))
        assert "1 of 100 would go" in paste("#remarks code").stdout

        site.sql(f"DELETE FROM musicbrainz.labels WHERE mbid = '{mbid(100)}'")
        assert "0 of 99 would go" in site.command("prune", "labels").stdout
        eventually(lambda: "Vanished" not in page.text("#remarks"))
        service.supervisorctl("stop", "labels")
        assert "started" in paste("#remarks code").stdout


def test_bad_lines_get_a_remark_and_retries_do_not_crowd_the_list(site, server):
    release(server, FIRST, records(3))
    sync(site, *LABELS)
    release(server, SECOND, records(3), sequence=200)
    packed = server.full / SECOND / "label.tar.xz"
    for size in range(100, 106):
        packed.write_bytes(packed.read_bytes()[: 300 - size])
        sync(site, status=1)
    packed.write_bytes(archive("label", lines_of("labels", records(3)) + b"\n{", sequence=200))
    write_checksums(packed.parent)
    site.launch("sync", "--watch")
    page = Client(site.settings.health_port)
    entry = page.wait_until("labels", dump=SECOND, state="idle")
    assert [each["version"] for each in entry["imports"]] == [SECOND, FIRST]
    remarks = str(page.progress()["remarks"])
    assert ("Bad lines: 1 of" in remarks, "dlq" in remarks) == (True, False)


@pytest.mark.parametrize("command", ["run", "sync --watch"])
def test_a_database_that_takes_no_new_connection_is_noticed_within_seconds(private_site, servers, command):
    site, page = private_site, Client(private_site.settings.health_port)
    server = site.closing(DumpServer(site.folder))
    release(server, FIRST, records(3))
    site.launch(*command.split(), *LABELS * (command != "run"), DATA_TYPES="labels", **server.environment)
    page.wait_until("labels", state="idle", **{"dump": FIRST} if command != "run" else {})
    try:
        with site.connect():
            servers.postgres.process.send_signal(signal.SIGTERM)  # it waits for its sessions to end
            page.wait_for_reason("labels", "shutting down", seconds=15)
    finally:
        servers.postgres.stop()
        servers.postgres.start()
    page.wait_until("labels", healthy=True)


def test_hourly_dumps_carry_a_mirror_between_its_full_ones(site, server):
    del site.environment["MIRROR_MAX_AGE_DAYS"]
    assert "METABRAINZ_TOKEN" in site.command("sync", "--full-every", "30", status=2).stderr
    site.environment["METABRAINZ_TOKEN"] = TOKEN
    release_types(server.full / (first := days_ago(20)), 100, labels=records(3), artists=records(3))
    for server.last_packet in (101, 102):
        assert len(sync(site, "--type", "labels,artists", "--full-every", "30")["overdue"]) == 2
    release_hourly(server, 102, [record(2, name="hourly")], timestamp=str(datetime.now(UTC)))
    assert not sync(site)["overdue"]

    second = days_ago(1)
    release_types(server.full / second, 103, labels=records(3, name="full"), artists=records(3))
    release_hourly(server, 104, [record(1, name="hourly")])
    server.downloads()
    sync(site)
    assert [each.path for each in server.downloads()] == ["/api/json-dumps/json-dump-104/label.tar.xz"]
    assert sorted(site.sql(STATUS)) == [("artist", first, True, None), ("label", "json-dump-104", True, None)]
    assert first in sync(site, "--dry-run", METABRAINZ_TOKEN="")["behind"]["labels"]
    assert second in sync(site, "--dry-run", "--full-every", "0")["behind"]["labels"]
    assert sync(site, "--full-every", "19")["types"]["labels"]["dump"] == second
    assert site.names("labels") == ["hourly", "full", "full"]


def test_an_hourly_dump_that_could_not_be_fetched_keeps_it_behind(site, server):
    site.environment["METABRAINZ_TOKEN"] = TOKEN
    release(server, FIRST, records(3))
    for packet in (101, 102):
        release_hourly(server, packet, [record(packet)])
    server.mishaps["json-dump-101/label.tar.xz"] = ["withdrawn"]
    sync(site, *LABELS, status=1)
    assert site.sql(STATUS) == [("label", "json-dump-102", False, "json-dump-101 could not be applied")]
    sync(site)
    assert site.sql(STATUS) == [("label", "json-dump-102", True, None)]


def test_a_type_whose_first_load_fails_at_once_has_its_row(site):
    folder = write_dump(site.folder / days_ago(1), {"labels": records(3), "artists": records(3)})
    (folder / "artist.tar.xz").write_bytes((folder / "artist.tar.xz").read_bytes()[:100])
    site.command("load", folder, status=1)
    assert sorted((kind, is_current) for kind, _, is_current, _ in site.sql(STATUS)) == [
        ("artist", False),
        ("label", True),
    ]
