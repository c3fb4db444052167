"""One writer a type. The database names the holder, and commits nothing for a writer that it does not name.

Only transaction-level locks are used, so all of this works through PgBouncer's transaction mode.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from zlib import crc32

import psycopg

from db.connection import Connection, Database, one_value
from db.errors import Replaced
from db.model.data_types import DataType
from db.model.tables import LINKS, RELATIONSHIPS, TYPES, Table

# How long a load waits for a sign of life from the consumer that holds a type.
_SILENCE_SECONDS = 5


class _Lock(IntEnum):
    """The first key of our advisory locks. The second stands for the data type."""

    # Shared by the holder's transactions. It is exclusive while the holder changes, and to prune.
    WRITING = 0x62_7A_01
    LOADING = 0x62_7A_02  # held by a load for as long as it wants the type


class HolderKind(StrEnum):
    CONSUMER = "consumer"
    LOAD = "load"


@dataclass(frozen=True)
class Lease:
    data_type: DataType
    kind: HolderKind
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def tables(self) -> list[Table]:
        return [self.data_type.table, LINKS, RELATIONSHIPS]

    def claim(self, database: Database) -> None:
        """Take the type, and end whatever its last holder still has open."""
        with database.writing() as connection:
            self._end_open_writes(connection)
            keep_writers_out(connection, self.data_type)
            connection.execute(
                f"""
                INSERT INTO {TYPES} (data_type, holder, holder_kind) VALUES (%s, %s, %s)
                ON CONFLICT (data_type) DO UPDATE
                SET holder = excluded.holder, holder_kind = excluded.holder_kind
                """,
                [self.data_type.name, self.token, self.kind.value],
            )

    def release(self, database: Database) -> None:
        with database.writing() as connection:
            connection.execute(
                f"UPDATE {TYPES} SET holder = NULL, holder_kind = NULL WHERE data_type = %s AND holder = %s",
                [self.data_type.name, self.token],
            )

    def end_lost_writes(self, database: Database) -> None:
        """After a lost connection, whose transaction the server may keep open with all its locks."""
        with database.writing() as connection:
            if self.is_held(connection):
                self._end_open_writes(connection)

    @contextmanager
    def writing(
        self, database: Database, *, is_chore: bool = False, locks_tables: bool = True
    ) -> Iterator[Connection]:
        """A transaction on the type's tables. Raises Replaced unless the type is ours until it ends."""
        with database.writing(self.tables if locks_tables else (), is_chore=is_chore) as connection:
            # The second statement sees any claim that the first had to wait for.
            cursor = connection.execute(
                f"SELECT pg_advisory_xact_lock_shared({_keys(_Lock.WRITING, self.data_type)});"
                f" {self._is_held_query}"
            )
            cursor.nextset()
            if not cursor.fetchall():
                raise Replaced(f"Another writer has taken over {self.data_type.name}.")
            yield connection

    def is_held(self, connection: Connection) -> bool:
        return bool(connection.execute(self._is_held_query).fetchall())

    def show_life(self, database: Database) -> None:
        """Tell a waiting load that this consumer still has messages to store."""
        with database.writing() as connection:
            connection.execute(
                f"UPDATE {TYPES} SET heard_at = now() WHERE data_type = %s AND holder = %s",
                [self.data_type.name, self.token],
            )

    @property
    def _is_held_query(self) -> str:
        return f"SELECT FROM {TYPES} WHERE data_type = '{self.data_type.name}' AND holder = '{self.token}'"

    def _end_open_writes(self, connection: Connection) -> None:
        # Those of another role are out of our reach. They end by their own timeouts.
        with suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
            holders = _holders(_Lock.WRITING, self.data_type)
            connection.execute(f"SELECT pg_terminate_backend(pid) {holders} AND mode = 'ShareLock'")


def keep_writers_out(connection: Connection, data_type: DataType) -> None:
    """Wait for the type's open writes, and let no other begin until this transaction ends."""
    connection.execute(f"SELECT pg_advisory_xact_lock({_keys(_Lock.WRITING, data_type)})")


def try_to_take_turn(connection: Connection, data_type: DataType) -> bool:
    """For a load, which keeps this transaction open while it works. False if another load has the turn."""
    return bool(one_value(connection, f"SELECT pg_try_advisory_xact_lock({_keys(_Lock.LOADING, data_type)})"))


def is_wanted_by_load(connection: Connection, data_type: DataType) -> bool:
    return bool(one_value(connection, f"SELECT EXISTS (SELECT {_holders(_Lock.LOADING, data_type)})"))


def is_being_written(connection: Connection, data_type: DataType) -> bool:
    return bool(one_value(connection, f"SELECT EXISTS (SELECT {_holders(_Lock.WRITING, data_type)})"))


def is_consumer_at_work(connection: Connection, data_type: DataType, asked_for: float) -> bool:
    """Whether a load that took its turn `asked_for` seconds ago must go on waiting for a consumer."""
    query = f"""
        SELECT EXISTS (
            SELECT FROM {TYPES} WHERE data_type = %s AND holder_kind = %s AND (
                %s OR heard_at > clock_timestamp() - make_interval(secs => %s)
                OR EXISTS (SELECT {_holders(_Lock.WRITING, data_type)})
            )
        )
    """
    may_still_answer = asked_for < _SILENCE_SECONDS
    parameters = [data_type.name, HolderKind.CONSUMER.value, may_still_answer, _SILENCE_SECONDS]
    return bool(one_value(connection, query, parameters))


def widest_window(connection: Connection, data_type: DataType, wanted: int) -> int:
    """A narrower prefetch window than the last would make the broker rotate the messages that it returns."""
    query = f"UPDATE {TYPES} SET prefetch = greatest(prefetch, %s) WHERE data_type = %s RETURNING prefetch"
    return int(one_value(connection, query, [wanted, data_type.name]))


def _type_key(data_type: DataType) -> int:
    return crc32(data_type.name.encode()) >> 1


def _keys(lock: _Lock, data_type: DataType) -> str:
    return f"{lock.value}, {_type_key(data_type)}"


def _holders(lock: _Lock, data_type: DataType) -> str:
    return f"""
        FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid <> pg_backend_pid()
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND (classid, objid, objsubid) = ({_keys(lock, data_type)}, 2)
    """
