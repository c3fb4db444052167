"""The view `mirror_status`: a type's standing as a sync or a load last found it."""

from typing import NamedTuple

import msgspec

from db.connection import Connection, exists, one_value
from db.imports import standing
from db.mirror import Mirror
from db.model.data_types import DataType
from db.model.tables import MIRROR_STATUS, SIGHTINGS, TYPES


class Row(NamedTuple):
    entity_type: str
    dump: str | None
    dump_time: float | None
    checked_at: float | None
    is_current: bool
    reason: str | None


def note(connection: Connection, data_type: DataType, *, with_catalogue: bool) -> None:
    # First, so that the view takes any write that the standing may have missed for a later one.
    last_sighting = one_value(connection, f"SELECT coalesce(max(id), 0) FROM {SIGHTINGS}")
    current = standing.read(connection, data_type, with_catalogue=with_catalogue)
    own = current.mirror or Mirror(with_catalogue)
    if own.with_catalogue != with_catalogue:
        current = standing.read(connection, data_type, with_catalogue=own.with_catalogue)
    made_at = current.dump and current.dump.made_at
    checked = {
        "dump": current.dump and str(current.dump),
        "dump_time": made_at and made_at.timestamp(),
        "as_of": current.as_of,
        "asked_at": own.asked_at,
        "max_age": own.max_age_days * 86400,
        "reason": next((gap.reason for gap in current.gaps(own.latest)), None),
        "tables": current.table_names,
        "last_sighting": last_sighting,
    }
    statement = f"""
        INSERT INTO {TYPES} (checked, data_type) VALUES (%s::jsonb, %s)
        ON CONFLICT (data_type) DO UPDATE SET checked = excluded.checked
    """
    connection.execute(statement, [msgspec.json.encode(checked), data_type.name])


def read(connection: Connection) -> list[Row]:
    if not exists(connection, MIRROR_STATUS):
        return []
    rows = connection.execute(
        f"""
        SELECT entity_type, dump, extract(epoch FROM dump_time), extract(epoch FROM checked_at),
            is_current, reason
        FROM {MIRROR_STATUS} ORDER BY 1
        """
    )
    return [Row(*row) for row in rows]
