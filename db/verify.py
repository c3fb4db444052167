"""Compare columns, links and relationships with what each record's `data` says, and mend them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

import msgspec

from db.connection import Connection, Database, one_value
from db.imports import marks
from db.model.data_types import DataType
from db.model.records import Listed, Listing, Record
from db.model.tables import LINKS, RELATIONSHIPS
from db.retrying import retrying_contention
from db.tables import links, relationships
from db.tables.bulk import array, select_from_json
from db.tables.changes import ChangeKind, Log
from db.tables.entities import pages, read_records
from db.tables.relationships import End, Row

_PAGE_ROWS = 2000
_MOST_MISSING = 100_000


class Difference(StrEnum):
    COLUMNS = "columns"
    LINKS = "links"
    RELATIONSHIPS = "relationships"
    UNREADABLE = "unreadable"  # its `data` is, so nothing can be compared or mended
    DAMAGED = "damaged"  # it has no `data`, and its row, links or relationships are not as they were stored


_UNMENDABLE = (Difference.UNREADABLE, Difference.DAMAGED)


@dataclass
class Page:
    """The MBIDs of the records with each kind of difference."""

    checked: int = 0
    differences: dict[Difference, set[str]] = field(default_factory=dict)

    def mendable(self) -> set[str]:
        kinds = [mbids for kind, mbids in self.differences.items() if kind not in _UNMENDABLE]
        return set().union(*kinds)


def count_rows(database: Database, data_type: DataType) -> int:
    with database.reading() as connection:
        return int(one_value(connection, f"SELECT count(*) FROM {data_type.table}"))


def verify_records(database: Database, data_type: DataType, *, repair: bool) -> Iterator[Page]:
    if data_type.embedding:
        yield from _verify_copies(database, data_type, repair=repair)
        return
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
            if repair and (wrong := page.mendable()):
                retrying_contention(partial(_repair, database, data_type, wrong))
            yield page


def _verify_copies(database: Database, data_type: DataType, *, repair: bool) -> Iterator[Page]:
    """Only their lines can mend them, so a repair sees to it that those are read again."""
    assert data_type.embedding
    host, column = data_type.embedding.table, data_type.embedding.column
    with database.reading() as connection:
        rows = connection.execute(
            f"SELECT DISTINCT {column} FROM {host} AS host WHERE {column} IS NOT NULL"
            f" AND NOT EXISTS (SELECT FROM {data_type.table} WHERE mbid = host.{column})"
            f" LIMIT {_MOST_MISSING}"
        )
        page = Page(0, {Difference.DAMAGED: {mbid for (mbid,) in rows}})
    last = None
    while True:
        if repair and page.differences[Difference.DAMAGED]:
            with database.writing() as connection:
                marks.note_damage(connection, [data_type, data_type.embedding.host], data_type.table)
        yield page
        with database.reading() as connection:
            connection.execute("SET LOCAL enable_seqscan = off")
            stored = connection.execute(
                f"SELECT mbid, digest IS NOT NULL, links_digest, relationships_digest FROM {data_type.table}"
                f" WHERE %(last)s::uuid IS NULL OR mbid > %(last)s ORDER BY mbid LIMIT {_PAGE_ROWS}",
                {"last": last},
            ).fetchall()
            if not stored:
                return
            last = stored[-1][0]
            expected = {mbid: digests for mbid, has_digests, *digests in stored if has_digests}
            found = _listed_digests(connection, data_type, expected)
        page = Page(
            len(stored), {Difference.DAMAGED: {mbid for mbid in expected if found[mbid] != expected[mbid]}}
        )


def _listed_digests(
    connection: Connection, data_type: DataType, mbids: Collection[str]
) -> dict[str, list[int | None]]:
    """Of the links and of the relationships that each has in the tables."""
    records = {mbid: Record(mbid) for mbid in mbids}
    for mbid, _, service, url in links.stored_rows(connection, data_type, mbids):
        records[mbid].links.add((service, url))
    for end in End:
        for row in relationships.stored_rows(
            connection, data_type, end, mbids, f"{end}_listing >= {Listing.CURRENT}"
        ):
            listing = Listing(row.own or 0)
            if row.agrees_with(listing):
                end.listings(records[end.mbid(row.key)])[row.key] = listing is Listing.ENDED
    return {mbid: list(Listed.by(record, data_type.entity).digests) for mbid, record in records.items()}


def _compare(connection: Connection, data_type: DataType, mbids: Sequence[str]) -> Page:
    connection.execute("SET LOCAL enable_seqscan = off")
    found = dict(read_records(connection, data_type, mbids))
    records = [record for record in found.values() if record]
    readable = [record.mbid for record in records]
    wrong_columns = connection.execute(
        f"SELECT mbid FROM {data_type.table} AS stored JOIN {_expected(data_type)} USING (mbid)"
        f" WHERE {_columns_differ(data_type)}",
        [_expected_rows(records)],
    )
    differences = {
        Difference.COLUMNS: {mbid for (mbid,) in wrong_columns},
        Difference.LINKS: links.compare(connection, data_type, records, readable).mbids(),
        Difference.RELATIONSHIPS: {
            mbid for end in End for mbid in _with_wrong_relationships(connection, data_type, records, end)
        },
        Difference.UNREADABLE: {mbid for mbid, record in found.items() if record is None},
    }
    return Page(len(found), differences)


def _with_wrong_relationships(
    connection: Connection, data_type: DataType, records: Sequence[Record], end: End
) -> Iterator[str]:
    """The MBIDs that are that end of a missing, stale or wrongly ended row."""
    unstored = relationships.merged_listings(records, end)
    undecided: list[Row] = []
    for row in relationships.stored_rows(connection, data_type, end, [record.mbid for record in records]):
        listing = Listing.of(unstored.pop(row.key, None))
        if row.own is None:  # a row that another program made is not wrong for saying nothing
            row = row._replace(own=listing)
        if row.agrees_with(listing):
            continue
        if row.other is None and max(row.own or 0, Listing.DROPPED) == listing:
            undecided.append(row)
        else:
            yield end.mbid(row.key)
    for row, other in relationships.listings_of(connection, end.other, undecided):
        own = Listing(max(row.own or 0, Listing.DROPPED))
        if other is not None and not row._replace(other=other).agrees_with(own):
            yield end.mbid(row.key)
    yield from map(end.mbid, unstored)


def _repair(database: Database, data_type: DataType, mbids: set[str]) -> None:
    with database.writing([data_type.table, LINKS, RELATIONSHIPS]) as connection:
        connection.execute(
            f"SELECT FROM {data_type.table} WHERE mbid = ANY (%s::uuid[]) ORDER BY mbid FOR UPDATE",
            [array(mbids)],
        )
        records = [record for _, record in read_records(connection, data_type, mbids) if record]
        assignments = ", ".join(f"{name} = expected.{name}" for name in data_type.columns)
        connection.execute(
            f"UPDATE {data_type.table} AS stored SET {assignments} FROM {_expected(data_type)}"
            f" WHERE stored.mbid = expected.mbid AND {_columns_differ(data_type)}",
            [_expected_rows(records)],
        )
        readable = [record.mbid for record in records]
        links.synchronize(connection, data_type, records, readable)
        log = Log(touched=relationships.synchronize(connection, data_type, records, readable))
        log.note(connection, data_type, ChangeKind.CHANGED, readable)
        log.note_touched(connection)


def _expected(data_type: DataType) -> str:
    return f"({select_from_json({'mbid': 'uuid', **data_type.columns})}) AS expected"


def _expected_rows(records: Sequence[Record]) -> bytes:
    return msgspec.json.encode([(record.mbid, *record.values) for record in records])


def _columns_differ(data_type: DataType) -> str:
    stored = ", ".join(f"stored.{name}" for name in data_type.columns)
    expected = ", ".join(f"expected.{name}" for name in data_type.columns)
    return f"({stored}) IS DISTINCT FROM ({expected})"
