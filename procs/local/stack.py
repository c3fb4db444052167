"""The service on private servers: what `local` and `demo` run."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from procs.local.daemon import Daemon
from procs.local.install import installed_servers
from procs.local.servers import Servers
from procs.parent.listeners import listen_for_control, listen_for_http
from procs.progress_client import ServiceUnreachable, fetch_progress
from procs.settings import Settings, load_settings

# Whatever points at other servers, or would leave a queue unread.
_FOREIGN = re.compile(r"PG.*|RABBITMQ_.*|DATA_TYPES|POSTGRES_(HOST|PORT|USERNAME|PASSWORD|TLS|CA)(_FILE)?")


@dataclass
class Stack:
    servers: Servers
    service: Daemon
    settings: Settings

    def require_running(self) -> None:
        for daemon in (self.service, self.servers.postgres, self.servers.rabbitmq):
            daemon.require_running()

    def progress(self) -> dict[str, Any] | None:
        self.require_running()
        try:
            return fetch_progress(self.settings.health_url)
        except ServiceUnreachable:
            return None


@contextmanager
def running_stack(
    folder: Path, overrides: Mapping[str, str], announce: Callable[[str], None]
) -> Iterator[Stack]:
    for name in list(filter(_FOREIGN.fullmatch, os.environ)):
        del os.environ[name]
    os.environ.update({"STARTUP_DELAY": "0", **overrides})
    _require_free_sockets(load_settings(with_database=False))

    servers = Servers(installed_servers(announce), folder)
    servers.postgres.configuration["shared_buffers"] = f"{min(psutil.virtual_memory().total >> 23, 4096)}MB"
    announce("Starting PostgreSQL and RabbitMQ")
    with servers:
        environment = os.environ | servers.environment
        service = Daemon("The service", folder / "service.log", signal.SIGTERM)
        try:
            service.launch([sys.executable, "-P", "-m", "procs.cli", "run"], environment)
            stack = Stack(servers, service, load_settings(environment))
            service.wait_until(stack.progress)
            yield stack
        finally:
            service.stop()


def _require_free_sockets(settings: Settings) -> None:
    """Now, and not after the servers have taken their time to start."""
    with listen_for_http(settings), listen_for_control(Path(settings.control_socket)):
        pass
