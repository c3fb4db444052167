"""A private PostgreSQL on loopback."""

import os
import pwd
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

from procs.local.daemon import LOOPBACK, Server, write_private
from procs.runtime.errors import Failure

USERNAME = DATABASE = "musicbrainz"
_OF_INITDB = re.compile(rb"^(shared_buffers = 128MB|max_wal_size = 1GB)\b", re.MULTILINE)


def sized_for(memory: int) -> dict[str, str]:
    megabytes = memory // 2**20
    return {
        "shared_buffers": f"{min(max(megabytes // 4, 16), 8192)}MB",
        "effective_cache_size": f"{megabytes // 2}MB",
        "maintenance_work_mem": f"{min(max(megabytes // 32, 16), 1024)}MB",
    }


class Postgres(Server):
    def __init__(self, programs: Path, folder: Path, port: int, password: str) -> None:
        super().__init__("PostgreSQL", folder / "postgresql.log", signal.SIGINT)
        self.bin = programs / "bin"
        self.data = folder / "postgresql"
        self.port = port
        self.password = password
        self.defaults = {"max_wal_size": "4GB"}  # postgresql.conf and ALTER SYSTEM override these
        self.configuration: dict[str, str] = {}  # and nothing overrides these

    @property
    def environment(self) -> dict[str, str]:
        return {
            "POSTGRES_HOST": f"{LOOPBACK}:{self.port}",
            "POSTGRES_USERNAME": USERNAME,
            "POSTGRES_PASSWORD": self.password,
            "POSTGRES_DATABASE": DATABASE,
        }

    def begin_starting(self) -> None:
        if not self.data.exists():
            self._initialize()
        self._write_defaults()
        configuration = {"listen_addresses": LOOPBACK, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (configuration | self.configuration).items()]
        with _unprivileged_access(self.data) as (data, access):
            self.launch([self.bin / "postgres", "-D", data, *options], {}, **access)

    def finish_starting(self) -> None:
        self.wait_until(self._create_database)

    def is_ready(self) -> bool:
        """For a server that another process is starting."""
        with suppress(psycopg.OperationalError), self._connect(DATABASE):
            return True
        return False

    def _write_defaults(self) -> None:
        """They are included first, and the two lines by which initdb would override them are taken out."""
        own = self.data / "brainztableinator.conf"
        lines = [f"{name} = '{value}'\n" for name, value in self.defaults.items()]
        own.write_text("# Written at each start. Use ALTER SYSTEM or postgresql.conf.\n" + "".join(lines))
        own.chmod(0o644)
        main, include = self.data / "postgresql.conf", f"include_if_exists = '{own.name}'\n".encode()
        if include not in (content := main.read_bytes()):
            main.write_bytes(include + _OF_INITDB.sub(rb"#\g<0>", content))

    def _initialize(self) -> None:
        """Beside its final place, so that an interruption leaves no half-made database there."""
        draft = self.data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(0o700)
        write_private(draft / "password", self.password)
        login = f"--username={USERNAME} --pwfile=password --auth=scram-sha-256"
        locale = "--encoding=UTF8 --locale=C --locale-provider=builtin --builtin-locale=C.UTF-8"
        with _unprivileged_access(draft) as (folder, access):
            for path in (draft, draft / "password"):
                os.chown(path, access.get("user", -1), access.get("group", -1))
            command = [str(self.bin / "initdb"), f"{folder}/data", *login.split(), *locale.split()]
            result = subprocess.run(command, env={}, capture_output=True, text=True, **access)
        if result.returncode:
            raise Failure(f"Could not create a database in {draft}:\n{result.stderr}")
        (draft / "data").rename(self.data)
        shutil.rmtree(draft)

    def _connect(self, database: str) -> psycopg.Connection[Any]:
        login = f"host={LOOPBACK} port={self.port} user={USERNAME} dbname={database} sslmode=disable"
        return psycopg.connect(login, password=self.password, autocommit=True, connect_timeout=2)

    def _create_database(self) -> bool:
        try:
            with self._connect("postgres") as server:
                if not server.execute("SELECT 1 FROM pg_database WHERE datname = %s", [DATABASE]).fetchall():
                    server.execute(f"CREATE DATABASE {DATABASE}")
        except psycopg.OperationalError as error:
            if "authentication failed" in str(error):
                raise Failure(f"The database in {self.data} refuses the password saved beside it.") from None
            return False
        return True


@contextmanager
def _unprivileged_access(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """A path to the folder, and the options for a subprocess that uses it.

    PostgreSQL refuses to run as root, so there it runs as `nobody`. That user may be unable to reach the
    folder by its name, but can through a descriptor that we open.
    """
    if os.geteuid():
        yield str(folder), {"cwd": folder}
        return
    nobody, descriptor = pwd.getpwnam("nobody"), os.open(folder, os.O_PATH)
    try:
        user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        yield f"/proc/self/fd/{descriptor}", {"cwd": folder, "pass_fds": [descriptor], **user}
    finally:
        os.close(descriptor)
