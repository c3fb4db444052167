"""The catalogue's child tables: an entity's rows are exactly those that its latest line lists."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from db.connection import Connection
from db.model.data_types import DataType
from db.model.records import Record
from db.tables.bulk import array, copy_json_lines

_RECORDS_A_WRITE = 100


class Holding(NamedTuple):
    """A line holds a copy of an entity."""

    mbid: str
    holder: str


def delete(connection: Connection, data_type: DataType, mbids: Collection[str]) -> set[Holding]:
    """Returns the copies that those rows stood for."""
    held: set[Holding] = set()
    embedding = data_type.embedded and data_type.embedded.embedding
    for table in data_type.child_tables if mbids else ():
        statement = f"DELETE FROM {table} WHERE {table.owner_column} = ANY (%s::uuid[])"
        if embedding and table is embedding.table:
            rows = connection.execute(
                f"{statement} RETURNING {embedding.column}, {table.owner_column}", [array(mbids)]
            )
            held = {Holding(mbid, holder) for mbid, holder in rows.fetchall() if mbid}
        else:
            connection.execute(statement, [array(mbids)])
    return held


def insert(connection: Connection, data_type: DataType, records: Sequence[Record]) -> None:
    entries = [record.catalogue for record in records if record.catalogue]
    groups = [entries[first : first + _RECORDS_A_WRITE] for first in range(0, len(entries), _RECORDS_A_WRITE)]
    for at, table in enumerate(data_type.child_tables):
        parts = [b"".join([entry.child_rows[at] for entry in group]) for group in groups]
        copy_json_lines(connection, table, list(filter(None, parts)))
