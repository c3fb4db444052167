"""The log of added, changed and removed entities, for those who keep caches of their own."""

from collections.abc import Collection
from enum import StrEnum

from db.connection import Connection
from db.model.child_tables import TRACKS
from db.model.data_types import RECORDINGS, DataType
from db.model.tables import CHANGES
from db.tables.bulk import array

KEPT_DAYS = 30


class ChangeKind(StrEnum):
    ADDED = "added"
    CHANGED = "changed"
    REMOVED = "removed"


def note(
    connection: Connection,
    data_type: DataType,
    import_id: int | None,
    change: ChangeKind,
    mbids: Collection[str],
) -> None:
    kind = "%s"
    if data_type is RECORDINGS and change is ChangeKind.ADDED:  # one that is on a track only gains a line
        is_on_track = f"EXISTS (SELECT FROM {TRACKS} WHERE recording_mbid = entity.mbid)"
        kind = f"CASE WHEN {is_on_track} THEN '{ChangeKind.CHANGED}' ELSE %s END"
    if mbids:
        connection.execute(
            f"INSERT INTO {CHANGES} (import_id, entity_type, change, mbid)"
            f" SELECT %s, %s, {kind}, mbid FROM unnest(%s::uuid[]) AS entity (mbid)",
            [import_id, data_type.entity, change.value, array(mbids)],
        )


def expire(connection: Connection, data_type: DataType) -> None:
    connection.execute(
        f"DELETE FROM {CHANGES} WHERE entity_type = %s AND changed_at < now() - make_interval(days => %s)",
        [data_type.entity, KEPT_DAYS],
    )
