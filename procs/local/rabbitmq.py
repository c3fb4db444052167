"""A private RabbitMQ on loopback."""

import os
import signal
from pathlib import Path

from procs.local.daemon import LOOPBACK, Daemon, accepts_connections, free_port, write_private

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


class RabbitMq(Daemon):
    def __init__(self, programs: Path, folder: Path, port: int, password: str, mapper: PortMapper) -> None:
        super().__init__("RabbitMQ", folder / "rabbitmq.log", signal.SIGTERM)
        self.scripts = programs / "lib/rabbitmq/sbin"
        self.home = folder / "rabbitmq"
        self.port = port
        self.password = password
        self.configuration = {
            "listeners.tcp.1": f"{LOOPBACK}:{port}",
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
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(mapper.port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONFIG_FILE": str(self.home / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(self.home / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.home / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.home / "data"),
            "RABBITMQ_LOG_BASE": str(self.home),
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
        self.home.mkdir(0o700, exist_ok=True)
        lines = [f"{name} = {value}\n" for name, value in self.configuration.items()]
        write_private(self.home / "rabbitmq.conf", "".join(lines))
        self.launch([self.scripts / "rabbitmq-server"], self.erlang_environment, cwd=self.home)

    def finish_starting(self) -> None:
        self.wait_until(lambda: accepts_connections(self.port))
