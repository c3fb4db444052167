"""External links: a record's rows are exactly the links it lists that have not ended."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from db.connection import Connection
from db.model.data_types import DataType
from db.model.records import Record
from db.model.tables import LINKS
from db.tables.bulk import array, copy_rows, delete_rows

# The columns of LINKS. A plain tuple, because a first import makes millions.
LinkRow = tuple[str, str, str, str]


class Difference(NamedTuple):
    missing: list[LinkRow]
    stale: dict[int, str]  # row id to MBID

    def mbids(self) -> set[str]:
        return {mbid for mbid, *_ in self.missing} | set(self.stale.values())


def stored_rows(connection: Connection, data_type: DataType, mbids: Collection[str]) -> dict[LinkRow, int]:
    """With their ids."""
    entity = data_type.entity
    rows = connection.execute(
        f"SELECT id, mbid, service_name, url FROM {LINKS} WHERE mbid = ANY (%s::uuid[]) AND entity_type = %s",
        [array(mbids), entity],
    )
    return {(mbid, entity, service, url): row_id for row_id, mbid, service, url in rows.fetchall()}


def compare(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> Difference:
    """Only the `known` MBIDs can have rows already."""
    entity = data_type.entity
    listed = [(record.mbid, entity, service, url) for record in records for service, url in record.links]
    if not known:
        return Difference(listed, {})
    stored = stored_rows(connection, data_type, known)
    missing = [link for link in listed if stored.pop(link, None) is None]
    return Difference(missing, {row_id: mbid for (mbid, *_), row_id in stored.items()})


def synchronize(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> Difference:
    """The caller holds the records' entity rows locked, which keeps other writers off these rows."""
    difference = compare(connection, data_type, records, known)
    delete_rows(connection, LINKS, list(difference.stale))
    copy_rows(connection, LINKS, difference.missing)
    return difference
