"""The stored entities that a whole dump did not contain, and that nothing has brought since."""

from db import copies
from db.connection import Connection, one_value
from db.model.data_types import DataType
from db.model.imports import Import
from db.model.tables import HOURLY, SIGHTINGS


def allow_large_sets(connection: Connection) -> None:
    connection.execute("SET LOCAL work_mem = '64MB'")


def is_removal(data_type: DataType) -> str:
    """A condition on `entity`. One that is also inside another line loses only its own."""
    return f"NOT {copies.is_on_host(data_type, 'entity.mbid')}" if data_type.embedding else "true"


def removable_rows(data_type: DataType) -> str:
    return f"{data_type.table} AS entity WHERE {_has_line(data_type)} AND {is_removal(data_type)}"


def _has_line(data_type: DataType) -> str:
    return "has_line" if data_type.embedding else "true"


def seen_after(data_type: DataType, sighting: int) -> str:
    return f"SELECT unnest(mbids) FROM {SIGHTINGS} WHERE data_type = '{data_type.name}' AND id > {sighting}"


def rows(data_type: DataType, whole: Import) -> str:
    """For a FROM clause: the MBIDs of the vanished rows, as `entity`."""
    # A row that another program wrote since the dump began has no sighting.
    is_untouched = f"(updated_at >= to_timestamp({whole.started_at})) IS NOT TRUE"
    return f"""(
        SELECT mbid FROM {data_type.table} WHERE {"has_line" if data_type.embedding else is_untouched}
        EXCEPT {seen_after(data_type, whole.began_after)}
        EXCEPT SELECT mbid FROM {HOURLY} WHERE data_type = '{data_type.name}'
    ) AS entity"""


def count(connection: Connection, data_type: DataType, whole: Import) -> int:
    query = f"SELECT count(*) FROM {rows(data_type, whole)} WHERE {is_removal(data_type)}"
    return int(one_value(connection, query))


def may_have_returned(connection: Connection, data_type: DataType, whole: Import, update: Import) -> bool:
    """Whether the update brought an old entity that the dump lacked. Far cheaper than counting again."""
    query = f"""
        WITH brought AS (SELECT unnest(mbids) AS mbid FROM {SIGHTINGS} WHERE import_id = {update.id})
        SELECT EXISTS (
            SELECT mbid FROM brought JOIN {data_type.table} USING (mbid)
            WHERE (created_at >= to_timestamp({whole.started_at})) IS NOT TRUE
            EXCEPT
            SELECT mbid FROM (SELECT unnest(mbids) AS mbid FROM {SIGHTINGS} WHERE import_id = {whole.id}) AS s
            WHERE (mbid IN (TABLE brought)) IS TRUE  -- spelled so, it is a hash lookup whatever the estimates
        )
    """
    return bool(one_value(connection, query))
