"""A background program that logs to a file and cannot outlive us."""

import ctypes
import os
import random
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from procs.runtime.errors import Failure
from procs.runtime.signals import signals_deferred

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 600  # recovery after a crash in a large import takes minutes
STOP_SECONDS = 60
_prctl = ctypes.CDLL(None).prctl
_handed_out: set[int] = set()


class Daemon:
    """The kernel ties its life to the thread that starts it."""

    def __init__(self, name: str, log_file: Path, stop_signal: signal.Signals) -> None:
        self.name = name
        self.log_file = log_file
        self.process: subprocess.Popen[bytes] | None = None
        self._stop_signal = stop_signal

    def launch(self, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any) -> None:
        with self.log_file.open("ab") as log, signals_deferred():  # or nobody would know what to stop
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only us, and we stop things in order
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, self._stop_signal),
                **options,
            )

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            self.require_running()
            if time.monotonic() > deadline:
                raise Failure(f"{self.name} did not start in {_START_SECONDS} s: see {self.log_file}")
            time.sleep(0.02)

    def cause_of_end(self) -> str | None:
        status = self.process.poll() if self.process else None
        if status is None:
            return None
        return f"killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def require_running(self) -> None:
        if self.process is None or self.process.poll() is not None:
            last_lines = self.log_file.read_bytes()[-1500:].decode(errors="replace").splitlines()[-8:]
            raise Failure("\n  ".join([f"{self.name} has stopped. {self.log_file} ends with:", *last_lines]))

    def family(self) -> list[psutil.Process]:
        if self.process and self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self.process.pid)
                return [leader, *leader.children(recursive=True)]
        return []

    def stop(self, patience: float = STOP_SECONDS) -> None:
        """Ask, then kill. With no patience, this is a crash."""
        family = self.family()
        if self.process and patience:
            self.process.send_signal(self._stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
        for member in [*family, *self.family()]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        if self.process:
            self.process.wait()


class Server(Daemon, ABC):
    @abstractmethod
    def begin_starting(self) -> None:
        """Launch it, and return at once."""

    @abstractmethod
    def finish_starting(self) -> None:
        """Return when it takes connections."""

    def start(self) -> None:
        self.begin_starting()
        self.finish_starting()


def has_ended(process: psutil.Process, seconds: float) -> bool:
    """Waits for one that is not our child, and that nobody may reap."""
    deadline = time.monotonic() + seconds
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


def free_port(preferred: int = 0) -> int:
    """Below the range that outgoing connections use, so that none takes it while its server restarts."""
    port = preferred
    while not port or not _is_free(port):
        port = random.SystemRandom().choice(list(set(range(15000, 32000)) - _handed_out))
    _handed_out.add(port)
    return port


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def write_private(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".new")
    with open(draft, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((LOOPBACK, port)):
        return True
    return False
