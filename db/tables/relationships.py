"""Relationships: a row exists while the stored record of either end lists it.

A row records what each of its ends says, and a record only ever writes its own end. So the cost of a write
does not depend on the other end. Rows that another program made say nothing at first; their ends are read
once, when it first matters.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple

from db.connection import Connection
from db.model.data_types import BY_ENTITY, DataType
from db.model.messages import ANYTHING
from db.model.records import LISTING_BY_ENDED, Listing, Listings, Record, RelationshipKey, canonical_json
from db.model.tables import RELATIONSHIP_KEY, RELATIONSHIPS
from db.tables.bulk import array, copy_rows, select_from_json, stream_rows
from db.tables.changes import Entity
from db.tables.entities import read_records

_KEY_SQL = ", ".join(RELATIONSHIP_KEY)
_ROWS_A_STATEMENT = 20_000


class End(StrEnum):
    SOURCE = "source"
    TARGET = "target"

    @property
    def other(self) -> End:
        return End.TARGET if self is End.SOURCE else End.SOURCE

    def mbid(self, key: RelationshipKey) -> str:
        return key.source_mbid if self is End.SOURCE else key.target_mbid

    def entity(self, key: RelationshipKey) -> str:
        return key.source_entity if self is End.SOURCE else key.target_entity

    def alone(self, listing: Listing) -> tuple[int, int]:
        """The source's listing and the target's, when only this end has one."""
        own, other = listing.value, Listing.SILENT.value
        return (own, other) if self is End.SOURCE else (other, own)

    def listings(self, record: Record) -> Listings:
        return record.as_source if self is End.SOURCE else record.as_target


class Row(NamedTuple):
    """A stored relationship as one of its ends sees it. A listing of None is unknown."""

    id: int
    key: RelationshipKey
    ended: bool | None
    own: int | None
    other: int | None

    def agrees_with(self, listing: Listing) -> bool:
        """Whether the row is as it should be, given what this end lists."""
        if self.own is None or max(self.own, Listing.DROPPED) != listing:
            return False
        if self.other is None:
            return listing is not Listing.DROPPED and self.ended is (listing is Listing.ENDED)
        strongest = max(listing, self.other)
        return strongest >= Listing.CURRENT and self.ended is (strongest == Listing.ENDED)


def synchronize(
    connection: Connection,
    data_type: DataType,
    records: Sequence[Record],
    known: Collection[str],
    unwritten_entities: Collection[str] = (),
    wanted_ends: Collection[str] | None = None,
) -> set[Entity]:
    """The caller holds the records' entity rows locked. Only the `known` MBIDs can have listed a row.

    A new row whose other end is one of the `unwritten_entities` is copied in, which is the fastest way. That
    fails with a duplicate key if it exists after all. Returns what `merge` does.
    """
    to_copy = []
    to_merge: dict[End, dict[RelationshipKey, Listing]] = {End.SOURCE: {}, End.TARGET: {}}
    for end, merging in to_merge.items():
        unstored = merged_listings(records, end)
        for row in stored_rows(connection, data_type, end, known):
            listing = Listing.of(unstored.pop(row.key, None))
            if not row.agrees_with(listing):
                merging[row.key] = listing
        other_entity = attrgetter(f"{end.other}_entity")
        last_columns = {ended: (*end.alone(Listing.of(ended)), ended) for ended in (False, True)}
        for key, has_ended in unstored.items():
            if other_entity(key) in unwritten_entities:
                to_copy.append(astuple(key) + last_columns[has_ended])
            else:
                merging[key] = LISTING_BY_ENDED[has_ended]
    copy_rows(connection, RELATIONSHIPS, to_copy)
    touched = merge(connection, to_merge[End.SOURCE], to_merge[End.TARGET], wanted_ends)
    return touched | ends_of(to_copy, wanted_ends)


def ends_of(rows: Iterable[Sequence[Any]], wanted: Collection[str] | None) -> set[Entity]:
    """For rows that begin as a key does."""
    if wanted is not None and not wanted:
        return set()
    return {
        Entity(kind, mbid)
        for source, target, source_kind, target_kind, *_ in rows
        for kind, mbid in ((source_kind, source), (target_kind, target))
        if wanted is None or kind in wanted
    }


def merged_listings(records: Sequence[Record], end: End) -> Listings:
    merged: Listings = {}
    for listings in map(attrgetter(f"as_{end}"), records):
        if listings:
            merged.update(listings)
    return merged


def stored_rows(
    connection: Connection, data_type: DataType, end: End, mbids: Collection[str], condition: str = "true"
) -> Iterator[Row]:
    """The rows that have one of these entities at that end."""
    if not mbids:
        return
    query = f"""
        SELECT id, ended, {end}_listing, {end.other}_listing, {_KEY_SQL}::text FROM {RELATIONSHIPS}
        WHERE {end}_mbid = ANY (%s::uuid[]) AND {end}_entity_type = %s AND {condition}
    """
    rows = stream_rows(connection, query, [array(mbids), data_type.entity])
    for row_id, ended, own, other, *plain_parts, attributes in rows:
        parts: list[Any] = [*plain_parts, _canonical(attributes)]
        yield Row(row_id, RelationshipKey(*parts), ended, own, other)


def listings_of(
    connection: Connection, end: End, rows: Sequence[Row]
) -> Iterator[tuple[Row, Listing | None]]:
    """What the stored record at that end says of each row; None if it cannot be read."""
    by_record: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        by_record[end.entity(row.key)][end.mbid(row.key)].append(row)
    for entity, by_mbid in by_record.items():
        # Only we write the other types, and we mark every row that they list.
        data_type = BY_ENTITY.get(entity)
        stored = read_records(connection, data_type, by_mbid) if data_type and data_type.has_queue else ()
        for mbid, record in stored:
            for row in by_mbid.pop(mbid):
                yield row, Listing.of(end.listings(record).get(row.key)) if record else None
        for rows_without_record in by_mbid.values():
            for row in rows_without_record:
                yield row, Listing.DROPPED


@lru_cache(4096)
def _canonical(attributes: str | None) -> str | None:
    with suppress(ValueError, TypeError, RecursionError):
        if attributes is not None and isinstance(decoded := ANYTHING.decode(attributes), list):
            return canonical_json(decoded)
    return attributes  # another program's, which no record lists


def _ended_given(source: str, target: str, so_far: str) -> str:
    return f"""CASE WHEN {Listing.ENDED} IN ({source}, {target}) THEN true
        WHEN {source} IS NULL OR {target} IS NULL THEN {so_far} IS TRUE ELSE false END"""


def _merged(end: End) -> str:
    return f"coalesce(nullif(excluded.{end}_listing, {Listing.SILENT}), stored.{end}_listing)"


_ENDS = "source_mbid, target_mbid, source_entity_type, target_entity_type"
_STRONGEST = "greatest(source_listing, target_listing)"
# It returns the rows that have come or ended, and those that need more: nobody lists them, or an unknown end
# decides. A subquery sees a row as it was before the statement.
_MERGE = f"""
    WITH merged AS (
        INSERT INTO {RELATIONSHIPS} AS stored ({", ".join(RELATIONSHIPS.columns)})
        {select_from_json(RELATIONSHIPS.columns)} ORDER BY {_KEY_SQL}
        ON CONFLICT ON CONSTRAINT relationships_natural_key DO UPDATE SET
            source_listing = {_merged(End.SOURCE)}, target_listing = {_merged(End.TARGET)},
            ended = {_ended_given(_merged(End.SOURCE), _merged(End.TARGET), "stored.ended")}
        RETURNING id, source_listing, target_listing, ended, xmax = 0 AS is_new, {_ENDS}
    )
    SELECT id, needs_more, is_news,
        CASE WHEN source_listing IS NULL THEN 'source' WHEN target_listing IS NULL THEN 'target' END, {_ENDS}
    FROM merged, LATERAL (SELECT
        {_STRONGEST} < {Listing.CURRENT} OR (ended AND {_STRONGEST} < {Listing.ENDED}) AS needs_more,
        CASE WHEN (ARRAY[source_entity_type, target_entity_type] && %s::text[]) IS FALSE THEN false
            WHEN is_new THEN true
            ELSE ended IS DISTINCT FROM (SELECT ended FROM {RELATIONSHIPS} WHERE id = merged.id)
        END AS is_news
        OFFSET 0
    ) AS outcome
    WHERE needs_more OR is_news
"""


def merge(
    connection: Connection,
    sources: dict[RelationshipKey, Listing],
    targets: dict[RelationshipKey, Listing],
    wanted_ends: Collection[str] | None,
) -> set[Entity]:
    """Write what these ends say. Returns the ends of the rows that have come, gone or ended, if wanted."""
    # In one order, or two types that share rows would deadlock.
    keys = sorted(sources.keys() | targets.keys(), key=attrgetter("source_mbid", "target_mbid"))
    wanted = None if wanted_ends is None else array(wanted_ends)
    changed: list[Sequence[Any]] = []
    unlisted: list[int] = []
    undecided: dict[tuple[End, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for first in range(0, len(keys), _ROWS_A_STATEMENT):
        rows = []
        for key in keys[first : first + _ROWS_A_STATEMENT]:
            listings = (sources.get(key, Listing.SILENT), targets.get(key, Listing.SILENT))
            rows.append((*astuple(key), *listings, Listing.ENDED in listings))
        outcomes = connection.execute(_MERGE, [msgspec.json.encode(rows), wanted]).fetchall()
        for row_id, needs_more, is_news, unknown_end, *ends in outcomes:
            if is_news:
                changed.append(ends)
            if needs_more and unknown_end:
                source, target, source_kind, target_kind = ends
                kind, mbid = (source_kind, source) if unknown_end == End.SOURCE else (target_kind, target)
                undecided[End(unknown_end), kind][mbid].append(row_id)
            elif needs_more:
                unlisted.append(row_id)
    changed += _delete_unlisted(connection, unlisted)
    for (end, entity), ids_by_mbid in undecided.items():
        changed += _ask_end(connection, end, entity, ids_by_mbid)
    return ends_of(changed, wanted_ends)


def _delete_unlisted(connection: Connection, ids: Collection[int]) -> list[Any]:
    if not ids:
        return []
    return connection.execute(
        f"DELETE FROM {RELATIONSHIPS} WHERE id = ANY (%s::bigint[])"
        f" AND source_listing < {Listing.CURRENT} AND target_listing < {Listing.CURRENT} RETURNING {_ENDS}",
        [array(map(str, ids))],
    ).fetchall()


def _ask_end(connection: Connection, end: End, entity: str, ids_by_mbid: dict[str, list[int]]) -> list[Any]:
    """Fill in this end of all its entities' rows, so that even a huge record is read only once.

    Returns the ends of the rows that this has changed for a reader.
    """
    listing_by_id = {row_id: Listing.DROPPED for ids in ids_by_mbid.values() for row_id in ids}
    if data_type := BY_ENTITY.get(entity):
        rows = list(stored_rows(connection, data_type, end, ids_by_mbid, f"{end}_listing IS NULL"))
        for row, listing in listings_of(connection, end, rows):
            # A record that cannot be read keeps its rows as they are, until it arrives again.
            listing_by_id[row.id] = Listing.of(bool(row.ended)) if listing is None else listing
    changed = connection.execute(
        f"""
        WITH answered AS (
            UPDATE {RELATIONSHIPS} AS stored SET {end}_listing = answer.listing,
                ended = {_ended_given("answer.listing", f"{end.other}_listing", "ended")}
            FROM unnest(%s::bigint[], %s::smallint[]) AS answer (id, listing)
            WHERE stored.id = answer.id AND {end}_listing IS NULL
            RETURNING stored.*
        )
        SELECT {_ENDS} FROM answered
        WHERE ended IS DISTINCT FROM (SELECT ended FROM {RELATIONSHIPS} WHERE id = answered.id)
        """,
        [array(map(str, listing_by_id)), array(map(str, listing_by_id.values()))],
    ).fetchall()
    return changed + _delete_unlisted(connection, listing_by_id)
