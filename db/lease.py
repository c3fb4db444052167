"""One writer a type. The database names the holder, and commits nothing for a writer that it does not name.

Only the locks of short transactions are used. So nobody else has long to wait for us, and all of this works
through PgBouncer's transaction mode.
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

# A holder that has given no sign of life for this long is taken to be gone.
SILENCE_SECONDS = 5
_SINCE_SILENCE = f"clock_timestamp() - interval '{SILENCE_SECONDS} s'"


class _Lock(IntEnum):
    """The first key of our advisory locks. The second stands for the data type."""

    # Shared by the holder's transactions. It is exclusive while the holder changes, and to prune.
    WRITING = 0x62_7A_01
    PRESENT = 0x62_7A_03  # shared by all of a consumer's transactions, as a sign of life


class HolderKind(StrEnum):
    CONSUMER = "consumer"
    LOAD = "load"


@dataclass(frozen=True)
class Holder:
    """Who has a type at one moment."""

    token: str | None = None
    kind: HolderKind | None = None
    shows_life: bool = False
    is_wanted_by_load: bool = False  # one has asked for it just now, or has it


@dataclass(frozen=True)
class Lease:
    data_type: DataType
    kind: HolderKind
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def tables(self) -> list[Table]:
        return [self.data_type.table, LINKS, RELATIONSHIPS]

    @property
    def presence(self) -> str:
        """A statement that shows life for as long as its transaction lasts, even while that is blocked."""
        return f"SELECT pg_advisory_xact_lock_shared({_keys(_Lock.PRESENT, self.data_type)})"

    def claim(self, database: Database, last: Holder) -> None:
        """Take the type from that holder, and end whatever it still has open. Raises Replaced if too late."""
        with database.writing() as connection:
            self._end_open_writes(connection)
            keep_writers_out(connection, self.data_type)
            claimed = connection.execute(
                f"""
                INSERT INTO {TYPES} AS stored (data_type, holder, holder_kind, heard_at)
                VALUES (%(type)s, %(ours)s, %(kind)s, clock_timestamp())
                ON CONFLICT (data_type) DO UPDATE
                SET holder = excluded.holder, holder_kind = excluded.holder_kind, heard_at = excluded.heard_at
                WHERE stored.holder IS NULL OR stored.holder IN (%(last)s, %(ours)s)
                """,
                {
                    "type": self.data_type.name,
                    "ours": self.token,
                    "kind": self.kind.value,
                    "last": last.token,
                },
            )
        if not claimed.rowcount:
            raise self.replaced()

    def release(self, database: Database) -> None:
        with database.writing() as connection:
            connection.execute(
                f"""
                UPDATE {TYPES} SET holder = NULL, holder_kind = NULL,
                    wanted_at = CASE WHEN holder_kind = '{HolderKind.CONSUMER}' THEN wanted_at END
                WHERE data_type = %s AND holder = %s
                """,
                [self.data_type.name, self.token],
            )

    def ask(self, database: Database) -> Holder:
        """For a load, which does so again and again: to get the type, and then as its sign of life."""
        with database.writing() as connection:
            connection.execute(
                f"""
                INSERT INTO {TYPES} AS stored (data_type, wanted_at) VALUES (%s, clock_timestamp())
                ON CONFLICT (data_type) DO UPDATE SET wanted_at = excluded.wanted_at,
                    heard_at = CASE WHEN stored.holder = %s THEN excluded.wanted_at ELSE stored.heard_at END
                """,
                [self.data_type.name, self.token],
            )
            return holder_of(connection, self.data_type)

    def replaced(self) -> Replaced:
        return Replaced(f"Another writer has taken over {self.data_type.name}.")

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
            self.require(connection)
            yield connection

    def require(self, connection: Connection) -> None:
        """The same within a transaction that has begun."""
        # The second statement sees any claim that the first had to wait for.
        cursor = connection.execute(
            f"SELECT pg_advisory_xact_lock_shared({_keys(_Lock.WRITING, self.data_type)});"
            f" {self._is_held_query}"
        )
        cursor.nextset()
        if not cursor.fetchall():
            raise self.replaced()

    def is_held(self, connection: Connection) -> bool:
        return bool(connection.execute(self._is_held_query).fetchall())

    def show_life(self, database: Database) -> None:
        """Tell any load that waits that this consumer still has messages to store."""
        with database.writing() as connection:
            connection.execute(
                f"UPDATE {TYPES} SET heard_at = clock_timestamp()"
                f" WHERE data_type = %s AND holder = %s AND wanted_at > {_SINCE_SILENCE}",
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


def holder_of(connection: Connection, data_type: DataType) -> Holder:
    row = connection.execute(
        f"""
        SELECT holder, holder_kind, (wanted_at > {_SINCE_SILENCE}) IS TRUE, CASE
            WHEN heard_at > {_SINCE_SILENCE} THEN true
            ELSE EXISTS (SELECT {_holders(_Lock.WRITING, data_type)})
                OR EXISTS (SELECT {_holders(_Lock.PRESENT, data_type)})
        END IS TRUE
        FROM {TYPES} WHERE data_type = %s
        """,
        [data_type.name],
    ).fetchone()
    if row is None:
        return Holder()
    token, kind, is_wanted, shows_life = row
    return Holder(token, kind and HolderKind(kind), bool(token) and shows_life, is_wanted)


def has_had_consumer(connection: Connection) -> bool:
    return bool(one_value(connection, f"SELECT EXISTS (SELECT FROM {TYPES} WHERE prefetch > 0)"))


def is_being_written(connection: Connection, data_type: DataType) -> bool:
    return bool(one_value(connection, f"SELECT EXISTS (SELECT {_holders(_Lock.WRITING, data_type)})"))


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
