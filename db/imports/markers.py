"""The beginning and the end of an import.

An origin says which import a record or a marker belongs to. The pipeline's messages have none, so this is
also the one place that works their imports out: one runs from a record to the next `file_complete`.
"""

from dataclasses import dataclass

import msgspec

from db import ordering
from db.connection import Connection, one_value
from db.imports import ledger
from db.model.data_types import DataType, find_any_type
from db.model.envelopes import Arrival, Origin
from db.model.imports import Import, ImportState
from db.model.messages import Marker
from db.model.tables import IMPORTS, SIGHTINGS
from db.model.versions import DumpVersion
from db.tables import changes


@dataclass(frozen=True)
class Ending:
    """A marker, and how it came."""

    marker: Marker
    origin: Origin | None = None
    digest: int | None = None  # of its message, by which a redelivery is recognized
    arrival: Arrival = Arrival.FRESH


def import_for(connection: Connection, data_type: DataType, origin: Origin | None) -> Import:
    """The import that a record with this origin belongs to. It is opened if need be, and may be outdated."""
    found = ledger.find_or_open(connection, data_type, origin)
    entry = found.entry
    if found.is_new:
        changes.forget_restored(connection)
    if origin and found.is_new:
        ordering.note_beginning(connection, data_type, origin)
    if entry.state is ImportState.RUNNING and (newer := ordering.newer_dump(connection, data_type, origin)):
        entry.state = ImportState.OUTDATED
        entry.reason = f"its dump is older than {newer}, which is stored; --allow-older goes back on purpose"
        ledger.update(connection, entry.id, state=entry.state.value, reason=entry.reason)
    return entry


def apply(connection: Connection, data_type: DataType, ending: Ending) -> None:
    if ending.arrival is Arrival.REPLAYED:
        return  # out of its place in the stream, it would end the wrong import
    if ending.marker.type == "extraction_complete":
        if ending.origin is None:  # an import with an origin has been told all that this says
            _end_extraction(connection, data_type, ending.marker)
    elif ending.origin or not _undo_repeat(connection, data_type, ending):
        entry = import_for(connection, data_type, ending.origin)
        if not entry.completed_at:
            _complete(connection, entry, ending, ending.marker.total_processed)


def _complete(connection: Connection, entry: Import, ending: Ending, announced: int | None) -> None:
    state = entry.state if entry.state is ImportState.OUTDATED else ImportState.COUNTING
    connection.execute(
        f"""
        UPDATE {IMPORTS} SET completed_at = clock_timestamp(), state = %s, expected = %s, marker_digest = %s,
            partial = partial OR %s
        WHERE id = %s
        """,
        [state.value, announced, ending.digest, bool(ending.marker.partial), entry.id],
    )


def _undo_repeat(connection: Connection, data_type: DataType, ending: Ending) -> bool:
    """Whether this marker has been applied before. The records that came back with it are then given back."""
    ended = ledger.newest(connection, data_type, "marker_digest = %s", [ending.digest])
    current = ledger.open_without_origin(connection, data_type)
    if not ended or (current and ending.arrival is Arrival.FRESH):
        return False
    if current:
        connection.execute(
            f"""
            UPDATE {SIGHTINGS} SET import_id = %(ended)s WHERE import_id = %(current)s AND id > (
                SELECT coalesce(max(id), 0) FROM {SIGHTINGS}
                WHERE import_id = %(current)s AND arrival = %(fresh)s
            )
            """,
            {"ended": ended.id, "current": current.id, "fresh": Arrival.FRESH.value},
        )
        ledger.update(connection, ended.id, last_write=max(ended.last_write, current.last_write))
        connection.execute(
            f"DELETE FROM {IMPORTS} WHERE id = %(id)s"
            f" AND NOT EXISTS (SELECT FROM {SIGHTINGS} WHERE import_id = %(id)s)",
            {"id": current.id},
        )
    return True


def _end_extraction(connection: Connection, data_type: DataType, marker: Marker) -> None:
    """`extraction_complete` comes hours after `file_complete`, so the next import may have begun."""
    totals = (marker.record_counts or {}).items()
    announced = next((total for name, total in totals if find_any_type(name) is data_type), None)
    if announced is None and marker.record_counts is not None:
        return  # that extraction did not include this type
    name = marker.version or ""
    ended = ledger.newest(connection, data_type, "key IS NULL AND completed_at IS NOT NULL")
    current = ledger.open_without_origin(connection, data_type)
    is_running = current is not None and current.state is ImportState.RUNNING

    if ended and ended.version in (None, name):
        entry = ended
        if (announced or 0) > (entry.expected or 0):
            ledger.update(connection, entry.id, expected=announced)
            ledger.count_again(connection, entry)
    elif is_running or (announced and ended and not _written_by_another_since(connection, data_type, ended)):
        entry = import_for(connection, data_type, None)  # its `file_complete` was lost, or all of it
        _complete(connection, entry, Ending(marker), announced)
    else:
        return  # the service that we replace took that import
    ledger.update(connection, entry.id, version=name)
    if (version := DumpVersion.from_name(name)) and not version.is_hourly:
        ordering.note_dump(connection, data_type, version)
        ledger.update(connection, entry.id, dump_version=msgspec.json.encode(version))


def _written_by_another_since(connection: Connection, data_type: DataType, ended: Import) -> bool:
    rows = f"SELECT FROM {data_type.table} WHERE mapping IS NULL AND updated_at > to_timestamp(%s)"
    query = f"SELECT EXISTS ({rows})"
    return bool(one_value(connection, query, [ended.completed_at]))
