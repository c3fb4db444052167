"""Limits and neighbours that are not ours: connections, descriptors, log readers and rotated secrets."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.messages import encode, mbid, record, records
from tests.support.service import Client
from tests.support.site import BIN
from tests.support.waiting import eventually
from tests.support.workload import generate


def add_role(site, password, options=""):
    site.sql(
        f"CREATE ROLE {site.name} LOGIN PASSWORD '{password}' {options};"
        f" ALTER DATABASE {site.name} OWNER TO {site.name}"
    )
    return {"POSTGRES_USERNAME": site.name, "POSTGRES_PASSWORD": password}


@pytest.mark.parametrize("limit", [4, 2])
def test_it_works_within_the_roles_connection_limit(site, limit):
    site.declare()
    site.publish_dump(generate(6000, seed=1))
    site.start(healthy=False, **add_role(site, "limited", f"CONNECTION LIMIT {limit}"))
    site.assert_exact()


def test_a_password_file_is_read_again_at_each_connection(site):
    login = add_role(site, "first-one")
    files = {name: site.folder / name for name in ("POSTGRES_PASSWORD_FILE", "RABBITMQ_PASSWORD_FILE")}
    for file in files.values():
        file.write_text("mistyped")
    service = site.start(healthy=False, DATA_TYPES="labels", **login, **files)
    for name, password in (
        ("RABBITMQ_PASSWORD_FILE", site.settings.rabbitmq_password),
        ("POSTGRES_PASSWORD_FILE", "first-one"),
    ):
        service.wait_for_reason("labels", name)
        files[name].write_text(password)
    assert service.wait_for("healthy")["consumers"]["labels"]["restarts"] == 0


def test_a_column_that_fails_every_record_is_waited_out(site):
    service = site.start(DATA_TYPES="labels")
    site.sql("ALTER TABLE musicbrainz.labels ADD owner text NOT NULL")
    site.publish("labels", records(300))
    service.wait_for_reason("labels", 'column "owner"')
    site.sql("ALTER TABLE musicbrainz.labels ALTER owner DROP NOT NULL")
    site.assert_exact()


def test_pruning_after_an_import_is_tried_again_for_what_a_foreign_key_held(site):
    service = site.start(DATA_TYPES="labels", PRUNE_AFTER_IMPORT="true")
    site.publish_dump({"labels": records(200)})
    site.assert_exact()
    site.sql(
        f"CREATE TABLE fans (label uuid REFERENCES musicbrainz.labels);"
        f" INSERT INTO fans VALUES ('{mbid(199)}')"
    )
    site.publish_dump({"labels": records(198)})
    assert "fans_label_fkey" in eventually(lambda: service.events("Not pruning"))[0]["reason"]
    assert site.count("labels") == 199
    site.sql("DELETE FROM fans")
    eventually(lambda: site.count("labels") == 198)


def test_silent_http_clients_and_a_huge_control_request_cost_nothing(site):
    limited = ["sh", "-c", 'ulimit -n 512; exec "$0" run', BIN / "brainztableinator"]
    service = site.start(command=limited, DATA_TYPES="labels")
    with ExitStack() as silent:
        for _ in range(600):
            silent.enter_context(socket.create_connection(("127.0.0.1", service.port)))
        assert service.supervisorctl("restart", "labels").returncode == 0
        service.wait_for("healthy")

    parent = psutil.Process(service.process.pid)
    before = parent.memory_info().rss
    with socket.socket(socket.AF_UNIX) as control, suppress(OSError):
        control.connect(service.socket)
        control.sendall(b"POST /RPC2 HTTP/1.1\r\nHost: x\r\nContent-Length: 200000000\r\n\r\n")
        for _ in range(190):
            control.sendall(bytes(10**6))
        pytest.fail("it went on reading")
    assert parent.memory_info().rss < before + 50e6


def test_a_log_that_nobody_reads_stops_nothing_and_its_lost_lines_are_counted(site):
    reader, writer = os.pipe()
    environment = site.environment | {"DATA_TYPES": "labels"}
    with subprocess.Popen([BIN / "brainztableinator", "run"], env=environment, stdout=writer) as process:
        try:
            os.close(writer)
            (page := Client(site.settings.health_port)).wait_until("labels", state="idle")
            site.publish(
                "labels", [encode(record(1, **{f"field {n}": "\0"})) for n in range(1700)] + [record(2)]
            )
            page.wait_until("labels", dead_lettered=1700, inserted=1)
            assert page.request("/live")[0] == 200
            eventually(lambda: 'dropped_log_lines_total{type="labels"} 0' not in page.request("/metrics")[1])
            process.terminate()
            assert process.wait(8) == 0
        finally:
            process.kill()
    with open(reader) as log:  # noqa: PTH123
        assert all(json.loads(line)["event"] for line in log)


def test_it_runs_with_its_output_closed(site):
    service = site.start(
        command=["sh", "-c", 'exec "$0" run >&- <&-', BIN / "brainztableinator"], DATA_TYPES="labels"
    )
    site.publish("labels", records(3))
    site.assert_exact()
    assert (service.stop(), service.log_file.read_text()) == (0, "")


def test_a_stopped_database_is_noticed_while_the_consumers_are_disconnected(site, servers):
    service = site.start(
        CONSUMER_CANCEL_DELAY=0.1, TOPOLOGY_REFRESH_INTERVAL=0.3, DATA_TYPES="labels,artists"
    )
    site.publish_dump({"labels": records(1), "artists": records(1)})
    for kind in ("labels", "artists"):
        service.wait_until(kind, state="disconnected")
    servers.postgres.stop()
    try:
        service.wait_for_reason("labels", "PostgreSQL")
        assert [each["types"] for each in eventually(lambda: service.events("Waiting"))] == [
            ["artists", "labels"]
        ]
    finally:
        servers.postgres.start()
    service.wait_for("healthy")


def test_a_frozen_database_is_not_shown_as_working(site, servers, proxy_to):
    proxy = proxy_to(servers.postgres)
    service = site.start(DATA_TYPES="labels", POSTGRES_HOST=f"127.0.0.1:{proxy.port}")
    site.slow_down_writes(1)
    site.publish("labels", records(3))
    eventually(lambda: site.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
    proxy.black_hole()
    service.wait_for_reason("labels", "PostgreSQL", seconds=15)
