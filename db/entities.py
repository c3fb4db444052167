"""The four entity tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from db.bulk import array, copy_rows, select_from_json
from db.connection import Connection
from db.data_types import DataType
from db.records import MAPPING_VERSION, Record, stored_record

PAGE_BYTES = 4 * 2**20
_OWN_COLUMNS = {"digest": "bigint", "mapping": "smallint", "data": "jsonb"}


def digest(body: bytes) -> int:
    return xxh3_64_intdigest(body) - 2**63


def find_changed(connection: Connection, data_type: DataType, bodies: Mapping[str, bytes]) -> dict[str, bool]:
    """The MBIDs whose message is not the stored one, in order, each with whether it has a row."""
    rows = connection.execute(
        f"""
        SELECT incoming.mbid, stored.mbid IS NOT NULL
        FROM unnest(%s::uuid[], %s::bigint[]) AS incoming (mbid, digest)
        LEFT JOIN LATERAL (  -- the LIMIT keeps this an index lookup whatever the statistics say
            SELECT mbid, digest, mapping FROM {data_type.table} WHERE mbid = incoming.mbid LIMIT 1
        ) AS stored ON true
        WHERE (stored.digest = incoming.digest AND stored.mapping = {MAPPING_VERSION}) IS NOT TRUE
        ORDER BY incoming.mbid
        """,
        [array(bodies), array([str(digest(body)) for body in bodies.values()])],
    )
    return dict(rows.fetchall())


def insert(connection: Connection, data_type: DataType, records: Sequence[Record]) -> None:
    rows = [_row(record, record.body) for record in records]
    copy_rows(connection, data_type.table, _columns(data_type), rows)


def upsert(connection: Connection, data_type: DataType, records: Sequence[Record]) -> tuple[int, int]:
    """Lock the records' rows and rewrite those that differ. Returns how many were new, and changed."""
    if not records:
        return 0, 0
    columns = _columns(data_type)
    assignments = ", ".join(f"{name} = excluded.{name}" for name in columns if name != "mbid")
    rows = connection.execute(
        f"""
        INSERT INTO {data_type.table} AS stored ({", ".join(columns)}) {select_from_json(columns)}
        ON CONFLICT (mbid) DO UPDATE SET {assignments},
            updated_at = CASE WHEN stored.data = excluded.data THEN stored.updated_at ELSE now() END
        WHERE stored.mapping IS DISTINCT FROM excluded.mapping OR stored.data IS DISTINCT FROM excluded.data
        RETURNING xmax = 0, xmax <> 0 AND updated_at IS NOT DISTINCT FROM now()
        """,
        [msgspec.json.encode([_row(record, msgspec.Raw(record.body)) for record in records])],
    ).fetchall()
    return sum(row[0] for row in rows), sum(row[1] for row in rows)


def read_records(
    connection: Connection, data_type: DataType, mbids: Iterable[str]
) -> Iterator[tuple[str, Record | None]]:
    """The stored record of each MBID that has a row, None if unreadable; a few megabytes at a time."""
    sizes = connection.execute(
        f"SELECT mbid, pg_column_size(data) FROM {data_type.table} WHERE mbid = ANY (%s::uuid[])",
        [array(mbids)],
    ).fetchall()
    for page in pages(sizes):
        rows = connection.execute(
            f"SELECT mbid, data::text FROM {data_type.table} WHERE mbid = ANY (%s::uuid[])", [array(page)]
        )
        for mbid, data in rows.fetchall():
            yield mbid, stored_record(data_type, mbid, data and data.encode())


def pages(sizes: Iterable[Sequence[Any]]) -> Iterator[list[str]]:
    """Group MBIDs by the stored size of their `data`, so that a run of large records is not read at once."""
    page: list[str] = []
    total = 0
    for mbid, size in sizes:
        page.append(mbid)
        # Above 2 kB the stored size is a compressed one.
        total += (size or 0) * (1 if (size or 0) < 2000 else 8)
        if total >= PAGE_BYTES:
            yield page
            page, total = [], 0
    if page:
        yield page


def changed_since(connection: Connection, data_type: DataType, times: Mapping[str, float]) -> set[str]:
    """The MBIDs whose record changed after their time, in epoch seconds."""
    rows = connection.execute(
        f"""
        SELECT mbid FROM unnest(%s::uuid[], %s::float8[]) AS asked (mbid, time)
        JOIN {data_type.table} USING (mbid) WHERE extract(epoch FROM updated_at) > time
        """,
        [array(times), array(map(repr, times.values()))],
    )
    return {mbid for (mbid,) in rows}


def _columns(data_type: DataType) -> dict[str, str]:
    return {"mbid": "uuid", **data_type.columns, **_OWN_COLUMNS}


def _row(record: Record, data: object) -> tuple[Any, ...]:
    return (record.mbid, *record.values, digest(record.body), MAPPING_VERSION, data)
