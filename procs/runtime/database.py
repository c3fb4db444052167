"""The database that the settings name."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from db.connection import Address, Database
from db.errors import DatabaseUnavailable, IncompatibleDatabase
from db.schema import require_latest
from db.search.schema import Cost
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings
from procs.runtime.units import duration_text, size_text


def new_database(settings: Settings) -> Database:
    return Database(partial(_address, settings), settings.batch_timeout)


@contextmanager
def open_database(settings: Settings, *, any_version: bool = False) -> Iterator[Database]:
    """For a command that ends with a message where the service would wait."""
    database = new_database(settings)
    try:
        if not any_version:
            require_latest(database)
        yield database
    except (DatabaseUnavailable, IncompatibleDatabase) as error:
        raise Failure(str(error)) from None
    finally:
        database.abandon()  # after Ctrl-C, a load's thread may still be using it


def announce_search(cost: Cost) -> str:
    size, time = size_text(cost.bytes), duration_text(max(cost.seconds, 1))
    return f"Building the indexes for search: expect about {size} more disk, and {time} on two cores."


def connection_parameters(settings: Settings) -> dict[str, Any]:
    if settings.database_url is not None:
        return conninfo_to_dict(settings.database_url)
    parameters = {
        "host": ",".join(server.host for server in settings.postgres_host),
        "port": ",".join(str(server.port or settings.postgres_port) for server in settings.postgres_host),
        "user": settings.secret("postgres_username"),
        "password": settings.secret("postgres_password"),
        "dbname": settings.postgres_database,
    }
    if settings.postgres_tls or settings.postgres_ca_file:
        # The libpq in psycopg's wheel does not know where this system keeps its certificates.
        trusted = settings.postgres_ca_file or os.environ.get("PGSSLROOTCERT")
        trusted = trusted or ssl.get_default_verify_paths().cafile or "system"
        parameters |= {"sslmode": "verify-full", "sslrootcert": trusted}
    return parameters


def _address(settings: Settings) -> Address:
    if settings.database_url is not None:
        return Address(connection_parameters(settings), {"connection": "check --database"})
    has_own_port = all(server.port for server in settings.postgres_host)
    where = "POSTGRES_HOST" if has_own_port else "POSTGRES_HOST and POSTGRES_PORT"
    login = f"{settings.variable('postgres_username')} and {settings.variable('postgres_password')}"
    advice = {
        "authentication failed": f"check {login}",
        "does not support SSL": "turn TLS on there, or unset POSTGRES_TLS and POSTGRES_CA_FILE",
        "certificate": "check POSTGRES_HOST and POSTGRES_CA_FILE",
        "no encryption": "the server may want TLS: set POSTGRES_TLS",
        "does not exist": "check POSTGRES_DATABASE",
        "failed to resolve": "check POSTGRES_HOST",
        "connection": settings.advice_for_silence(where),
    }
    return Address(connection_parameters(settings), advice)
