"""The entity tables: one row an MBID."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import psycopg

from db.connection import Connection
from db.model.catalogue import CATALOGUE_VERSION
from db.model.data_types import DataType
from db.model.envelopes import Envelope
from db.model.messages import record_fields
from db.model.records import MAPPING_VERSION, Record, stored_record
from db.model.tables import RIVALS, Table
from db.tables import upgrading
from db.tables.bulk import array, copy_messages, select_from_json

PAGE_BYTES = 4 * 2**20


class Stored(NamedTuple):
    """What the table has for an MBID whose envelope is not, by its digest, the stored one."""

    has_row: bool
    content_digest: int | None = None  # None if the row's hashes do not settle the matter
    catalogue_digest: int | None = None  # None if it has had no line yet, or that was not asked
    copies_digest: int | None = None


ABSENT = Stored(has_row=False)


@dataclass
class Written:
    inserted: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    refreshed: list[str] = field(default_factory=list)  # written, and yet the same to a reader


def look_up(
    connection: Connection, data_type: DataType, envelopes: Sequence[Envelope], *, with_catalogue: bool
) -> dict[str, Stored]:
    """Leaves out the MBIDs whose envelope is the stored one. Takes one envelope an MBID."""
    is_trusted = f"stored.mapping = {MAPPING_VERSION}"
    if data_type.embedded and envelopes[0].has_catalogue:  # a copy that has lost must be offered again
        is_trusted += f" AND NOT EXISTS (SELECT FROM {RIVALS} WHERE holder = stored.mbid)"
    rows = connection.execute(
        f"""
        SELECT incoming.mbid, stored.mbid IS NOT NULL,
            CASE WHEN {is_trusted} THEN stored.content_digest END,
            {"stored.catalogue_digest" if with_catalogue else "NULL"},
            {"stored.copies_digest" if with_catalogue and data_type.embedded else "NULL"}
        FROM unnest(%s::uuid[], %s::bigint[]) AS incoming (mbid, digest)
        LEFT JOIN LATERAL (  -- the LIMIT keeps this an index lookup whatever the statistics say
            SELECT * FROM {data_type.table} WHERE mbid = incoming.mbid LIMIT 1
        ) AS stored ON true
        WHERE (stored.digest = incoming.digest AND {is_trusted}) IS NOT TRUE
        """,
        [array([each.mbid or "" for each in envelopes]), array([str(each.digest) for each in envelopes])],
    )
    return {
        mbid: Stored(has_row, *digests) if has_row else ABSENT for mbid, has_row, *digests in rows.fetchall()
    }


def distrust(connection: Connection, data_type: DataType, mbids: Collection[str]) -> None:
    """No record of these will pass for unchanged."""
    connection.execute(
        f"UPDATE {data_type.table} SET mapping = NULL WHERE mbid = ANY (%s::uuid[])", [array(mbids)]
    )


def table_for(data_type: DataType, record: Record) -> Table:
    return data_type.table_with_catalogue if record.catalogue else data_type.table


def insert(connection: Connection, data_type: DataType, records: Sequence[Record]) -> None:
    if records:
        rows = [_row(record, record.body) for record in records]
        copy_messages(connection, table_for(data_type, records[0]), rows)


def upsert(
    connection: Connection, data_type: DataType, records: Sequence[Record], *, rewrite: bool
) -> Written:
    """Lock the records' rows, and rewrite those that differ."""
    written = Written()
    if not records:
        return written
    table = table_for(data_type, records[0])
    differs = is_news = "stored.data IS DISTINCT FROM excluded.data"
    if records[0].catalogue:
        other_catalogue = "stored.catalogue_digest IS DISTINCT FROM excluded.catalogue_digest"
        differs += f" OR {other_catalogue}"
        if data_type.embedded:
            differs += " OR stored.copies_digest IS DISTINCT FROM excluded.copies_digest"
        is_news += f" OR ({other_catalogue} AND NOT ({upgrading.is_of_version_1(data_type)}))"
    assignments = ", ".join(f"{name} = excluded.{name}" for name in table.columns if name != "mbid")
    for selection, parameters in _selections(table, records):
        rows = connection.execute(
            f"""
            INSERT INTO {table} AS stored ({", ".join(table.columns)}) {selection}
            ON CONFLICT (mbid) DO UPDATE SET {assignments},
                updated_at = CASE WHEN {is_news} THEN now() ELSE stored.updated_at END
            WHERE {rewrite} OR stored.mapping IS DISTINCT FROM excluded.mapping OR {differs}
                OR (stored.content_digest IS NULL AND excluded.content_digest IS NOT NULL)
            RETURNING mbid, xmax = 0, updated_at = now()
            """,
            parameters,
        )
        for mbid, is_new, has_changed in rows:
            if is_new:
                written.inserted.append(mbid)
            else:
                (written.updated if has_changed else written.refreshed).append(mbid)
    return written


def _selections(table: Table, records: Sequence[Record]) -> Iterator[tuple[str, list[bytes]]]:
    """SELECTs of the records' rows, with their parameters. A large message goes alone, to save a copy."""
    small = [_row(each, msgspec.Raw(each.body)) for each in records if len(each.body) < PAGE_BYTES]
    if small:
        yield select_from_json(table.columns), [msgspec.json.encode(small)]
    for record in records:
        if len(record.body) >= PAGE_BYTES:
            selection = select_from_json(table.columns, data="%s::jsonb")
            yield selection, [record.body, msgspec.json.encode([_row(record, None)])]


def read_records(
    connection: Connection, data_type: DataType, mbids: Iterable[str]
) -> Iterator[tuple[str, Record | None]]:
    """The stored record of each MBID that has a row, None if unreadable; a few megabytes at a time."""
    sizes = connection.execute(
        f"SELECT mbid, pg_column_size(data) FROM {data_type.table} WHERE mbid = ANY (%s::uuid[])",
        [array(mbids)],
    ).fetchall()
    for page in pages(sizes):
        for mbid, data in _read_data(connection, data_type, page):
            yield mbid, stored_record(data_type, mbid, data)


def pages(sizes: Iterable[tuple[Any, ...]]) -> Iterator[list[str]]:
    """Group MBIDs by the stored size of their `data`, so that a run of large records is not read at once."""
    page: list[str] = []
    total = 0
    for mbid, size in sizes:
        page.append(mbid)
        is_compressed = (size or 0) >= 2000
        total += (size or 0) * (8 if is_compressed else 1)
        if total >= PAGE_BYTES:
            yield page
            page, total = [], 0
    if page:
        yield page


def _read_data(
    connection: Connection, data_type: DataType, mbids: Collection[str]
) -> list[tuple[str, bytes | None]]:
    """Only the fields that we know: a few kilobytes of jsonb can be a gigabyte of text, as 1e131000 shows."""
    known = array(["type", "id", "mbid", "name", *record_fields(data_type)])
    query = f"""
        SELECT mbid, CASE WHEN jsonb_typeof(data) = 'object' THEN
            (data - ARRAY(SELECT key FROM jsonb_object_keys(data) AS key WHERE key <> ALL (%s::text[])))::text
        END FROM {data_type.table} WHERE mbid = ANY (%s::uuid[])
    """
    try:
        with connection.transaction():
            rows = connection.execute(query, [known, array(mbids)]).fetchall()
    except psycopg.errors.ProgramLimitExceeded, psycopg.errors.InternalError_:
        if len(mbids) == 1:
            return [(mbid, None) for mbid in mbids]
        return [row for mbid in mbids for row in _read_data(connection, data_type, [mbid])]
    return [(mbid, data and data.encode()) for mbid, data in rows]


def _row(record: Record, data: object) -> tuple[Any, ...]:
    row = (record.mbid, *record.values, record.digest, record.content_digest, MAPPING_VERSION, data)
    if catalogue := record.catalogue:
        row = (*row, *catalogue.values, catalogue.digest, CATALOGUE_VERSION)
        if catalogue.copies_digest is not None:
            row += (catalogue.copies_digest,)
    return row
