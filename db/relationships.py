"""Relationships: a row exists while the stored record of either end lists it.

A row does not say who lists it. When a record stops listing it, or stops calling it ended, the row is
*in doubt*, and the other end's stored record decides. Both ends lock a row before they look at each
other, so the later one always sees what the earlier one committed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from db.bulk import array, copy_rows, delete_rows, select_from_json
from db.connection import RELATIONSHIPS, Connection
from db.data_types import BY_ENTITY, DataType
from db.entities import read_records
from db.messages import ANYTHING
from db.records import Listings, Record, RelationshipKey, canonical_json

_KEY = {
    "source_mbid": "uuid",
    "target_mbid": "uuid",
    "source_entity_type": "text",
    "target_entity_type": "text",
    "relationship_type": "text",
    "begin_date": "text",
    "end_date": "text",
    "attributes": "jsonb",
}
_COLUMNS = {**_KEY, "ended": "boolean"}
_KEY_SQL = ", ".join(_KEY)
_SELECT = f"SELECT {_KEY_SQL}::text, id, ended FROM {RELATIONSHIPS}"


class Row(NamedTuple):
    id: int
    ended: bool | None
    attributes: str | None  # as PostgreSQL prints them


def synchronize(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> None:
    """The caller holds the records' entity rows locked. Only the `known` MBIDs can have listed a row."""
    listed = _merge(records)
    stored = _read(connection, data_type, known)
    in_doubt = _in_doubt(listed, stored)

    # Nobody else writes a row whose other end is a recording or a work, so those need no lock.
    private, shared = [], []
    for key, ended in listed.items():
        if key[2] in BY_ENTITY and key[3] in BY_ENTITY:
            shared.append((*key, ended))
        elif key not in stored:
            private.append((*key, ended))
    copy_rows(connection, RELATIONSHIPS, _COLUMNS, private)
    contested = [key for key in in_doubt if key[2] in BY_ENTITY and key[3] in BY_ENTITY]
    unlisted = [(*key[:7], stored[key].attributes, False) for key in contested if key not in listed]
    _insert_or_lock(connection, [*shared, *unlisted])
    stored |= _read_again(connection, contested)  # the other end may have had the lock before us

    verdicts = _judge(connection, data_type, records, listed, in_doubt)
    delete_rows(connection, RELATIONSHIPS, [stored[key].id for key in verdicts if verdicts[key] is None])
    for ended in (False, True):
        wrong = [stored[key].id for key in verdicts if verdicts[key] is ended is not stored[key].ended]
        if wrong:
            connection.execute(
                f"UPDATE {RELATIONSHIPS} SET ended = %s WHERE id = ANY (%s::bigint[])",
                [ended, array(map(str, wrong))],
            )


def find_wrong(connection: Connection, data_type: DataType, records: Sequence[Record]) -> set[str]:
    """The MBIDs among `records` that are an end of a missing, stale or wrongly ended row."""
    mbids = {record.mbid for record in records}
    listed = _merge(records)
    stored = _read(connection, data_type, mbids)
    verdicts = _judge(connection, data_type, records, listed, _in_doubt(listed, stored))
    wrong = [key for key in listed if key not in stored]
    wrong += [key for key, ended in verdicts.items() if ended is None or ended is not stored[key].ended]
    return {mbid for key in wrong for mbid in key[:2]} & mbids


def _merge(records: Iterable[Record]) -> Listings:
    listed: Listings = {}
    for record in records:
        for key, ended in record.listings.items():
            listed[key] = ended or listed.get(key, False)
    return listed


def _in_doubt(listed: Listings, stored: dict[RelationshipKey, Row]) -> list[RelationshipKey]:
    return [key for key, row in stored.items() if key not in listed or listed[key] is not row.ended]


def _read(connection: Connection, data_type: DataType, mbids: Collection[str]) -> dict[RelationshipKey, Row]:
    """The rows that have one of these entities at either end."""
    if not mbids:
        return {}
    query = " UNION ALL ".join(
        f"{_SELECT} WHERE {end}_mbid = ANY (%(mbids)s::uuid[]) AND {end}_entity_type = %(entity)s"
        for end in ("source", "target")
    )
    return _by_key(connection.execute(query, {"mbids": array(mbids), "entity": data_type.entity}).fetchall())


def _read_again(connection: Connection, keys: Sequence[RelationshipKey]) -> dict[RelationshipKey, Row]:
    if not keys:
        return {}
    query = f"""
        SELECT stored.* FROM unnest(%s::uuid[], %s::uuid[]) AS pair (source, target),
        LATERAL ({_SELECT} WHERE source_mbid = source AND target_mbid = target OFFSET 0) AS stored
    """  # the OFFSET keeps this an index lookup whatever the statistics say
    sources, targets = zip(*{key[:2] for key in keys}, strict=True)
    return _by_key(connection.execute(query, [array(sources), array(targets)]).fetchall())


def _by_key(rows: Sequence[Any]) -> dict[RelationshipKey, Row]:
    # The original could store NULL attributes. No record lists those, so their key matches none.
    canonical = {
        text: "" if text is None else canonical_json(ANYTHING.decode(text))
        for text in {row[7] for row in rows}
    }
    keys: list[Any] = [(*row[:7], canonical[row[7]]) for row in rows]
    return {key: Row(row[8], row[9], row[7]) for key, row in zip(keys, rows, strict=True)}


def _insert_or_lock(connection: Connection, rows: Sequence[Sequence[object]]) -> None:
    # One statement in one order, or two types that share rows would deadlock.
    if rows:
        connection.execute(
            f"""
            INSERT INTO {RELATIONSHIPS} AS stored ({", ".join(_COLUMNS)})
            {select_from_json(_COLUMNS)} ORDER BY {_KEY_SQL}
            ON CONFLICT ON CONSTRAINT relationships_natural_key
            DO UPDATE SET ended = true WHERE excluded.ended AND stored.ended IS NOT TRUE
            """,
            [msgspec.json.encode(rows)],
        )


def _judge(
    connection: Connection,
    data_type: DataType,
    records: Sequence[Record],
    listed: Listings,
    in_doubt: Sequence[RelationshipKey],
) -> dict[RelationshipKey, bool | None]:
    """What `ended` should be for each row, None if the row should go. An unreadable end means no verdict."""
    verdicts = {key: listed.get(key) for key in in_doubt}
    at_hand = {record.mbid for record in records}
    to_ask: dict[str, dict[str, list[RelationshipKey]]] = defaultdict(lambda: defaultdict(list))
    for key in in_doubt:
        for mbid, entity in ((key[0], key[2]), (key[1], key[3])):
            if (
                entity in BY_ENTITY
                and not verdicts[key]
                and (entity != data_type.entity or mbid not in at_hand)
            ):
                to_ask[entity][mbid].append(key)
    for entity, keys_by_mbid in to_ask.items():
        for mbid, other in read_records(connection, BY_ENTITY[entity], keys_by_mbid):
            for key in keys_by_mbid[mbid]:
                if other is None:
                    del verdicts[key]
                elif key in other.listings:
                    verdicts[key] = other.listings[key]
    return verdicts
