"""Both private servers, in one data folder that remembers their ports and passwords."""

import fcntl
import json
import secrets
import shlex
from contextlib import ExitStack
from pathlib import Path

from procs.errors import Failure
from procs.local.daemon import LOOPBACK, free_port, write_private
from procs.local.postgres import DATABASE, USERNAME, Postgres
from procs.local.rabbitmq import PortMapper, RabbitMq


class Servers:
    """A context manager. The servers' `configuration` may be changed before it is entered."""

    def __init__(self, programs: Path, folder: Path) -> None:
        self.folder = folder
        self._memory = folder / "servers.json"
        self._stack = ExitStack()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        saved = json.loads(self._memory.read_text(encoding="utf-8")) if self._memory.exists() else {}
        self._logins = {
            name: (free_port(port), password or secrets.token_hex(16))
            for name in ("postgresql", "rabbitmq")
            for port, password in [saved.get(name, (None, None))]
        }
        self.port_mapper = PortMapper(programs, folder)
        self.postgres = Postgres(programs, folder, *self._logins["postgresql"])
        self.rabbitmq = RabbitMq(programs, folder, *self._logins["rabbitmq"], self.port_mapper)

    @property
    def environment(self) -> dict[str, str]:
        return self.postgres.environment | self.rabbitmq.environment

    @property
    def psql_command(self) -> str:
        """Names a password file, so that no password is ever printed."""
        login = ["-h", LOOPBACK, "-p", str(self.postgres.port), "-U", USERNAME, DATABASE]
        psql = shlex.join([str(self.postgres.bin / "psql"), *login])
        return f"PGPASSFILE={shlex.quote(str(self.folder / 'pgpass'))} {psql}"

    def __enter__(self) -> "Servers":
        with ExitStack() as stack:
            try:
                fcntl.flock(
                    stack.enter_context((self.folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
            except BlockingIOError:
                raise Failure(f"{self.folder} is in use: stop the other run, or use --data-dir.") from None
            self._write_logins()
            for daemon in (self.port_mapper, self.rabbitmq, self.postgres):
                stack.callback(daemon.stop)
            self.port_mapper.start()
            self.rabbitmq.begin_starting()
            self.postgres.start()
            self.rabbitmq.finish_starting()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self._stack.close()

    def _write_logins(self) -> None:
        write_private(self._memory, json.dumps(self._logins))
        write_private(self.folder / "pgpass", f"{LOOPBACK}:*:*:{USERNAME}:{self.postgres.password}\n")
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items()]
        write_private(self.folder / "settings.sh", "".join(exports))
