"""External links: a record's rows are exactly the links it lists."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from db.bulk import array, copy_rows, delete_rows
from db.connection import LINKS, Connection
from db.data_types import DataType
from db.records import Record


class Difference(NamedTuple):
    missing: list[tuple[str, str, str, str]]
    stale: dict[int, str]  # row id to MBID


def compare(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> Difference:
    """Only the `known` MBIDs can have rows already."""
    entity = data_type.entity
    stored: dict[tuple[str, ...], int] = {}
    if known:
        rows = connection.execute(
            f"SELECT mbid, entity_type, service_name, url, id FROM {LINKS}"
            " WHERE mbid = ANY (%s::uuid[]) AND entity_type = %s",
            [array(known), entity],
        )
        stored = {row[:4]: row[4] for row in rows.fetchall()}
    missing = [(record.mbid, entity, service, url) for record in records for service, url in record.links]
    if stored:
        missing = [link for link in missing if stored.pop(link, None) is None]
    return Difference(missing, {row_id: link[0] for link, row_id in stored.items()})


def synchronize(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> None:
    """The caller holds the records' entity rows locked, which keeps other writers off these rows."""
    missing, stale = compare(connection, data_type, records, known)
    delete_rows(connection, LINKS, list(stale))
    copy_rows(connection, LINKS, ("mbid", "entity_type", "service_name", "url"), missing)
