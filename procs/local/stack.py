"""The private servers and the service on them: what `local` and `demo` run."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from procs.local.daemon import Daemon, free_port
from procs.local.install import installed_servers
from procs.local.keeper import Keeper
from procs.local.postgres import sized_for
from procs.local.servers import FolderInUse, Servers
from procs.parent.listeners import listen_for_control, listen_for_http
from procs.parent.web.client import ServiceUnreachable, fetch_progress
from procs.runtime.errors import UsageError
from procs.runtime.resources import usable_memory
from procs.runtime.settings import LOCAL_FOLDER_VARIABLE, Settings, load_settings

_OTHER_RUN_SECONDS = 60


class Stack:
    def __init__(self, servers: Servers, keeper: Keeper | None, announce: Callable[[str], None]) -> None:
        self.servers = servers
        self.is_borrowed = keeper is None  # an earlier `local` runs the servers
        self.service = Daemon("The service", servers.folder / "service.log", signal.SIGTERM)
        self._keeper = keeper
        self._announce = announce
        self._environment = os.environ | servers.environment | {LOCAL_FOLDER_VARIABLE: str(servers.folder)}
        self.settings: Settings = load_settings(self._environment)

    def start_service(self) -> None:
        assert self._keeper
        if self.servers.rabbitmq.process is None:
            self._announce("Starting RabbitMQ")
            self.servers.rabbitmq.start()
        self._keeper.servers.append(self.servers.rabbitmq)
        self.service.launch([sys.executable, "-P", "-m", "procs.cli", "run"], self._environment)
        self.service.wait_until(self._has_started)

    def wait_for_end(self) -> None:
        """Until a signal, or the service's end after `supervisorctl shutdown`. Any other is a Failure."""
        while not self.service.process:
            signal.pause()
        if self.service.process.wait():
            self.service.require_running()

    def _has_started(self) -> bool:
        with suppress(ServiceUnreachable):
            return bool(fetch_progress(self.settings.health_url)["status"] != "starting")
        return False


@contextmanager
def running_stack(
    folder: Path,
    announce: Callable[[str], None],
    *,
    port: int | None = None,
    will_serve: bool = True,
    starts_broker: bool = True,
    may_borrow: bool = False,
) -> Iterator[Stack]:
    """Call `forget_other_servers` first."""
    settings = load_settings(with_database=False)
    programs = installed_servers(announce)
    servers = Servers(programs, folder, starts_broker=starts_broker)
    servers.postgres.defaults |= sized_for(usable_memory())

    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(servers.claimed())
        except FolderInUse:
            if not may_borrow:
                raise
            announce(f"Using the database that is already being served from {folder}")
            yield Stack(_once_started(programs, folder), None, announce)
            return
        if will_serve:
            _require_free_sockets(settings)
        if port:
            if free_port(port) != port:
                raise UsageError(f"The port {port} is taken, or needs root: choose another with --port.")
            servers.postgres.port = port
        announce("Starting PostgreSQL and RabbitMQ" if starts_broker else "Starting PostgreSQL")
        cleanup.enter_context(servers.started())
        keeper = Keeper(announce)
        keeper.servers.append(servers.postgres)
        stack = Stack(servers, keeper, announce)
        cleanup.callback(stack.service.stop)
        cleanup.callback(keeper.release)
        yield stack


def _once_started(programs: Path, folder: Path) -> Servers:
    """The other run may have only just begun."""
    deadline = time.monotonic() + _OTHER_RUN_SECONDS
    while not (servers := Servers(programs, folder)).postgres.is_ready() and time.monotonic() < deadline:
        time.sleep(0.2)
    return servers


def _require_free_sockets(settings: Settings) -> None:
    """Now, and not after the servers have taken their time to start."""
    with listen_for_http(settings), listen_for_control(Path(settings.control_socket)):
        pass
