"""Harmless writes that are always rolled back, to learn whether the database fails by itself."""

import secrets
import uuid
from collections.abc import Iterable, Iterator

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
        for statements in _experiments(table):
            try:
                with database.savepoint(keep=False):
                    if not connection.execute(statements).rowcount:
                        continue  # the table has no row to try
            except WriteFailed as other:
                fails_alike |= other.signature == failure.signature
            else:
                break
        else:
            if fails_alike:
                return True
    return False


def _experiments(table: Table) -> Iterator[str]:
    """Each inserts, updates and deletes a row. A user's rules may refuse the first, but hardly the second."""
    columns = ", ".join(table.columns)
    key_column = next(iter(table.columns))
    key = f"'{uuid.uuid4()}'"
    made_up = [key, *(_made_up(name, sql_type) for name, sql_type in list(table.columns.items())[1:])]
    touch = f"UPDATE {table} SET {key_column} = {key_column}"
    yield (
        f"INSERT INTO {table} ({columns}) VALUES ({', '.join(made_up)});"
        f" {touch} WHERE {key_column} = {key}; SET CONSTRAINTS ALL IMMEDIATE;"
        f" DELETE FROM {table} WHERE {key_column} = {key}"
    )
    any_row = f"ctid = (SELECT ctid FROM {table} LIMIT 1)"
    yield (
        f"WITH old AS (DELETE FROM {table} WHERE {any_row} RETURNING {columns})"
        f" INSERT INTO {table} ({columns}) SELECT * FROM old;"
        f" {touch} WHERE {any_row}; SET CONSTRAINTS ALL IMMEDIATE"
    )


def _made_up(column: str, sql_type: str) -> str:
    if sql_type == "uuid":
        return f"'{uuid.uuid4()}'"
    if sql_type == "text":
        return f"'{_PLAUSIBLE_TEXT.get(column) or f'Probe {secrets.randbelow(10**9)}a'}'"
    return _PLAUSIBLE.get(sql_type, "1")
