"""A private RabbitMQ on loopback."""

import os
import re
import shutil
import signal
from pathlib import Path

from procs.local.daemon import (
    LOOPBACK,
    STOP_SECONDS,
    Daemon,
    Server,
    accepts_connections,
    free_port,
    write_private,
)

USERNAME = "musicbrainz"


class PortMapper(Daemon):
    """Erlang's epmd. Left to itself, RabbitMQ starts one that listens everywhere and never ends."""

    def __init__(self, programs: Path, folder: Path) -> None:
        super().__init__("epmd", folder / "epmd.log", signal.SIGKILL)
        self._program = programs / "bin/epmd"
        self.port = free_port()

    def start(self) -> None:
        self.launch([self._program, "-address", LOOPBACK, "-port", str(self.port)], {})
        self.wait_until(lambda: accepts_connections(self.port))


class RabbitMq(Server):
    def __init__(self, programs: Path, folder: Path, port: int, password: str, mapper: PortMapper) -> None:
        super().__init__("RabbitMQ", folder / "rabbitmq.log", signal.SIGTERM)
        self.scripts = programs / "lib/rabbitmq/sbin"
        self.home = folder / "rabbitmq"
        self.port = port
        self.password = password
        self._mapper = mapper
        self._has_started = self._is_new = False
        # RabbitMQ puts its paths into Erlang terms unquoted, so an odd one is reached by another name.
        home = self.home if re.fullmatch(r"[\w /.-]+", str(self.home)) else Path("/proc/self/cwd")
        self.configuration = {
            "distribution.listener.interface": LOOPBACK,
            "default_user": USERNAME,
            "default_pass": password,
            "max_message_size": str(128 * 2**20),
            "log.console": "true",
            "log.console.use_colors": "off",
            "log.file": "false",
        }
        self.erlang_environment = {
            "PATH": f"{programs / 'bin'}:{os.defpath}",
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(mapper.port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(home / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home),
            "RUNNING_UNDER_SYSTEMD": "true",  # the script then becomes the server, so signals reach it
        }

    @property
    def environment(self) -> dict[str, str]:
        return {
            "RABBITMQ_HOST": LOOPBACK,
            "RABBITMQ_PORT": str(self.port),
            "RABBITMQ_USERNAME": USERNAME,
            "RABBITMQ_PASSWORD": self.password,
        }

    def begin_starting(self) -> None:
        if not accepts_connections(self._mapper.port):
            self._mapper.start()
        self._has_started, self._is_new = False, not self.home.exists()
        self.home.mkdir(0o700, exist_ok=True)
        configuration = {"listeners.tcp.1": f"{LOOPBACK}:{self.port}", **self.configuration}
        lines = [f"{name} = {value}\n" for name, value in configuration.items()]
        write_private(self.home / "rabbitmq.conf", "".join(lines))
        self.launch([self.scripts / "rabbitmq-server"], self.erlang_environment, cwd=self.home)

    def finish_starting(self) -> None:
        self.wait_until(lambda: accepts_connections(self.port))
        self._has_started, self._is_new = True, False

    def stop(self, patience: float = STOP_SECONDS) -> None:
        """While it starts, it ignores its signal, and has no message in hand that a kill could lose."""
        super().stop(patience if self._has_started else 0)
        if self._is_new:
            shutil.rmtree(self.home, ignore_errors=True)  # half made, it might never start
