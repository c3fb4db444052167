"""The catalogue's child tables: an entity's rows are exactly those that its latest line lists."""

from collections.abc import Collection, Sequence

from db.connection import Connection
from db.model.data_types import DataType
from db.model.records import Record
from db.tables.bulk import array, copy_json_lines

_RECORDS_A_WRITE = 100


def delete(connection: Connection, data_type: DataType, mbids: Collection[str]) -> None:
    if not mbids:
        return
    for table in data_type.child_tables:
        connection.execute(
            f"DELETE FROM {table} WHERE {table.owner_column} = ANY (%s::uuid[])", [array(mbids)]
        )


def insert(connection: Connection, data_type: DataType, records: Sequence[Record]) -> None:
    entries = [record.catalogue for record in records if record.catalogue]
    groups = [entries[first : first + _RECORDS_A_WRITE] for first in range(0, len(entries), _RECORDS_A_WRITE)]
    for at, table in enumerate(data_type.child_tables):
        parts = [b"".join([entry.child_rows[at] for entry in group]) for group in groups]
        copy_json_lines(connection, table, list(filter(None, parts)))
