"""The installed command, running, and seen only from outside."""

import json
import signal
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from tests.support.waiting import eventually

_CONFIGURATION = Path(__file__).parents[2] / "supervisor.conf"


class Client:
    """Of the HTTP interface."""

    def __init__(self, port):
        self.port = port

    def request(self, path, method="GET"):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def health(self):
        return self._document("/health")

    def progress(self):
        return self._document("/progress")

    def of(self, kind):
        return eventually(self.progress)["types"][kind]

    def handled(self):
        return sum(self.health().get("message_counts", {}).values())

    def wait_until(self, kind, seconds=30, **wanted):
        try:
            return eventually(lambda: wanted.items() <= (entry := self.of(kind)).items() and entry, seconds)
        except AssertionError:
            raise AssertionError(f"{kind} did not reach {wanted}: {self.of(kind)}") from None

    def wait_for_reason(self, kind, text, seconds=30):
        eventually(lambda: text in (self.of(kind)["reason"] or ""), seconds)
        assert self.request("/health")[0] == 503

    def _document(self, path):
        with suppress(OSError, HTTPException):
            return json.loads(self.request(path)[1])
        return {}


class Service(Client):
    def __init__(self, command, environment, log_file, popen=subprocess.Popen):
        super().__init__(int(environment["HEALTH_PORT"]))
        self.socket = environment["CONTROL_SOCKET"]
        self.log_file = log_file
        with log_file.open("ab") as log:
            self.process = popen(command, env=environment, stdout=log, stderr=log, cwd=log_file.parent)

    def wait_for(self, status, seconds=30):
        def reached():
            assert self.process.poll() is None, self.log_file.read_text()
            return (health := self.health()).get("status") == status and health

        return eventually(reached, seconds)

    def signal_consumer(self, kind, number):
        pid = eventually(lambda: self.of(kind)["pid"])
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).send_signal(number)
        return pid

    def supervisorctl(self, *arguments):
        return supervisorctl("-c", _CONFIGURATION, "-s", f"unix://{self.socket}", *arguments)

    def events(self, containing=""):
        lines = self.log_file.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if containing in event["event"]]

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(8)

    def kill(self):
        self.process.kill()
        self.process.wait()


def supervisorctl(*arguments):
    command = [Path(sys.executable).with_name("supervisorctl"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, stdin=subprocess.DEVNULL)


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))
