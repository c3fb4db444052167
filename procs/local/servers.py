"""Both private servers, in one data folder that remembers their ports and passwords."""

import fcntl
import json
import secrets
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from procs.local.daemon import LOOPBACK, free_port, has_ended, write_private
from procs.local.postgres import DATABASE, USERNAME, Postgres
from procs.local.rabbitmq import PortMapper, RabbitMq
from procs.runtime.errors import Failure
from procs.runtime.settings import LOCAL_FOLDER_VARIABLE

_LEFTOVER_SECONDS = {"postgres": 60, "beam.smp": 10}  # RabbitMQ ignores its signal while it starts


class FolderInUse(Failure):
    pass


class Login(NamedTuple):
    port: int
    password: str


class Servers:
    """A context manager. The servers' `configuration` may be changed before it is entered."""

    def __init__(self, programs: Path, folder: Path, *, starts_broker: bool = True) -> None:
        self.folder = folder
        self._starts_broker = starts_broker
        self._memory = folder / "servers.json"
        self._stack = ExitStack()
        self.port_mapper = PortMapper(programs, folder)
        self.postgres = Postgres(programs, folder, *self._saved_login("postgresql"))
        self.rabbitmq = RabbitMq(programs, folder, *self._saved_login("rabbitmq"), self.port_mapper)

    @property
    def environment(self) -> dict[str, str]:
        return self.postgres.environment | self.rabbitmq.environment

    @property
    def psql_command(self) -> str:
        """Names a password file, so that no password is ever printed."""
        login = ["-h", LOOPBACK, "-p", str(self.postgres.port), "-U", USERNAME, "-d", DATABASE]
        psql = shlex.join([str(self.postgres.bin / "psql"), *login])
        return f"PGPASSFILE={shlex.quote(str(self.folder / 'pgpass'))} {psql}"

    def __enter__(self) -> Servers:
        with ExitStack() as stack:
            stack.enter_context(self.claimed())
            stack.enter_context(self.started())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self._stack.close()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Raises FolderInUse if another run has the folder."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                lock = stack.enter_context((self.folder / "lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUse(
                    f"{self.folder} is in use: stop the other run, or use --data-dir."
                ) from None
            except OSError as error:
                raise Failure(
                    f"Cannot keep data in {self.folder}: {error.strerror}. Use --data-dir."
                ) from None
            self._outwait_leftovers()
            yield

    @contextmanager
    def started(self) -> Iterator[None]:
        self.postgres.port = free_port(self.postgres.port)
        self.rabbitmq.port = free_port(self.rabbitmq.port)
        self._write_logins()
        with ExitStack() as stack:
            for daemon in (self.port_mapper, self.rabbitmq, self.postgres):
                stack.callback(daemon.stop)
            if self._starts_broker:
                self.rabbitmq.begin_starting()
            self.postgres.start()
            if self._starts_broker:
                self.rabbitmq.finish_starting()
            yield

    def _saved_login(self, name: str) -> Login:
        with suppress(OSError):
            return Login(*json.loads(self._memory.read_text(encoding="utf-8"))[name])
        return Login(0, secrets.token_hex(16))

    def _outwait_leftovers(self) -> None:
        """The servers of a run that was killed have been told to stop, and may still be doing so."""
        homes = {str(each.resolve()) for each in (self.postgres.data, self.rabbitmq.home)}
        for process in psutil.process_iter(["name", "cwd"]):
            if process.info["name"] in _LEFTOVER_SECONDS and process.info["cwd"] in homes:
                with suppress(psutil.NoSuchProcess):
                    if not has_ended(process, _LEFTOVER_SECONDS[process.info["name"]]):
                        process.kill()
                        has_ended(process, 5)

    def _write_logins(self) -> None:
        logins = {
            "postgresql": Login(self.postgres.port, self.postgres.password),
            "rabbitmq": Login(self.rabbitmq.port, self.rabbitmq.password),
        }
        write_private(self._memory, json.dumps(logins))
        write_private(self.folder / "pgpass", f"{LOOPBACK}:*:*:{USERNAME}:{self.postgres.password}\n")
        variables = self.environment | {LOCAL_FOLDER_VARIABLE: str(self.folder)}
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        write_private(self.folder / "settings.sh", "".join(exports))
