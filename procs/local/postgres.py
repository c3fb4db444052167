"""A private PostgreSQL on loopback."""

import os
import pwd
import shutil
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psycopg

from procs.errors import Failure
from procs.local.daemon import LOOPBACK, Daemon, write_private

USERNAME = DATABASE = "musicbrainz"
# `nobody` may be unable to reach the data folder by its path, but can use it as the working directory.
_HERE = "/proc/self/cwd"


class Postgres(Daemon):
    def __init__(self, programs: Path, folder: Path, port: int, password: str) -> None:
        super().__init__("PostgreSQL", folder / "postgresql.log", signal.SIGINT)
        self.bin = programs / "bin"
        self.data = folder / "postgresql"
        self.port = port
        self.password = password
        self.configuration = {"max_wal_size": "4GB"}

    @property
    def environment(self) -> dict[str, str]:
        return {
            "POSTGRES_HOST": f"{LOOPBACK}:{self.port}",
            "POSTGRES_USERNAME": USERNAME,
            "POSTGRES_PASSWORD": self.password,
            "POSTGRES_DATABASE": DATABASE,
        }

    def start(self) -> None:
        if not self.data.exists():
            self._initialize()
        configuration = {"listen_addresses": LOOPBACK, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (configuration | self.configuration).items()]
        self.launch([self.bin / "postgres", "-D", _HERE, *options], {}, cwd=self.data, **_unprivileged())
        self.wait_until(self._has_database)

    def _initialize(self) -> None:
        """Beside its final place, so that an interruption leaves no half-made database there."""
        draft = self.data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(0o700)
        write_private(draft / "password", self.password)
        if user := _unprivileged():
            for path in (draft, draft / "password"):
                os.chown(path, user["user"], user["group"])
        command = f"--pgdata={_HERE}/data --pwfile=password --username={USERNAME} --auth=scram-sha-256"
        locale = "--encoding=UTF8 --locale=C --locale-provider=builtin --builtin-locale=C.UTF-8"
        result = subprocess.run(
            [self.bin / "initdb", *command.split(), *locale.split()],
            env={},
            cwd=draft,
            capture_output=True,
            text=True,
            **user,
        )
        if result.returncode:
            raise Failure(f"Could not create a database in {draft}:\n{result.stderr}")
        (draft / "data").rename(self.data)
        shutil.rmtree(draft)

    def _has_database(self) -> bool:
        login = f"host={LOOPBACK} port={self.port} user={USERNAME} dbname=postgres sslmode=disable"
        try:
            with psycopg.connect(login, password=self.password, autocommit=True, connect_timeout=2) as server:
                if not server.execute("SELECT 1 FROM pg_database WHERE datname = %s", [DATABASE]).fetchall():
                    server.execute(f"CREATE DATABASE {DATABASE}")
        except psycopg.OperationalError as error:
            if "authentication failed" in str(error):
                raise Failure(f"The database in {self.data} refuses the password saved beside it.") from None
            return False
        return True


def _unprivileged() -> Mapping[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
