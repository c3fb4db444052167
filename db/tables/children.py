"""The catalogue's child tables: an entity's rows are exactly those that its latest line lists."""

from collections.abc import Collection, Sequence

from db.connection import Connection
from db.model.data_types import DataType
from db.model.records import Record
from db.tables.bulk import array, copy_rows


def delete(connection: Connection, data_type: DataType, mbids: Collection[str]) -> None:
    for table in data_type.child_tables if mbids else ():
        connection.execute(
            f"DELETE FROM {table} WHERE {table.owner_column} = ANY (%s::uuid[])", [array(mbids)]
        )


def insert(connection: Connection, data_type: DataType, records: Sequence[Record]) -> None:
    for table in data_type.child_tables:
        rows: list[object] = []
        for record in records:
            assert record.catalogue
            rows += table.rows(record.mbid, record.catalogue.line)
        copy_rows(connection, table, rows)
