"""Rows that belong to no stored record: counting them, and deleting them."""

from collections.abc import Sequence
from functools import partial

from db import schema
from db.connection import Connection, Database
from db.model.tables import LINKS, RELATIONSHIPS
from db.retrying import retrying_contention
from db.tables.bulk import array
from db.tables.relationships import End, Listing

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
    return found


def verify(database: Database, table: str, *, repair: bool) -> int:
    """Count, and perhaps delete, the orphans of one table."""
    total, last = 0, "(0,0)"
    while True:
        with database.reading() as connection:
            is_orphan = conditions(connection)[table]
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
        connection.execute(
            f"DELETE FROM {table} AS child WHERE ctid = ANY (%s::tid[]) AND {is_orphan}", among
        )
