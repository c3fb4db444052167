"""Harmless writes that are always rolled back, to learn whether the database fails by itself."""

import secrets
import uuid
from collections.abc import Iterable

from db.connection import Connection, Database
from db.errors import WriteFailed
from db.model.tables import Table

_PLAUSIBLE = {
    "boolean": "false",
    "jsonb": "'[]'",
    "text[]": "'{}'",
    "uuid[]": "'{}'",
}
_PLAUSIBLE_TEXT = {
    "url": "https://example.org/",
    "service_name": "wikidata",
    "entity_type": "artist",
    "source_entity_type": "artist",
    "target_entity_type": "artist",
}


def fails_by_itself(
    database: Database, connection: Connection, tables: Iterable[Table], failure: WriteFailed
) -> bool:
    """Whether some table takes neither a made-up row nor one of its own, failing as `failure` did."""
    for table in tables:
        fails_alike = False
        for experiment in (_with_made_up_row, _with_own_row):
            try:
                with database.savepoint(keep=False):
                    if not experiment(connection, table):
                        continue
            except WriteFailed as other:
                fails_alike |= other.signature == failure.signature
            else:
                break
        else:
            if fails_alike:
                return True
    return False


def _with_made_up_row(connection: Connection, table: Table) -> bool:
    values = ", ".join(_made_up(name, sql_type) for name, sql_type in table.columns.items())
    statement = f"INSERT INTO {table} ({', '.join(table.columns)}) VALUES ({values})"
    place = _touch(connection, table, statement)
    if place:
        connection.execute(f"DELETE FROM {table} WHERE ctid = %s::tid", [place])
    return bool(place)


def _with_own_row(connection: Connection, table: Table) -> bool:
    """A user's rules may refuse a made-up row, but hardly this one. False if the table has none."""
    columns = ", ".join(table.columns)
    statement = (
        f"WITH old AS (DELETE FROM {table} WHERE ctid = (SELECT ctid FROM {table} LIMIT 1)"
        f" RETURNING {columns}) INSERT INTO {table} ({columns}) SELECT * FROM old"
    )
    return bool(_touch(connection, table, statement))


def _touch(connection: Connection, table: Table, insertion: str) -> str | None:
    """Insert a row and update it. It is found by its place, because the table may have no index yet."""
    column = next(iter(table.columns))
    row = connection.execute(f"{insertion} RETURNING ctid::text").fetchone()
    if row:
        update = f"UPDATE {table} SET {column} = {column} WHERE ctid = %s::tid RETURNING ctid::text"
        row = connection.execute(update, row).fetchone() or row
    connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
    return str(row[0]) if row else None


def _made_up(column: str, sql_type: str) -> str:
    if sql_type == "uuid":
        return f"'{uuid.uuid4()}'"
    if sql_type == "text":
        return f"'{_PLAUSIBLE_TEXT.get(column) or f'Probe {secrets.randbelow(10**9)}a'}'"
    return _PLAUSIBLE.get(sql_type, "1")
