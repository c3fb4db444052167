"""The log of added, changed and removed entities, for those who keep caches of their own."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import msgspec

from db.connection import Connection
from db.model.data_types import ALL_TYPES, DataType, Part
from db.model.tables import CHANGES, TYPES
from db.tables.bulk import array, select_from_json

KEPT_DAYS = 30


class ChangeKind(StrEnum):
    ADDED = "added"
    CHANGED = "changed"
    REMOVED = "removed"


class Entity(NamedTuple):
    kind: str
    mbid: str


@dataclass
class Log:
    """For one transaction. What fills a type for the first time is no news to anyone, and is left out."""

    import_id: int | None = None
    filled: Collection[str] | None = None  # the kinds of entity that are; None to leave nothing out
    touched: set[Entity] = field(default_factory=set)  # those of which a link or a relationship has changed
    _listed: set[Entity] = field(default_factory=set)

    def wanted_ends(self, writer: str | None) -> Collection[str] | None:
        """The kinds of end to list when a relationship is written by that kind of entity. None is all."""
        return None if self.filled is None or writer in self.filled else self.filled

    def note(
        self, connection: Connection, data_type: DataType, change: ChangeKind, mbids: Collection[str]
    ) -> None:
        is_filling = self.wanted_ends(data_type.entity) is not None
        if not mbids or (is_filling and change is ChangeKind.ADDED):
            return
        self._listed.update([Entity(data_type.entity, mbid) for mbid in mbids])
        connection.execute(
            f"INSERT INTO {CHANGES} (import_id, entity_type, change, mbid)"
            " SELECT %s, %s, %s, unnest(%s::uuid[])",
            [self.import_id, data_type.entity, change.value, array(mbids)],
        )

    def note_touched(self, connection: Connection) -> None:
        """Call this last, so that an entity is listed once."""
        if unlisted := self.touched - self._listed:
            ends = select_from_json({"entity_type": "text", "mbid": "uuid"})
            connection.execute(
                f"INSERT INTO {CHANGES} (import_id, change, entity_type, mbid)"
                f" SELECT %s, %s, * FROM ({ends}) AS touched",
                [self.import_id, ChangeKind.CHANGED.value, msgspec.json.encode(list(map(tuple, unlisted)))],
            )


def filled_entities(connection: Connection, writers: Iterable[DataType]) -> frozenset[str]:
    """An embedded type is filled by its host's catalogue, unless it is its own lines that are written."""
    parts: dict[str, str | None] = dict(
        connection.execute(f"SELECT data_type, filled FROM {TYPES}").fetchall()
    )

    def is_filled(data_type: DataType) -> bool:
        if data_type.embedding and list(writers) != [data_type]:
            return bool(parts.get(data_type.embedding.host.name) == Part.CATALOGUE)
        return bool(parts.get(data_type.name))

    return frozenset(each.entity for each in ALL_TYPES.values() if is_filled(each))


def expire(connection: Connection) -> None:
    """Another type's import may be doing the same, and is not waited for."""
    connection.execute(
        f"""
        DELETE FROM {CHANGES} WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {CHANGES} WHERE changed_at < now() - make_interval(days => %s)
            FOR UPDATE SKIP LOCKED
        ))
        """,
        [KEPT_DAYS],
    )


def forget_restored(connection: Connection) -> None:
    """Entries from another server can have transaction ids that this one has yet to reach."""
    connection.execute(
        f"DELETE FROM {CHANGES} WHERE transaction_id > (SELECT pg_snapshot_xmax(pg_current_snapshot()))"
    )
