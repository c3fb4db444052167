"""`local` and `demo`, with servers of their own."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from procs.local.daemon import Daemon, free_port
from tests.support.dump_server import DumpServer
from tests.support.dumps import write_dump
from tests.support.local import Local
from tests.support.messages import encode, record, records
from tests.support.needs import real_records
from tests.support.service import alive, supervisorctl
from tests.support.site import BIN, ROOT
from tests.support.waiting import eventually

TABLES = (
    "artists",
    "labels",
    "release_groups",
    "releases",
    "relationships",
    "external_links WHERE entity_type <> 'recording'",
)
COUNTS = "".join(f"SELECT count(*) FROM musicbrainz.{table};" for table in TABLES)


@pytest.fixture
def local(tmp_path, programs):
    return Local(tmp_path / "Bob's däta folder")


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def names_in_family(process):
    """Its members come and go, as PostgreSQL's sessions do."""
    names = set()
    for member in family_of(process):
        with suppress(psutil.NoSuchProcess):
            names.add(member.name())
    return names


def test_it_serves_the_real_records_outlives_its_database_and_starts_again_after_a_kill(local):
    with local.running(real_records() / "messages", program=["nohup", BIN / "brainztableinator"]) as process:
        local.wait_for_line(process, "Serving")
        process.send_signal(signal.SIGHUP)
        assert local.sql(COUNTS) == ["123", "218", "755", "214", "663", "577"]
        pids = {member.pid for member in family_of(process)}
        listeners = [
            each for each in psutil.net_connections() if each.pid in pids and each.status == "LISTEN"
        ]
        assert {each.laddr.ip for each in listeners} - {"::1"} == {"127.0.0.1"}

        with local.running(real_records() / "dump") as second:
            assert second.wait(60) == 0
        assert local.sql(COUNTS)[-1] == "545"
        assert int(local.sql("SELECT count(*) FROM musicbrainz.tracks")[0]) > 500

        next(each for each in psutil.Process(process.pid).children() if each.name() == "postgres").kill()
        assert "killed by signal 9" in local.wait_for_line(process, "PostgreSQL has stopped")
        local.wait_for_line(process, "PostgreSQL is up again")
        assert local.command("publish", real_records() / "messages/labels.jsonl", "--wait").returncode == 0
        killed = family_of(process)
        process.kill()

    with local.running() as process:
        local.wait_for_line(process, "Serving")
        assert (alive(killed), local.sql(COUNTS)[0]) == ([], "123")
        assert "Nirvana" in local.command("search", "nirvna").stdout
        family = family_of(process)
        control = local.environment["CONTROL_SOCKET"]
        supervisorctl("-c", ROOT / "supervisor.conf", "-s", f"unix://{control}", "shutdown")
        assert (process.wait(60), alive(family)) == (0, [])
    assert "start `brainztableinator local`" in local.command("verify").stderr


def test_ctrl_c_while_rabbitmq_starts_ends_it_at_once(local):
    with local.running() as process:
        eventually(lambda: "beam.smp" in names_in_family(process))
        eventually(lambda: (local.folder / "postgresql").exists())
        family = family_of(process)
        process.send_signal(signal.SIGINT)
        assert (process.wait(15), alive(family)) == (0, [])


def test_ctrl_c_in_mid_launch_leaves_a_server_that_can_be_stopped(tmp_path, monkeypatch):
    def start_and_be_interrupted(*arguments, start=subprocess.Popen, **options):
        process = start(*arguments, **options)
        signal.raise_signal(signal.SIGINT)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_be_interrupted)
    daemon = Daemon("sleep", tmp_path / "log", signal.SIGTERM)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            daemon.launch(["sleep", "60"], os.environ)
    finally:
        signal.signal(signal.SIGINT, usual)
        daemon.stop()
    assert daemon.cause_of_end() == "killed by signal 15"


def test_once_exits_with_1_if_a_record_was_refused(local, tmp_path):
    (tmp_path / "labels.jsonl").write_bytes(encode(record(1)) + b"\n" + encode(record(2, area="\0")))
    with local.running("--once", "--json", tmp_path / "labels.jsonl") as process:
        output, report = process.communicate()
    result = json.loads(output)
    assert (process.returncode, result["totals"]["inserted"], result["records"]) == (1, 1, {"labels": 1})
    assert "area: holds \\u0000" in report


def test_sync_keeps_a_private_mirror_current(local, tmp_path):
    with closing(DumpServer(tmp_path)) as server:
        write_dump(server.full / "20270102-001001", {"labels": records(3)})
        (server.full / "LATEST").write_text("20270102-001001")
        with local.running("--sync", "--type", "labels", **server.environment) as process:
            local.wait_for_line(process, "Keeping")
            local.page.wait_until("labels", dump="20270102-001001")
            assert local.sql("SELECT count(*) FROM musicbrainz.labels") == ["3"]
            process.terminate()
            assert process.wait(30) == 0


def test_it_serves_the_database_alone_on_its_port_with_search_and_the_users_settings(local):
    port, settings = free_port(), "SHOW port; SHOW shared_buffers; SHOW max_wal_size"
    with local.running("--database-only", "--search", "--port", str(port)) as process:
        local.wait_for_line(process, "Serving")
        assert not {"beam.smp", "epmd"} & names_in_family(process)
        shown_port, buffers, wal = local.sql(settings)
        assert (shown_port, wal, buffers == "128MB") == (str(port), "4GB", False)
        assert local.command("search", "x").stderr == "Nothing was found.\n"
        assert local.command("migrate", "--no-search").returncode == 0
        local.sql("ALTER SYSTEM SET shared_buffers = '48MB'")
    with (local.folder / "postgresql/postgresql.conf").open("a") as file:
        file.write("max_wal_size = 1GB\n")
    with local.running("--database-only") as process:
        local.wait_for_line(process, "Serving")
        assert local.sql(settings) == [str(port), "48MB", "1GB"]
        assert "Search is off" in local.command("search", "x").stderr
        process.terminate()
        assert process.wait(30) == 0
    with socket.create_server(("127.0.0.1", port)), local.running("--port", str(port)) as process:
        assert "is taken" in process.stderr.read()


def test_a_folder_that_cannot_be_written_is_named_with_the_cure(programs):
    with Local(Path("/proc/nowhere")).running() as process:
        assert "Cannot keep data in /proc/nowhere" in process.stderr.read()


def test_the_demo_ends_with_a_discography_a_track_list_and_a_search_and_leaves_nothing(programs):
    with TemporaryDirectory() as folder:
        environment = os.environ | {"TMPDIR": folder}
        output = subprocess.check_output([BIN / "brainztableinator", "demo"], env=environment, text=True)
        assert list(Path(folder).iterdir()) == []
    assert re.search(r"Blackbird +flute +1994 +2001", output)
    assert re.search(r"1996-03-21 +First Light.*\n1999-09 +Hedgerow", output)
    assert re.search(r"3 +Crumbs +The Dawn Chorus +1:37", output)
    assert re.search(r"dwan chorus first ligh.*\n.*\nrelease-group +First Light +The Dawn Chorus", output)
