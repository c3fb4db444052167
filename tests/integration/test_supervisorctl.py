import os
import re
import socket
import stat
import subprocess
from pathlib import Path

import psutil

from tests.support.messages import TYPES
from tests.support.service import alive, supervisorctl
from tests.support.site import BIN, ROOT
from tests.support.waiting import eventually, throughout
from tests.support.workload import generate

SESSION = [
    *("status", "status artists", "status nobody", "version", "pid", "pid artists", "pid all", "pid nobody"),
    *("start artists", "stop artists", "stop artists", "status", "pid artists", "signal USR2 artists"),
    *("restart artists", "restart labels releases", "stop nobody", "start nobody", "restart nobody"),
    *(
        "signal USR2 labels",
        "signal NOPE labels",
        "signal USR2 nobody",
        "signal USR2 all",
        "restart labels:*",
    ),
    *("stop all", "status", "signal USR2 all", "start labels", "start all", "restart all", "shutdown"),
]
REAL_PROGRAM = "[program:{}]\ncommand = sh -c 'trap \"\" USR2; exec sleep 600'\nstartsecs = 0\n"
REAL_SERVER = """
[unix_http_server]
file = %(here)s/real.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
[supervisorctl]
serverurl = unix://%(here)s/real.sock
[supervisord]
childlogdir = %(here)s
"""


def shape(done):
    """Without what differs from run to run: numbers, and the order in which processes finish."""
    return done.returncode, sorted(re.sub(r"[1-9]\d*|(?<=[: ])0\d", "N", done.stdout).splitlines())


def test_output_and_exit_codes_are_those_of_a_real_supervisord(site):
    configuration = site.folder / "real.conf"
    configuration.write_text(REAL_SERVER + "".join(map(REAL_PROGRAM.format, TYPES)))
    service = site.start()
    with subprocess.Popen([BIN / "supervisord", "-n", "-s", "-c", configuration], cwd=site.folder) as real:
        try:
            eventually(lambda: supervisorctl("-c", configuration, "status").returncode == 0)
            for line in SESSION:
                theirs, ours = (
                    supervisorctl("-c", configuration, *line.split()),
                    service.supervisorctl(*line.split()),
                )
                uptime = r"uptime .*"
                for done in (theirs, ours):
                    done.stdout = re.sub(uptime, "uptime", done.stdout)
                assert shape(ours) == shape(theirs), line
        finally:
            real.terminate()
    assert service.process.wait(8) == 0


def test_a_restart_in_mid_import_touches_one_type_and_a_stopped_consumer_stays_stopped(site):
    service = site.start(POSTGRES_BATCH_SIZE=20, STUCK_CHECK_INTERVAL=0.1)
    before = {kind: service.of(kind)["pid"] for kind in TYPES}
    site.slow_down_writes(0.05)
    site.publish("artists", generate(5000, seed=1)["artists"])
    eventually(service.handled)
    assert service.supervisorctl("restart", "artists").stdout == "artists: stopped\nartists: started\n"
    assert service.of("artists")["inserted"] < 1125
    site.assert_exact()
    assert [kind for kind in TYPES if service.of(kind)["pid"] != before[kind]] == ["artists"]
    service.wait_until("artists", inserted=1125, unchanged=0, acknowledged=1125, restarts=1)

    service.supervisorctl("stop", "labels")
    assert not psutil.pid_exists(before["labels"])
    throughout(lambda: service.of("labels")["state"] == "stopped" and service.request("/health")[0] == 200, 1)


def test_a_command_that_we_do_not_serve_gets_a_clear_fault(site):
    service = site.start(DATA_TYPES="labels")
    for command in ("reread", "reload", "avail"):
        done = service.supervisorctl(*command.split())
        assert done.returncode, command
        assert "brainztableinator serves status, start" in done.stdout + done.stderr, command
    assert service.supervisorctl("tail", "labels").stdout == "labels: ERROR (no log file)\n"
    assert service.supervisorctl("clear", "labels").stdout == "labels: ERROR (failed)\n"
    assert service.of("labels")["restarts"] == 0


def test_the_socket_is_private_replaced_when_stale_and_not_stolen_when_live(site):
    path = Path(site.settings.control_socket)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    service = site.start(DATA_TYPES="labels")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with socket.create_server(("127.0.0.1", 0)) as probe:
        another_port = probe.getsockname()[1]
    assert "CONTROL_SOCKET" in site.command("run", status=2, HEALTH_PORT=another_port).stderr
    assert int(service.supervisorctl("pid").stdout) == service.process.pid
    service.stop()
    assert not path.exists()


def test_supervisord_runs_the_service_and_the_same_commands_work(site):
    command = [BIN / "supervisord", "--nodaemon", "--silent", "-c", ROOT / "supervisor.conf"]
    service = site.start(command=command, PATH=f"{BIN}:{os.defpath}")
    try:
        assert service.supervisorctl("restart", "artists").stdout == "artists: stopped\nartists: started\n"
        psutil.Process(first := int(service.supervisorctl("pid").stdout)).kill()
        eventually(lambda: service.health().get("parent", {}).get("pid") not in (None, first))
        family = service.family()
        assert service.supervisorctl("shutdown").stdout == "Shut down\n"
        assert service.process.wait(15) == 0
        assert not alive(family)
    finally:
        service.process.terminate()
