import json
import subprocess

import pytest

from tests.support import brokers
from tests.support.dumps import archive, lines_of, write_dump
from tests.support.messages import TYPES, encode, mbid, record, records
from tests.support.site import BIN
from tests.support.waiting import eventually
from tests.support.workload import generate

DUMP = generate(2000, seed=1)


@pytest.fixture
def folder(site):
    (folder := site.folder / "20270102-001001").mkdir()
    for kind, messages in DUMP.items():
        (folder / f"{kind[:-1]}.tar.xz").write_bytes(archive(kind[:-1], lines_of(kind, messages)))
    for name in ("work.tar.xz", "MD5SUMS", "artist.tar.xz.asc"):
        (folder / name).touch()
    return folder


def queued(site, kind):
    return [json.loads(body) for _, body in site.messages_in(site.queue(kind))]


@pytest.mark.cold
def test_a_dump_published_before_the_service_ever_ran_is_stored(site, folder):
    done = site.command("publish", folder, "--json")
    counts = {kind: len(messages) for kind, messages in DUMP.items()}
    assert json.loads(done.stdout)["records"] == counts
    assert done.stderr.count("Not reading work.tar.xz\n") == 1
    *labels, file_end, extraction_end = queued(site, "labels")
    assert (labels, file_end["total_processed"]) == (DUMP["labels"], 50)
    assert (extraction_end["version"], extraction_end["record_counts"]) == (folder.name, counts)

    service = site.start()
    for kind in TYPES:
        service.wait_until(kind, complete=True, shortfall=0, inserted=counts[kind])
    assert site.command("verify").returncode == 0


def test_a_pipe_needs_a_type(site, folder):
    content = (folder / "label.tar.xz").read_bytes()
    assert "--type" in site.command("publish", "-", stdin=content, status=2).stderr
    site.command("publish", "-", "--type", "Label", stdin=content)
    assert queued(site, "labels")[:-2] == DUMP["labels"]


def test_a_dry_run_needs_no_broker_and_a_limit_marks_the_import_as_partial(site, folder):
    assert "Checked" in site.command("publish", folder, "--dry-run", RABBITMQ_PORT=1).stdout
    assert "RABBITMQ_HOST" in site.command("publish", folder, status=1, RABBITMQ_PORT=1).stderr
    site.command("publish", folder, "--limit", "3")
    *labels, file_end, _ = queued(site, "labels")
    assert (labels, file_end["total_processed"], file_end["partial"]) == (DUMP["labels"][:3], 3, True)


def test_the_shells_process_substitution_is_a_path(site, folder):
    script = f'"{BIN}/brainztableinator" publish --type labels <(cat "{folder}/label.tar.xz")'
    site.command("-c", script, program="bash")
    assert len(queued(site, "labels")) == len(DUMP["labels"]) + 2


def test_an_older_dump_is_outdated_and_several_in_one_command_come_oldest_first(site):
    older = write_dump(site.folder / "20261230-001001", {"labels": records(200, name="older")})
    newer = write_dump(site.folder / "20270102-001001", {"labels": records(199, first=3, name="newer")})
    service = site.start(DATA_TYPES="labels", PRUNE_AFTER_IMPORT="true")
    site.command("publish", newer, older, "--wait")
    service.wait_until("labels", dump=newer.name, vanished=0)
    assert [each["version"] for each in service.of("labels")["imports"]] == [newer.name, older.name]

    assert "older than 20270102-001001" in site.command("publish", older, "--wait", status=1).stderr
    service.wait_until("labels", outdated=200, progress_text="outdated")
    assert "Outdated: 200 records" in site.command("status").stdout
    assert service.events("outdated dump")[0]["dump"] == older.name
    assert site.names("labels") == ["newer"] * 199

    site.command("publish", older, "--allow-older", "--wait")
    eventually(lambda: site.names("labels") == ["older"] * 200)


def test_a_copy_with_a_wrong_checksum_and_then_a_small_file_prune_nothing(site):
    whole = write_dump(site.folder / "whole", {"labels": records(2000)})
    cut = write_dump(site.folder / "cut", {"labels": records(1980)})
    (cut / "SHA256SUMS").write_bytes((whole / "SHA256SUMS").read_bytes())
    service = site.start(DATA_TYPES="labels", PRUNE_AFTER_IMPORT="true")
    site.command("publish", whole)
    assert "another checksum" in site.command("publish", cut, status=1).stderr
    site.command("publish", write_dump(site.folder / "small", {"labels": records(3)}), "--wait")
    service.wait_until("labels", progress_text="update done", vanished=0)
    assert "0 of 2,000 would go" in site.command("prune", "labels").stdout


def test_a_truncated_archive_sends_no_marker(site, folder):
    (folder / "label.tar.xz").write_bytes((folder / "label.tar.xz").read_bytes()[:-30])
    assert "label.tar.xz is truncated" in site.command("publish", folder, status=1).stderr
    assert all(message["type"] == "data" for message in queued(site, "labels"))
    assert queued(site, "artists")[-1]["type"] == "file_complete"


def test_a_bad_line_and_a_record_too_large_for_the_broker_cost_no_other(private_site):
    site, lines = private_site, [record(1), b"\x1b[2J", record(2, padding="x" * 2**27), record(3)]
    (site.folder / "labels.jsonl").write_bytes(b"\n".join(map(encode, lines)))
    report = site.command("publish", "labels.jsonl", status=1).stderr
    assert "labels.jsonl, line 2: not valid JSON" in report
    assert f"labels.jsonl, line 3 ({mbid(2)})" in report
    assert "raise max_message_size" in report
    *labels, file_end, _ = queued(site, "labels")
    assert ({each["name"] for each in labels}, file_end["total_processed"]) == ({"Name 1", "Name 3"}, 2)


def test_it_pauses_at_the_backlog_limit_and_goes_on_after_a_broker_restart(private_site, servers):
    site, messages = private_site, records(6000, padding="x" * 1000)
    (site.folder / "labels.jsonl").write_bytes(b"\n".join(map(encode, messages)))
    site.model.receive("labels", messages)
    command = [BIN / "brainztableinator", "publish", site.folder / "labels.jsonl", "--max-backlog", "1500"]
    with subprocess.Popen(command, env=site.environment, stderr=subprocess.PIPE, text=True) as publisher:
        try:
            assert "start the service" in publisher.stderr.readline()
            service = site.start(POSTGRES_BATCH_SIZE=100)
            site.slow_down_writes(0.15)
            assert eventually(lambda: service.of("labels")["progress"]) < 0.5
            eventually(lambda: 5000 < service.of("labels")["imports"][0]["expected"] < 7000)
            brokers.crash(servers.rabbitmq)
            brokers.start(servers.rabbitmq)
            assert "waiting for the broker" in publisher.communicate(timeout=60)[1]
        finally:
            publisher.kill()
    assert publisher.returncode == 0
    site.assert_exact()
    service.wait_until("labels", complete=True, shortfall=0)
