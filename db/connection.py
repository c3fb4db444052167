"""A connection that opens on demand, and the transaction that every write runs in."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.adapt import Dumper
from psycopg.types.string import TextLoader

from db.data_types import SCHEMA, DataType
from db.errors import as_unavailable

Connection = psycopg.Connection[tuple[Any, ...]]

CONNECT_TIMEOUT = 4
LINKS = f"{SCHEMA}.external_links"
RELATIONSHIPS = f"{SCHEMA}.relationships"
IMPORTS = f"{SCHEMA}.ingest_imports"
SIGHTINGS = f"{SCHEMA}.ingest_sightings"


class _Utf8Dumper(Dumper):
    """Sends bytes as the text they are, so a message is never decoded only to be encoded again."""

    def dump(self, obj: bytes) -> bytes:
        return obj


def tables_of(data_type: DataType) -> list[str]:
    return [data_type.table, LINKS, RELATIONSHIPS, IMPORTS, SIGHTINGS]


def one_value(connection: Connection, query: str, parameters: Sequence[Any] | dict[str, Any] = ()) -> Any:
    [(value,)] = connection.execute(query, parameters or None).fetchall()
    return value


class Database:
    """Used by one thread at a time, but for `cancelling`."""

    def __init__(self, parameters: dict[str, Any], timeout: float) -> None:
        self._parameters = parameters
        self._timeout = timeout
        self._abandoned_ms = round((timeout + 2) * 1000)
        self._connection: Connection | None = None

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Any psycopg error that leaves this block is the database's fault, and drops the connection."""
        try:
            if not self._connection:
                self._connection = self._connect()
                self._end_abandoned_copies(self._connection)
            yield self._connection
        except psycopg.Error as error:
            self.close()
            raise as_unavailable(error) from error

    @contextmanager
    def writing(self, data_type: DataType, *, alone: bool = False) -> Iterator[Connection]:
        """A durable transaction on one type's tables; `alone` keeps that type's other writers out."""
        with self.connected() as connection, connection.transaction():
            # SET LOCAL is all that PgBouncer's transaction mode allows.
            statements = [
                # The server must free the locks of a client that froze or vanished.
                f"SET LOCAL idle_in_transaction_session_timeout = {self._abandoned_ms}",
                f"SET LOCAL transaction_timeout = {self._abandoned_ms}"
                if connection.info.server_version >= 170000
                else "",
                "SET LOCAL client_connection_check_interval = 1000",
                "SELECT set_config('synchronous_commit', 'on', true)"
                " WHERE current_setting('synchronous_commit') = 'off'",
                # Statistics lag far behind a table that an import is filling.
                "SET LOCAL enable_seqscan = off; SET LOCAL jit = off",
                # Lock all tables first and give up before deadlock_timeout, so that
                # someone else's DDL is never the one that loses a deadlock to us.
                "SET LOCAL lock_timeout = 400",
                f"LOCK {data_type.table} IN SHARE ROW EXCLUSIVE MODE" if alone else "",
                f"LOCK {', '.join(tables_of(data_type))} IN ROW EXCLUSIVE MODE",
                "SET LOCAL lock_timeout = 0",
            ]
            connection.execute("; ".join(statements))
            yield connection

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One snapshot that stays consistent beside a running service."""
        with self.connected() as connection, connection.transaction():
            connection.execute(
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;"
                " SET LOCAL lock_timeout = '10s'; SET LOCAL jit = off;"
                " SET LOCAL statement_timeout = 0"  # a role's limit would fail a table's count each time
            )
            yield connection

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Cancel each statement for the length of the block: one cancel can fall between two of them."""
        done = threading.Event()

        def cancel() -> None:
            while not done.is_set() and (connection := self._connection):
                with suppress(psycopg.Error):
                    connection.cancel_safe(timeout=2)
                done.wait(0.2)

        threading.Thread(target=cancel, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _end_abandoned_copies(self, connection: Connection) -> None:
        """No timeout fires while the server waits for COPY data, so one of ours could hold locks for good."""
        with suppress(psycopg.errors.InsufficientPrivilege):
            connection.execute(
                f"""
                SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE datname = current_database() AND usename = session_user
                    AND application_name = current_setting('application_name')
                    AND state = 'active' AND wait_event = 'ClientRead' AND query LIKE 'COPY {SCHEMA}.%'
                    AND xact_start < now() - interval '{self._abandoned_ms} ms'
                """
            )

    def _connect(self) -> Connection:
        connection = psycopg.connect(
            **self._parameters,
            autocommit=True,
            prepare_threshold=None,  # older PgBouncers lose prepared statements
            fallback_application_name="brainztableinator",
            client_encoding="UTF8",
            connect_timeout=CONNECT_TIMEOUT,
            target_session_attrs="read-write",
            keepalives_idle=10,
            keepalives_interval=5,
            keepalives_count=3,
            tcp_user_timeout=round(max(self._timeout, 30) * 1000),
        )
        connection.adapters.register_dumper(bytes, _Utf8Dumper)
        connection.adapters.register_loader("uuid", TextLoader)
        return connection
