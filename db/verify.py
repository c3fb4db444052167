"""Compare columns, links and relationships with what each record's `data` says, and mend them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from db import links, relationships
from db.bulk import array, select_from_json
from db.connection import LINKS, RELATIONSHIPS, Connection, Database, one_value
from db.data_types import DATA_TYPES, DataType
from db.entities import pages, read_records
from db.errors import retrying_contention
from db.records import Record
from db.writer import synchronize_children

_PAGE_ROWS = 2000
_ORPHAN_ROWS = 500_000
_ENDS = {
    LINKS: [("mbid", "entity_type")],
    RELATIONSHIPS: [(f"{end}_mbid", f"{end}_entity_type") for end in ("source", "target")],
}


@dataclass
class Page:
    """The MBIDs of the records with each kind of difference."""

    checked: int = 0
    differences: dict[str, set[str]] = field(default_factory=dict)


def count_rows(database: Database, data_type: DataType) -> int:
    with database.reading() as connection:
        return int(one_value(connection, f"SELECT count(*) FROM {data_type.table}"))


def verify_records(database: Database, data_type: DataType, *, repair: bool) -> Iterator[Page]:
    last: str | None = None
    while True:
        with database.reading() as connection:
            sizes = connection.execute(
                f"SELECT mbid, pg_column_size(data) FROM {data_type.table}"
                f" WHERE %(last)s::uuid IS NULL OR mbid > %(last)s ORDER BY mbid LIMIT {_PAGE_ROWS}",
                {"last": last},
            ).fetchall()
        if not sizes:
            return
        last = sizes[-1][0]
        for mbids in pages(sizes):
            with database.reading() as connection:
                page = _compare(connection, data_type, mbids)
            wrong = {
                mbid for kind, found in page.differences.items() if kind != "unreadable" for mbid in found
            }
            if repair and wrong:
                retrying_contention(_repair, database, data_type, wrong)
            if repair and (unreadable := page.differences["unreadable"]):
                retrying_contention(_forget_digests, database, data_type, unreadable)
            yield page


def verify_orphans(database: Database, table: str, *, repair: bool) -> int:
    """Count, and perhaps delete, the links or relationships that have no stored record at any end."""
    orphaned = " AND ".join(
        f"NOT EXISTS (SELECT FROM {data_type.table} AS entity"
        f" WHERE entity.mbid = child.{mbid} AND child.{entity_type} = '{data_type.entity}')"
        for mbid, entity_type in _ENDS[table]
        for data_type in DATA_TYPES.values()
    )
    total, last = 0, -(2**63)
    while True:
        with database.reading() as connection:
            query = f"SELECT id FROM {table} AS child WHERE id > %s AND {orphaned} ORDER BY id LIMIT %s"
            ids = [row_id for (row_id,) in connection.execute(query, [last, _ORPHAN_ROWS])]
        total += len(ids)
        for at in range(0, len(ids) if repair else 0, _PAGE_ROWS):
            retrying_contention(_delete_orphans, database, table, orphaned, ids[at : at + _PAGE_ROWS])
        if len(ids) < _ORPHAN_ROWS:
            return total
        last = ids[-1]


def _delete_orphans(database: Database, table: str, orphaned: str, ids: Sequence[int]) -> None:
    with database.connected() as connection, connection.transaction():
        # Lock, then look again: a record that lists one of these rows may be arriving right now.
        among = [array(map(str, ids))]
        connection.execute("SET LOCAL lock_timeout = 400")
        connection.execute(f"SELECT FROM {table} WHERE id = ANY (%s::bigint[]) FOR UPDATE", among)
        connection.execute(
            f"DELETE FROM {table} AS child WHERE id = ANY (%s::bigint[]) AND {orphaned}", among
        )


def _compare(connection: Connection, data_type: DataType, mbids: Sequence[str]) -> Page:
    connection.execute("SET LOCAL enable_seqscan = off")
    found = dict(read_records(connection, data_type, mbids))
    records = [record for record in found.values() if record]
    missing, stale = links.compare(connection, data_type, records, [record.mbid for record in records])
    wrong_columns = connection.execute(
        f"SELECT mbid FROM {data_type.table} AS stored JOIN {_expected(data_type)} USING (mbid)"
        f" WHERE {_columns_differ(data_type)}",
        [_expected_rows(records)],
    )
    differences = {
        "columns": {mbid for (mbid,) in wrong_columns},
        "links": {link[0] for link in missing} | set(stale.values()),
        "relationships": relationships.find_wrong(connection, data_type, records),
        "unreadable": {mbid for mbid, record in found.items() if record is None},
    }
    return Page(len(found), differences)


def _repair(database: Database, data_type: DataType, mbids: set[str]) -> None:
    with database.writing(data_type) as connection:
        connection.execute(
            f"SELECT FROM {data_type.table} WHERE mbid = ANY (%s::uuid[]) ORDER BY mbid FOR UPDATE",
            [array(mbids)],
        )
        records = [record for _, record in read_records(connection, data_type, mbids) if record]
        assignments = ", ".join(f"{name} = expected.{name}" for name in data_type.columns)
        # It may be `data` that was edited, so the next message must not be skipped as unchanged.
        connection.execute(
            f"UPDATE {data_type.table} AS stored SET {assignments}, digest = NULL, mapping = NULL"
            f" FROM {_expected(data_type)}"
            f" WHERE stored.mbid = expected.mbid AND {_columns_differ(data_type)}",
            [_expected_rows(records)],
        )
        synchronize_children(connection, data_type, records, [record.mbid for record in records])


def _forget_digests(database: Database, data_type: DataType, mbids: set[str]) -> None:
    """Let the next message replace an unreadable `data`, where it would be skipped as unchanged."""
    with database.writing(data_type) as connection:
        connection.execute(
            f"UPDATE {data_type.table} SET digest = NULL, mapping = NULL"
            " WHERE mbid = ANY (%s::uuid[]) AND digest IS NOT NULL",
            [array(mbids)],
        )


def _expected(data_type: DataType) -> str:
    return f"({select_from_json({'mbid': 'uuid', **data_type.columns})}) AS expected"


def _expected_rows(records: Sequence[Record]) -> bytes:
    return msgspec.json.encode([(record.mbid, *record.values) for record in records])


def _columns_differ(data_type: DataType) -> str:
    stored, expected = (
        ", ".join(f"{row}.{name}" for name in data_type.columns) for row in ("stored", "expected")
    )
    return f"({stored}) IS DISTINCT FROM ({expected})"
