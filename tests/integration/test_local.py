"""`local` and `demo`, with servers of their own."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from procs.local.daemon import free_port
from tests.support.messages import encode, record
from tests.support.needs import real_records
from tests.support.service import alive, supervisorctl
from tests.support.site import BIN, ROOT
from tests.support.waiting import eventually

TABLES = ("artists", "labels", "release_groups", "releases", "relationships", "external_links")


@pytest.fixture
def local(tmp_path, programs):
    @contextmanager
    def running(*arguments):
        port = free_port()
        environment = os.environ | {"HEALTH_PORT": str(port), "CONTROL_SOCKET": f"/tmp/local-{port}.sock"}
        command = [BIN / "brainztableinator", "local", "--data-dir", tmp_path / "däta folder", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment | {"POSTGRES_HOST": "elsewhere"}, **pipes) as process:
            try:
                yield process
            finally:
                process.terminate()

    return running


def serving(process):
    """A function that runs SQL with the psql command that was printed."""
    lines = iter(process.stderr.readline, "")
    psql = next(line.removeprefix("Connect") for line in lines if line.startswith("Connect")).strip()
    next(line for line in lines if line.startswith("Serving"))
    return lambda query: subprocess.check_output(
        f"{psql} -At", shell=True, input=query, text=True
    ).splitlines()


def test_the_real_records_give_the_known_counts_and_a_second_run_changes_no_row(local):
    versions = "".join(f"SELECT ctid, xmin FROM musicbrainz.{table} ORDER BY 1;" for table in TABLES)
    with local(real_records() / "messages") as process:
        sql = serving(process)
        counts = sql("".join(f"SELECT count(*) FROM musicbrainz.{table};" for table in TABLES))
        assert counts == ["123", "218", "755", "214", "663", "577"]
        before, family = sql(versions), psutil.Process(process.pid).children(recursive=True)
        listeners = [
            each for member in family for each in member.net_connections() if each.status == "LISTEN"
        ]
        assert {each.laddr.ip for each in listeners} - {"::1"} == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), alive(family)) == (0, [])

    with local(real_records() / "dump") as process:
        sql = serving(process)
        assert sql(versions) == before
        queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/first-query.md").read_text(), re.DOTALL)
        assert len(queries) >= 3
        assert all(map(sql, queries))
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        eventually(lambda: not alive(family))


def test_once_exits_with_1_if_a_record_was_refused(local, tmp_path):
    (tmp_path / "labels.jsonl").write_bytes(encode(record(1)) + b"\n" + encode(record(2, area="\0")))
    with local("--once", "--json", tmp_path / "labels.jsonl") as process:
        output, report = process.communicate()
    assert (process.returncode, json.loads(output)["totals"]["inserted"]) == (1, 1)
    assert "area: holds \\u0000" in report


def test_a_shutdown_by_supervisorctl_is_a_clean_end(local):
    with local() as process:
        serving(process)
        socket = psutil.Process(process.pid).environ()["CONTROL_SOCKET"]
        supervisorctl("-c", ROOT / "supervisor.conf", "-s", f"unix://{socket}", "shutdown")
        assert process.wait(60) == 0


def test_the_demo_ends_with_counts_and_an_answer_and_leaves_nothing(programs):
    with TemporaryDirectory() as folder:
        environment = os.environ | {"TMPDIR": folder}
        output = subprocess.check_output([BIN / "brainztableinator", "demo"], env=environment, text=True)
        assert list(Path(folder).iterdir()) == []
    assert re.search(r"relationships +20\n", output)
    assert re.search(r"Blackbird +flute +1994 +2001", output)
