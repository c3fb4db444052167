"""The record of imports, and of the MBIDs that each has seen."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct, structs

from db.connection import Connection, one_value
from db.model.data_types import DataType
from db.model.envelopes import Arrival, Counts, Origin, Position, Scope
from db.model.imports import OPEN_STATES, Import, ImportState
from db.model.tables import HELD, IMPORTS, SIGHTINGS
from db.tables.bulk import array

_COUNTED = ("inserted", "updated", "unchanged", "outdated", "dead_lettered")
# For a query on the table as `import`.
AS_JSON = f"""to_jsonb(import) || jsonb_build_object(
    'started_at', extract(epoch FROM started_at),
    'completed_at', extract(epoch FROM completed_at),
    'kept', (
        SELECT count(*) FROM {HELD} WHERE dead_lettered > 0 AND import_id = import.id AND purpose = 'kept'
    )
)"""
_decode = msgspec.json.Decoder(Import).decode


class Found(Struct):
    entry: Import
    is_new: bool


def count_again(connection: Connection, entry: Import) -> None:
    update(connection, entry.id, state=ImportState.COUNTING.value)


def open_without_origin(connection: Connection, data_type: DataType) -> Import | None:
    return newest(connection, data_type, "key IS NULL AND state = ANY (%s::text[])", [array(OPEN_STATES)])


def in_states(
    connection: Connection, data_type: DataType, states: Iterable[ImportState], limit: int
) -> list[Import]:
    return select(connection, data_type, "state = ANY (%s::text[])", [array(states)], limit)


def newest(
    connection: Connection, data_type: DataType, condition: str, parameters: Sequence[Any] = ()
) -> Import | None:
    found = select(connection, data_type, condition, parameters, limit=1)
    return found[0] if found else None


def select(
    connection: Connection,
    data_type: DataType,
    condition: str,
    parameters: Sequence[Any],
    limit: int,
) -> list[Import]:
    """The imports that meet an SQL condition, newest first."""
    rows = connection.execute(
        f"SELECT ({AS_JSON})::text FROM {IMPORTS} AS import"
        f" WHERE data_type = %s AND {condition} ORDER BY id DESC LIMIT %s",
        [data_type.name, *parameters, limit],
    )
    return [_decode(text) for (text,) in rows]


def find(connection: Connection, data_type: DataType, origin: Origin | None) -> Import | None:
    """The import that the origin names. Without an origin, the one that no marker has ended yet."""
    if origin is None:
        return open_without_origin(connection, data_type)
    return newest(connection, data_type, "key = %s", [origin.key])


def find_or_open(connection: Connection, data_type: DataType, origin: Origin | None) -> Found:
    if entry := find(connection, data_type, origin):
        return Found(entry, is_new=False)
    version = origin.version if origin else None
    opened = connection.execute(
        f"""
        INSERT INTO {IMPORTS} (
            data_type, key, version, dump_version, scope, state, starts_over, is_first, began_after
        )
        SELECT %s, %s, %s, %s::jsonb, %s, %s, %s, NOT EXISTS (SELECT FROM {data_type.table}),
            (SELECT coalesce(max(id), 0) FROM {SIGHTINGS})
        ON CONFLICT (data_type, key) DO NOTHING
        """,
        [
            data_type.name,
            origin and origin.key,
            version and str(version),
            version and msgspec.json.encode(version),
            (origin.scope if origin else Scope.UNSTATED).value,
            (ImportState.RUNNING if origin else ImportState.UNOPENED).value,
            bool(origin and origin.allow_older),
        ],
    )
    entry = find(connection, data_type, origin)
    assert entry
    return Found(entry, is_new=bool(opened.rowcount))


def note_sighting(
    connection: Connection, data_type: DataType, import_id: int | None, arrival: Arrival, mbids: Iterable[str]
) -> Position:
    """The MBIDs are kept in their order, with any that came twice."""
    [(sighting, time)] = connection.execute(
        f"""
        INSERT INTO {SIGHTINGS} (data_type, import_id, arrival, mbids) VALUES (%s, %s, %s, %s::uuid[])
        RETURNING id, extract(epoch FROM seen_at)
        """,
        [data_type.name, import_id, arrival.value, array(mbids)],
    ).fetchall()
    return Position(sighting, time)


def add_counts(
    connection: Connection,
    import_id: int | None,
    counts: Counts,
    *,
    sighting: int | None = None,
    nameless: int = 0,
    expected: int | None = None,
) -> None:
    """The last step of a transaction, because it locks the import's row until the commit."""
    if import_id is None or (counts == Counts() and not nameless and not expected):
        return
    additions = ", ".join(f"{name} = {name} + %({name})s" for name in (*_COUNTED, "nameless"))
    opens = f"state = '{ImportState.UNOPENED}' AND %(has_stored)s"
    parameters = {
        "id": import_id,
        "nameless": nameless,
        "expected": expected,
        "has_stored": counts.stored > 0,
        "last_write": sighting if counts.inserted or counts.updated else None,
    }
    connection.execute(
        f"""
        UPDATE {IMPORTS} SET {additions}, last_write = greatest(last_write, %(last_write)s),
            expected = CASE WHEN completed_at IS NULL THEN coalesce(%(expected)s, expected) ELSE expected END,
            started_at = CASE WHEN {opens} THEN now() ELSE started_at END,
            state = CASE WHEN {opens} THEN '{ImportState.RUNNING}' ELSE state END
        WHERE id = %(id)s
        """,
        structs.asdict(counts) | parameters,
    )


def update(connection: Connection, import_id: int, **values: object) -> None:
    assignments = ", ".join(f"{name} = %({name})s" for name in values)
    connection.execute(f"UPDATE {IMPORTS} SET {assignments} WHERE id = %(id)s", {**values, "id": import_id})


def has_seen_any_twice(connection: Connection, import_id: int) -> bool:
    seen = f"SELECT unnest(mbids) AS mbid FROM {SIGHTINGS} WHERE import_id = %s"
    return bool(
        one_value(connection, f"SELECT count(*) > count(DISTINCT mbid) FROM ({seen}) AS seen", [import_id])
    )
