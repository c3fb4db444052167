"""Each import's state: what it has seen, whether it is complete, and whether records went missing."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from db.bulk import array
from db.connection import IMPORTS, SIGHTINGS, Connection, one_value
from db.data_types import DataType, find_data_type
from db.messages import Marker

# Another instance can take the marker this long before we read the records that were ahead of it.
_OVERTAKE_SECONDS = 2


class Counts(msgspec.Struct):
    inserted: int = 0
    updated: int = 0
    unchanged: int = 0
    dead_lettered: int = 0
    skipped: int = 0  # relations and links, not records

    @property
    def stored(self) -> int:
        return self.inserted + self.updated + self.unchanged

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(*map(msgspec.structs.astuple, (self, other)), strict=True)))


class Import(msgspec.Struct):
    id: int
    started_at: float
    completed_at: float | None
    version: str | None
    partial: bool
    inserted: int
    updated: int
    unchanged: int
    dead_lettered: int
    expected: int | None  # the publisher's estimate until a marker announces the total
    shortfall: int | None
    vanished: int | None
    needs_count: bool

    @property
    def handled(self) -> int:
        return self.inserted + self.updated + self.unchanged + self.dead_lettered


@dataclass
class Origin:
    """What a consumer knows about where a batch stands in the stream."""

    instance: str
    busy_for: float = 0.0  # seconds since it last had nothing in hand
    expected: int | None = None


@dataclass
class Sighting:
    fresh: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)  # redelivered or replayed: perhaps counted already


def recent(connection: Connection, data_type: DataType, limit: int = 5) -> list[Import]:
    """The latest imports, newest first."""
    columns = ", ".join(
        f"extract(epoch FROM {name})::float8" if name.endswith("_at") else name
        for name in Import.__struct_fields__
    )
    rows = connection.execute(
        f"SELECT {columns} FROM {IMPORTS} WHERE data_type = %s ORDER BY id DESC LIMIT %s",
        [data_type.name, limit],
    )
    return [Import(*row) for row in rows]


def last_complete(newest_first: Iterable[Import]) -> Import | None:
    return next((each for each in newest_first if each.completed_at), None)


def note_batch(
    connection: Connection, data_type: DataType, sighting: Sighting, counts: Counts, origin: Origin
) -> None:
    """The last step of a write, because it locks the import's row until the commit."""
    latest = _lock_latest(connection, data_type, origin)
    if latest is None or (latest.complete and sighting.fresh and not latest.overtook_us):
        latest = _open(connection, data_type)
    for mbids, fresh in ((sighting.fresh, True), (sighting.repeated, False)):
        if mbids:
            # A repeat that the complete import does not need may be the next one's first delivery.
            carry = latest.complete and not fresh and not latest.short
            connection.execute(
                f"INSERT INTO {SIGHTINGS} (import_id, fresh, carry, mbids) VALUES (%s, %s, %s, %s::uuid[])",
                [latest.id, fresh, carry, array(mbids)],
            )
    connection.execute(
        f"""
        UPDATE {IMPORTS} SET inserted = inserted + %(inserted)s, updated = updated + %(updated)s,
            unchanged = unchanged + %(unchanged)s, dead_lettered = dead_lettered + %(dead_lettered)s,
            expected = CASE WHEN completed_at IS NULL THEN coalesce(%(expected)s, expected) ELSE expected END,
            needs_count = needs_count OR shortfall > 0 IS TRUE
        WHERE id = %(id)s
        """,
        {**msgspec.structs.asdict(counts), "expected": origin.expected, "id": latest.id},
    )


def apply_marker(
    connection: Connection, data_type: DataType, marker: Marker, digest: int, repeated: bool, origin: Origin
) -> None:
    latest = _lock_latest(connection, data_type, origin)
    is_open = latest is not None and not latest.complete
    closed = connection.execute(
        f"SELECT id, marker_digest, version FROM {IMPORTS}"
        " WHERE data_type = %s AND completed_at IS NOT NULL ORDER BY id DESC LIMIT 1",
        [data_type.name],
    ).fetchone()
    closed_id, closed_digest, closed_version = closed or (None, None, None)

    if marker.type == "file_complete":
        announced, version = marker.total_processed, None
        if digest == closed_digest and (repeated or not is_open):
            return
    else:
        totals = (marker.record_counts or {}).items()
        announced = next((total for name, total in totals if find_data_type(name) is data_type), None)
        version = marker.version or ""
        if closed and closed_version in (None, version):
            _announce(connection, closed_id, announced, version)
            return
        if not (announced or (is_open and marker.record_counts is None)):
            return  # that extraction did not include this type

    target = latest if latest and is_open else _open(connection, data_type)
    connection.execute(
        f"UPDATE {IMPORTS} SET completed_at = clock_timestamp(), closed_by = %s, marker_digest = %s,"
        " partial = %s, expected = NULL, needs_count = true WHERE id = %s",
        [origin.instance, digest, bool(marker.partial), target.id],
    )
    _announce(connection, target.id, announced, version)
    connection.execute(
        f"DELETE FROM {SIGHTINGS}"
        f" WHERE import_id IN (SELECT id FROM {IMPORTS} WHERE data_type = %s AND id < %s)",
        [data_type.name, target.id],
    )


def count_shortfall(connection: Connection, finished: Import) -> int:
    """How many announced records never came. A repeat counts only if its MBID came no other way."""
    seen = f"SELECT unnest(mbids) FROM {SIGHTINGS} WHERE import_id = %(id)s AND"
    shortfall = finished.expected or 0
    for query in (
        f"SELECT coalesce(sum(cardinality(mbids)), 0) FROM {SIGHTINGS} WHERE import_id = %(id)s AND fresh",
        f"SELECT count(*) FROM ({seen} NOT fresh EXCEPT {seen} fresh) AS repeated_only",
    ):
        if shortfall > 0:
            shortfall -= one_value(connection, query, {"id": finished.id})
    return max(shortfall, 0)


@dataclass
class _Latest:
    id: int
    complete: bool
    short: bool
    overtook_us: bool  # another instance closed it while we still held records of it


def _lock_latest(connection: Connection, data_type: DataType, origin: Origin) -> _Latest | None:
    # An advisory lock, because there may be no row to lock yet, or a newer one by the time we have it.
    connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"{IMPORTS} {data_type.name}"])
    row = connection.execute(
        f"""
        SELECT id, completed_at IS NOT NULL, coalesce(shortfall > 0, needs_count),
            closed_by <> %s AND completed_at > now() - make_interval(secs => %s)
        FROM {IMPORTS} WHERE data_type = %s ORDER BY id DESC LIMIT 1
        """,
        [origin.instance, origin.busy_for + _OVERTAKE_SECONDS, data_type.name],
    ).fetchone()
    return _Latest(row[0], row[1], row[2], bool(row[2] and row[3])) if row else None


def _open(connection: Connection, data_type: DataType) -> _Latest:
    opened = one_value(
        connection, f"INSERT INTO {IMPORTS} (data_type) VALUES (%s) RETURNING id", [data_type.name]
    )
    connection.execute(
        f"""
        INSERT INTO {SIGHTINGS} (import_id, fresh, carry, mbids)
        SELECT %(opened)s, false, false, mbids FROM {SIGHTINGS} WHERE carry AND import_id =
            (SELECT max(id) FROM {IMPORTS} WHERE data_type = %(type)s AND id < %(opened)s)
        """,
        {"opened": opened, "type": data_type.name},
    )
    return _Latest(opened, complete=False, short=False, overtook_us=False)


def _announce(connection: Connection, import_id: int, announced: int | None, version: str | None) -> None:
    connection.execute(
        f"""
        UPDATE {IMPORTS} SET version = %(version)s, expected = greatest(expected, %(announced)s::bigint),
            needs_count = needs_count OR %(announced)s::bigint > coalesce(expected, 0) IS TRUE
        WHERE id = %(id)s
        """,
        {"id": import_id, "announced": announced, "version": version},
    )
