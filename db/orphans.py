"""Rows that belong to no stored record: counting them, and deleting them."""

from collections.abc import Sequence
from functools import partial

from db import copies, schema
from db.connection import Connection, Database
from db.model.data_types import ALL_TYPES
from db.model.records import Listing
from db.model.tables import LINKS, LOOSE, RELATIONSHIPS
from db.retrying import retrying_contention
from db.tables.bulk import array
from db.tables.changes import Entity, Log
from db.tables.relationships import End

_FOUND_AT_ONCE = 500_000
_DELETED_AT_ONCE = 2000


def conditions(connection: Connection) -> dict[str, str]:
    """For each table that can have orphans, the condition on `child` that makes a row one."""
    data_types = schema.stored_types(connection)

    def is_stored(mbid: str, entity_type: str) -> str:
        return " OR ".join(
            f"(child.{entity_type} = '{each.entity}'"
            f" AND EXISTS (SELECT FROM {each.table} WHERE mbid = child.{mbid}))"
            for each in data_types
        )

    def may_list(end: End) -> str:
        has_dropped = f"child.{end}_listing < {Listing.CURRENT}"
        return f"(({has_dropped}) IS NOT TRUE AND ({is_stored(f'{end}_mbid', f'{end}_entity_type')}))"

    found = {
        str(LINKS): f"NOT ({is_stored('mbid', 'entity_type')})",
        str(RELATIONSHIPS): f"NOT {may_list(End.SOURCE)} AND NOT {may_list(End.TARGET)}",
    }
    if schema.has_catalogue(connection):
        for owner in data_types:
            for table in owner.child_tables:
                its_owner = f"SELECT FROM {owner.table} WHERE mbid = child.{table.owner_column}"
                found[str(table)] = f"NOT EXISTS ({its_owner})"
            if owner.embedding:
                is_held = f"has_line OR {copies.is_on_host(owner, 'child.mbid')}"
                found[str(owner.table)] = (
                    f"NOT ({is_held} OR EXISTS (SELECT FROM {LOOSE} WHERE mbid = child.mbid))"
                )
    return found


def in_stages(tables: Sequence[str]) -> list[list[str]]:
    """Deleting the orphans of one stage can make more in the next."""
    shared = [table for table in tables if table in (str(LINKS), str(RELATIONSHIPS))]
    embedded = [
        table
        for table in tables
        for each in ALL_TYPES.values()
        if each.embedding and table == str(each.table)
    ]
    return [[table for table in tables if table not in shared + embedded], embedded, shared]


def _entities_in(table: str) -> str:
    """For a RETURNING clause: the kinds and the MBIDs of the entities that a row says something about."""
    if table == str(LINKS):
        return "ARRAY[entity_type], ARRAY[mbid::text]"
    if table == str(RELATIONSHIPS):
        return "ARRAY[source_entity_type, target_entity_type], ARRAY[source_mbid, target_mbid]::text[]"
    [(entity, column)] = [
        (owner.entity, next(iter(each.columns)))
        for owner in ALL_TYPES.values()
        for each in (owner.table, *owner.child_tables)
        if str(each) == table
    ]
    return f"ARRAY['{entity}'], ARRAY[{column}::text]"


def verify(database: Database, table: str, *, repair: bool) -> int:
    """Count, and perhaps delete, the orphans of one table."""
    total, last = 0, "(0,0)"
    with database.reading() as connection:  # apart, or its lock on pg_class would last for the search
        is_orphan = conditions(connection)[table]
    while True:
        with database.reading() as connection:
            query = f"SELECT ctid::text FROM {table} AS child WHERE ctid > %s::tid AND {is_orphan}"
            rows = connection.execute(f"{query} ORDER BY child.ctid LIMIT %s", [last, _FOUND_AT_ONCE])
            places = [place for (place,) in rows]
        total += len(places)
        if repair:
            for first in range(0, len(places), _DELETED_AT_ONCE):
                some = places[first : first + _DELETED_AT_ONCE]
                retrying_contention(partial(_delete, database, table, is_orphan, some))
        if len(places) < _FOUND_AT_ONCE:
            return total
        last = places[-1]


def _delete(database: Database, table: str, is_orphan: str, places: Sequence[str]) -> None:
    with database.writing([table]) as connection:
        # Lock, then look again: a record that lists one of these rows may be arriving right now.
        among = [array(f'"{place}"' for place in places)]
        connection.execute(f"SELECT FROM {table} WHERE ctid = ANY (%s::tid[]) FOR UPDATE", among)
        rows = connection.execute(
            f"DELETE FROM {table} AS child WHERE ctid = ANY (%s::tid[]) AND {is_orphan}"
            f" RETURNING {_entities_in(table)}",
            among,
        )
        touched = {Entity(*pair) for kinds, mbids in rows for pair in zip(kinds, mbids, strict=True)}
        Log(touched=touched).note_touched(connection)
