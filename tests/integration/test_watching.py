"""`status`, `check`, `/metrics` and the alert rules."""

import json
import re
import signal
import subprocess

import pika
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.messages import extraction_complete, file_complete, records
from tests.support.needs import program
from tests.support.site import BIN, ROOT
from tests.support.waiting import eventually


def series(service):
    families = text_string_to_metric_families(service.request("/metrics")[1])
    return {
        (sample.name.removeprefix("brainztableinator_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def checks(site, status, **settings):
    report = json.loads(site.command("check", "--json", status=status, **settings).stdout)
    return {each["check"]: (each["outcome"], each["detail"]) for each in report["checks"]}


def test_status_shows_the_figures_of_progress_and_the_reason_for_trouble(site):
    assert "No service at" in site.command("status", status=1).stderr
    service = site.start(DATA_TYPES="labels")
    assert re.search(r"labels +idle +no import yet", site.command("status").stdout)
    site.publish("labels", [*records(1234), b"bad"])
    service.wait_until("labels", inserted=1234, dead_lettered=1, backlog=0)
    eventually(lambda: re.search(r" 1,234 +0 +0 +1 +0 +\d+ MB", site.command("status").stdout))
    assert json.loads(site.command("status", "--json").stdout)["totals"]["inserted"] == 1234
    with site.locked("labels"):
        site.publish("labels", records(5))
        service.wait_for_reason("labels", "lock")
        assert "labels: PostgreSQL" in site.command("status", status=1).stdout


def test_watch_outlives_the_service(site):
    service, command = (
        site.start(DATA_TYPES="labels"),
        [BIN / "brainztableinator", "status", "--watch", "--json"],
    )
    with subprocess.Popen(command, env=site.environment, stdout=subprocess.PIPE) as watch:
        try:
            statuses = (json.loads(line)["status"] for line in watch.stdout)
            assert next(statuses) == "healthy"
            service.stop()
            assert "unreachable" in statuses
        finally:
            watch.terminate()


def test_metrics_start_at_zero_survive_a_restart_and_satisfy_promtool(site):
    service = site.start(DATA_TYPES="labels")
    at_start = series(service)
    assert (
        at_start["records_total", "inserted", "labels"] == at_start["restarts_total", "killed", "labels"] == 0
    )
    site.publish(
        "labels", [*records(7), b"bad", file_complete(9), extraction_complete("20270102-001001", labels=9)]
    )
    service.wait_until("labels", shortfall=1, dead_lettered=1, dump="20270102-001001")
    service.signal_consumer("labels", signal.SIGKILL)
    service.wait_until("labels", restarts=1, state="idle")

    now = series(service)
    assert (now["records_total", "inserted", "labels"], now["records_total", "dead_lettered", "labels"]) == (
        7,
        1,
    )
    for key in (("restarts_total", "killed"), ("dead_letter_queue_messages",), ("dependency_up", "database")):
        assert now[(*key, "labels")] == 1
    assert now["write_duration_seconds_count", "labels"] and now["phase_seconds_total", "labels", "write"]
    subprocess.run(
        [program("promtool"), "check", "metrics"], input=service.request("/metrics")[1].encode(), check=True
    )
    subprocess.run([program("promtool"), "check", "rules", ROOT / "alerts.yml"], check=True)
    alerted_on = set(re.findall(r"brainztableinator_(\w+)", (ROOT / "alerts.yml").read_text()))
    assert alerted_on <= {name for name, *_ in now}


def test_check_changes_nothing_and_passes_before_and_after_the_first_start(site):
    fresh = checks(site, 0)
    assert (fresh["schema"][0], fresh["topology of labels"][0]) == ("warning", "warning")
    assert site.value("SELECT to_regnamespace('musicbrainz')") is None
    with pytest.raises(pika.exceptions.ChannelClosedByBroker):
        site.look_at(site.queue("labels"))
    site.start()
    assert {outcome for outcome, _ in checks(site, 0).values()} == {"ok"}
    text = site.command("check", "--settings").stdout
    assert re.search(r"POSTGRES_PASSWORD +\(hidden\)", text)
    assert site.settings.postgres_password not in text


def test_check_names_the_fix(site):
    found = checks(site, 1, POSTGRES_PASSWORD="wrong", RABBITMQ_VHOST="nowhere")
    assert "POSTGRES_PASSWORD" in found["PostgreSQL"][1]
    assert "RABBITMQ_VHOST" in found["RabbitMQ"][1]
    with site.channel() as channel:
        channel.queue_declare(site.queue("labels"), durable=True)
    assert "delete it" in checks(site, 1)["topology of labels"][1]
    assert "HEALTH_PORT" in checks(site, 2, HEALTH_PORT="x")["settings"][1]
