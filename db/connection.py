"""A connection that opens on demand, and the transactions that all our work runs in."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.adapt import Dumper
from psycopg.types.numeric import FloatLoader
from psycopg.types.string import TextLoader

from db.errors import CANCELLED, DatabaseUnavailable, NeedsPerson, TimedOut, classify

_CHECK_SECONDS = 0.25
# How long the server has to answer a cancellation before the connection is cut.
CANCEL_SECONDS = 3
Connection = psycopg.Connection[tuple[Any, ...]]

CONNECT_SECONDS = 4
CHORE_SECONDS = 6 * 3600  # migrating, or reading a whole table, is not a batch
_CHECK_CLIENT = "SET LOCAL client_connection_check_interval = 1000"
_MAY_COMPRESS_WAL = """
    SELECT setting = 'off' AND 'lz4' = ANY (enumvals) AND has_parameter_privilege(name, 'SET')
    FROM pg_settings WHERE name = 'wal_compression'
"""
# Shorter than deadlock_timeout, so that someone else's DDL never loses a deadlock to us.
_TABLE_LOCK_MS = 400
_LONGEST_ROW_LOCK_SECONDS = 5


class Deadline:
    """Watches one connection from a thread of its own, until `end` is called."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._at = math.inf
        self._ended = threading.Event()
        self._cutting = threading.Lock()  # once the connection is closed, its descriptor is someone else's
        self.has_passed = False
        threading.Thread(target=self._watch, name="deadline", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds
        self.has_passed = False

    def clear(self) -> None:
        self._at = math.inf

    @property
    def overdue_by(self) -> float:
        return time.monotonic() - self._at

    def end(self) -> None:
        with self._cutting:
            self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(_CHECK_SECONDS):
            if self.overdue_by > CANCEL_SECONDS:
                self._cut()
            elif self.overdue_by > 0:
                # Again and again, because one cancellation can fall between two statements.
                self.has_passed = True
                with self._cutting, suppress(psycopg.Error):
                    self._connection.cancel_safe(timeout=1)

    def _cut(self) -> None:
        with self._cutting, suppress(OSError, psycopg.Error):
            if not self._ended.is_set():
                with socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)


logging.getLogger("psycopg").setLevel(logging.CRITICAL + 1)  # its failures reach us as exceptions


@dataclass(frozen=True)
class Address:
    """libpq's connection parameters, and what to tell the user to check when they do not work."""

    parameters: dict[str, Any] = field(repr=False)
    advice: dict[str, str] = field(default_factory=dict)  # by a part of libpq's message


class _Utf8Dumper(Dumper):
    """Sends bytes as the text they are, so a message is never decoded only to be encoded again."""

    def dump(self, obj: bytes) -> bytes:
        return obj


def one_value(connection: Connection, query: str, parameters: Sequence[Any] | dict[str, Any] = ()) -> Any:
    [(value,)] = connection.execute(query, parameters or None).fetchall()
    return value


def exists(connection: Connection, table: str) -> bool:
    return bool(one_value(connection, "SELECT to_regclass(%s)::text", [table]))


def has_rows(connection: Connection, table: object) -> bool:
    return bool(one_value(connection, f"SELECT EXISTS (SELECT FROM {table})"))


def _reaches_primary(parameters: dict[str, Any]) -> bool:
    """If so, it has been made read-only on purpose. A standby may yet be promoted."""
    to_primary: dict[str, Any] = parameters | {"target_session_attrs": "primary"}
    with suppress(psycopg.Error), psycopg.connect(**to_primary):
        return True
    return False


class Database:
    """Used by one thread at a time, but for `interrupt`. Every failure leaves it as DatabaseUnavailable."""

    def __init__(self, address: Callable[[], Address], timeout: float) -> None:
        self._address = address  # asked at each connection, so that a changed password file is noticed
        self._timeout = timeout
        self._advice: dict[str, str] = {}
        self._connection: Connection | None = None
        self._deadline: Deadline | None = None
        self._statement_timeout = math.inf  # the role's own
        self._common_settings = self._wal_compression = ""
        self.opening_statement = ""  # for the start of each transaction
        self.compresses_wal = False  # worth it for a load, which touches more pages than fit in memory
        self._is_interrupted = False
        self._in_use = threading.RLock()

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @property
    def is_hung(self) -> bool:
        """Whether its thread is still busy although the connection has been cut under it."""
        return bool(self._deadline and self._deadline.overdue_by > 3 * CANCEL_SECONDS)

    @contextmanager
    def connected(self, seconds: float | None = None) -> Iterator[Connection]:
        """For statements outside a transaction. The block has that long, or else the usual timeout."""
        self._in_use.acquire()
        try:
            with self._classified():
                connection = self._connection or self._connect(seconds or self._timeout)
                self._allow(seconds or self._timeout)
                yield connection
        except DatabaseUnavailable as failure:
            # After a timeout, a late cancellation could still be on its way.
            if failure.may_have_committed or isinstance(failure, TimedOut):
                self.close()
            raise
        finally:
            if self._deadline:
                self._deadline.clear()
            self._in_use.release()

    @contextmanager
    def writing(self, tables: Iterable[object] = (), *, is_chore: bool = False) -> Iterator[Connection]:
        """A durable transaction that locks these tables for writing. A chore may take hours."""
        seconds = CHORE_SECONDS if is_chore else self._timeout
        with self.connected(seconds) as connection, connection.transaction():
            names = ", ".join(map(str, tables))
            # A wait for a lock must end as one, and not as a timeout that a record could be blamed for.
            shortest_limit = min(self._timeout, self._statement_timeout)
            row_lock_ms = math.ceil(min(shortest_limit / 2, _LONGEST_ROW_LOCK_SECONDS) * 1000)
            statements = [
                self._common_settings,
                self._wal_compression if self.compresses_wal else "",
                self.opening_statement,
                "SET LOCAL statement_timeout = 0" if is_chore else "",
                "SELECT set_config('synchronous_commit', 'on', true)"
                " WHERE current_setting('synchronous_commit') = 'off'",
                "SET LOCAL brainztableinator.is_writing = on",  # for the trigger that notices other writers
                # Statistics lag far behind a table that an import is filling.
                "" if is_chore else "SET LOCAL enable_seqscan = off",
                f"SET LOCAL lock_timeout = {min(_TABLE_LOCK_MS, row_lock_ms)}",
                f"LOCK {names} IN ROW EXCLUSIVE MODE" if names else "",
                f"SET LOCAL lock_timeout = {row_lock_ms}",
            ]
            connection.execute("; ".join(statements))
            yield connection

    @contextmanager
    def savepoint(self, *, keep: bool = True) -> Iterator[None]:
        """A part of the open transaction that may fail by itself, and has the whole timeout to itself."""
        assert self._connection
        self._allow(self._timeout)
        try:
            with self._classified(), self._connection.transaction(force_rollback=not keep):
                yield
        finally:
            self._allow(self._timeout)

    @contextmanager
    def reading(self, seconds: float = CHORE_SECONDS) -> Iterator[Connection]:
        """One snapshot that stays consistent beside a running service."""
        with self.connected(seconds) as connection, connection.transaction():
            statements = [
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
                self._common_settings,
                self._wal_compression if self.compresses_wal else "",
                self.opening_statement,
                "SET LOCAL lock_timeout = '10s'",
                "SET LOCAL statement_timeout = 0",  # a role's limit would fail a table's count each time
            ]
            connection.execute("; ".join(statements))
            yield connection

    def interrupt(self) -> None:
        """Cancel what is running, and all that follows."""
        self._is_interrupted = True
        if deadline := self._deadline:
            deadline.set(0)

    def abandon(self) -> None:
        """Close it from any thread. If it is in use, its work is cancelled, and it is closed by that."""
        self.interrupt()
        self.close_if_idle()

    def close_if_idle(self) -> None:
        """From any thread. It opens again when it is next used."""
        if self._in_use.acquire(blocking=False):
            self.close()
            self._in_use.release()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        deadline, self._deadline = self._deadline, None
        if connection and deadline:
            deadline.end()
            connection.close()

    def _allow(self, seconds: float) -> None:
        assert self._deadline
        self._deadline.set(0 if self._is_interrupted else seconds)

    @contextmanager
    def _classified(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except psycopg.Error as error:
            # Not through a variable, which would make a cycle that keeps the caller's batch in memory.
            raise self._failure_for(error, time.monotonic() - started) from None

    def _failure_for(self, error: psycopg.Error, seconds: float) -> DatabaseUnavailable:
        is_past_deadline = self._deadline and self._deadline.has_passed
        if self._is_interrupted:
            return DatabaseUnavailable("PostgreSQL: the work was cancelled, because we are stopping")
        if error.sqlstate == CANCELLED and is_past_deadline:
            return TimedOut("BATCH_TIMEOUT", self._timeout)
        if error.sqlstate == CANCELLED and seconds >= self._statement_timeout:
            return TimedOut("the role's statement_timeout", self._statement_timeout)
        if is_past_deadline:
            return DatabaseUnavailable("PostgreSQL: it does not answer, not even to a cancellation")
        return classify(error, self._advice)

    def _connect(self, seconds: float) -> Connection:
        address = self._address()
        self._advice = address.advice
        defaults = {
            "fallback_application_name": "brainztableinator",
            "connect_timeout": CONNECT_SECONDS,
            "target_session_attrs": "read-write",
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "keepalives_count": 3,
            "tcp_user_timeout": round(max(self._timeout, 30) * 1000),
        }
        parameters: dict[str, Any] = defaults | address.parameters | {"client_encoding": "UTF8"}
        # Older PgBouncers lose prepared statements.
        try:
            connection = psycopg.connect(**parameters, autocommit=True, prepare_threshold=None)
        except psycopg.OperationalError as error:
            if "session is read-only" in str(error) and _reaches_primary(parameters):
                cure = "reset default_transaction_read_only for our role and database"
                raise NeedsPerson(f"PostgreSQL: the session is read-only ({cure})") from None
            raise
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        connection.adapters.register_dumper(bytes, _Utf8Dumper)
        connection.adapters.register_loader("uuid", TextLoader)
        # Times are read as numeric, because `extra_float_digits` can round a float8 on its way out.
        connection.adapters.register_loader("numeric", FloatLoader)
        self._connection, self._deadline = connection, Deadline(connection)
        self._allow(seconds)
        self._learn_about_server(connection)
        return connection

    def _learn_about_server(self, connection: Connection) -> None:
        query = "SELECT extract(epoch FROM current_setting('statement_timeout')::interval)"
        self._statement_timeout = one_value(connection, query) or math.inf
        # A role or a database can have any default, and SET LOCAL is all that PgBouncer allows.
        settings = [
            "SET LOCAL jit = off",
            "SET LOCAL standard_conforming_strings = on",
            "SET LOCAL enable_indexscan = on",
            "SET LOCAL enable_nestloop = on",
            # The server must free the locks of a client that froze or vanished.
            f"SET LOCAL idle_in_transaction_session_timeout = {round((max(self._timeout, 30) + 2) * 1000)}",
        ]
        if connection.info.server_version >= 170000:
            settings.append("SET LOCAL transaction_timeout = 0")
        with suppress(psycopg.errors.InvalidParameterValue), connection.transaction():
            connection.execute(_CHECK_CLIENT)  # a server on Windows cannot
            settings.append(_CHECK_CLIENT)
        if one_value(connection, _MAY_COMPRESS_WAL):
            self._wal_compression = "SET LOCAL wal_compression = lz4"
        self._common_settings = "; ".join(settings)
