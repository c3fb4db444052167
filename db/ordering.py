"""Which version of a record wins. This is the only place that decides it.

A type has one writer, so records apply in the order in which they arrive. There are three exceptions, and
a record that falls under one is *outdated*:

1. Its dump is older than the newest full dump that has been begun.
2. An hourly dump that is newer than its dump has brought the same record, and its row is still there.
3. It is a replayed dead letter, and its record has arrived, or been missed by a full dump, since then.

Between the copies of an embedded entity, db/copies.py decides by the ages of the imports that are given here.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from db.connection import Connection, one_value
from db.imports import standing
from db.model.data_types import DataType
from db.model.envelopes import Arrival, Origin, Position
from db.model.imports import Import
from db.model.tables import HOURLY, IMPORTS, SIGHTINGS, TYPES
from db.model.versions import DumpVersion, is_older
from db.tables.bulk import array

_decode_version = msgspec.json.Decoder(DumpVersion).decode


def _newest_dump(connection: Connection, data_type: DataType) -> DumpVersion | None:
    """The newest full dump of which this type has had any record."""
    query = f"SELECT newest_dump::text FROM {TYPES} WHERE data_type = %s AND newest_dump IS NOT NULL"
    row = connection.execute(query, [data_type.name]).fetchone()
    return _decode_version(row[0]) if row else None


def newer_dump(connection: Connection, data_type: DataType, origin: Origin | None) -> DumpVersion | None:
    """Rule 1: the dump that makes every record with this origin outdated, if there is one."""
    if not (origin and origin.version):
        return None
    if origin.allow_older and origin.version.is_hourly:
        return None
    newest = _newest_dump(connection, data_type)
    return newest if newest and origin.version.is_older_than(newest) else None


def note_beginning(connection: Connection, data_type: DataType, origin: Origin) -> None:
    """Call this once for each import, before its first records are judged."""
    if not origin.version or origin.version.is_hourly:
        return
    if origin.allow_older:
        set_newest_dump(connection, data_type, None)
        connection.execute(f"DELETE FROM {HOURLY} WHERE data_type = %s", [data_type.name])
    note_dump(connection, data_type, origin.version)


def note_dump(connection: Connection, data_type: DataType, version: DumpVersion) -> None:
    newest = _newest_dump(connection, data_type)
    if newest and version.is_older_than(newest):
        return
    if newest and not newest.is_older_than(version):
        # The same dump in another form may say less about itself.
        version = DumpVersion(
            newest.sequence if version.sequence is None else version.sequence,
            version.started_at or newest.started_at,
            version.packed_at or newest.packed_at,
        )
    set_newest_dump(connection, data_type, version)


def set_newest_dump(connection: Connection, data_type: DataType, version: DumpVersion | None) -> None:
    connection.execute(
        f"UPDATE {TYPES} SET newest_dump = %s::jsonb WHERE data_type = %s",
        [version and msgspec.json.encode(version), data_type.name],
    )


def overtaken_by_hourly(
    connection: Connection, data_type: DataType, origin: Origin | None, mbids: Collection[str]
) -> set[str]:
    """Rule 2."""
    if not (origin and origin.version) or origin.allow_older:
        return set()
    has_had_hourly = f"SELECT EXISTS (SELECT FROM {HOURLY} WHERE data_type = %s)"
    if not one_value(connection, has_had_hourly, [data_type.name]):
        return set()
    rows = connection.execute(
        f"""
        SELECT dump_version::text, array_agg(mbid::text) FROM {HOURLY} AS hourly
        JOIN {IMPORTS} AS import ON import.id = hourly.import_id
        WHERE hourly.data_type = %(type)s AND mbid = ANY (%(mbids)s::uuid[])
            AND EXISTS (SELECT FROM {data_type.table} WHERE mbid = hourly.mbid)
        GROUP BY import.id
        """,
        {"type": data_type.name, "mbids": array(mbids)},
    )
    overtaken: set[str] = set()
    for hourly_version, brought in rows:
        if origin.version.is_older_than(_decode_version(hourly_version)):
            overtaken.update(brought)
    return overtaken


def note_hourly(connection: Connection, data_type: DataType, import_id: int, mbids: Collection[str]) -> None:
    connection.execute(
        f"""
        INSERT INTO {HOURLY} (data_type, mbid, import_id) SELECT %s, unnest(%s::uuid[]), %s
        ON CONFLICT (data_type, mbid) DO UPDATE SET import_id = excluded.import_id
        """,
        [data_type.name, array(sorted(mbids)), import_id],
    )


def forget_hourly_before(connection: Connection, data_type: DataType, whole: Import) -> None:
    """A whole dump has taken the place of the hourly ones before it."""
    if not whole.dump_version:
        return
    in_use = f"SELECT import_id FROM {HOURLY} WHERE data_type = %s"
    rows = connection.execute(
        f"SELECT id, dump_version::text FROM {IMPORTS} WHERE id IN ({in_use})", [data_type.name]
    )
    replaced = [
        str(import_id)
        for import_id, version in rows
        if _decode_version(version).is_older_than(whole.dump_version)
    ]
    connection.execute(
        f"DELETE FROM {HOURLY} WHERE data_type = %s AND import_id = ANY (%s::bigint[])",
        [data_type.name, array(replaced)],
    )


class _Age(NamedTuple):
    import_id: int
    version: DumpVersion | None

    def is_before(self, other: _Age) -> bool:
        if self.version and other.version:
            return is_older(self.version, other.version)
        return self.import_id < other.import_id


def _ages(connection: Connection, data_type: DataType, import_id: int) -> tuple[_Age, list[_Age]]:
    """Of that import, and of all that may have seen a line with a copy of this type."""
    assert data_type.embedding
    rows = connection.execute(
        f"""
        SELECT id, dump_version::text FROM {IMPORTS} AS import WHERE id = %s OR (
            data_type IN (%s, %s) AND has_catalogue
            AND EXISTS (SELECT FROM {SIGHTINGS} WHERE import_id = import.id)
        )
        """,
        [import_id, data_type.name, data_type.embedding.host.name],
    )
    ages = {found: _Age(found, version and _decode_version(version)) for found, version in rows}
    return ages.get(import_id, _Age(import_id, None)), list(ages.values())


def newer_imports(
    connection: Connection, data_type: DataType, import_id: int, *, goes_back: bool
) -> list[int]:
    own, ages = _ages(connection, data_type, import_id)
    newer = [each.import_id for each in ages if own.is_before(each)]
    return [each for each in newer if each > import_id] if goes_back else newer


def imports_as_new_as(connection: Connection, data_type: DataType, import_id: int) -> list[int]:
    own, ages = _ages(connection, data_type, import_id)
    return [each.import_id for each in ages if not each.is_before(own)]


def seen_by(connection: Connection, imports: Collection[int], mbids: Collection[str]) -> set[str]:
    rows = connection.execute(
        f"""
        SELECT mbid FROM (
            SELECT unnest(mbids) AS mbid FROM {SIGHTINGS} WHERE import_id = ANY (%s::bigint[])
        ) AS seen WHERE mbid = ANY (%s::uuid[])
        """,
        [array(map(str, imports)), array(mbids)],
    )
    return {mbid for (mbid,) in rows}


class _Rewrite(NamedTuple):
    time: float
    by_another_program: bool


def superseded_letters(
    connection: Connection, data_type: DataType, letters: Mapping[str, Position]
) -> set[str]:
    """Rule 3. Only a letter that names no sighting is judged by the clock: nothing else is known of it."""
    if not letters:
        return set()
    full_import = standing.read(connection, data_type).last_full
    last_seen = _last_seen(connection, data_type, letters)
    rewrites = _last_rewrites(connection, data_type, letters)
    superseded = set()
    for mbid, refused_at in letters.items():
        later_events = [last_seen[mbid]] if mbid in last_seen else []
        if full_import:
            later_events.append(Position(full_import.began_after + 1, full_import.started_at))
        rewrite = rewrites.get(mbid)
        if rewrite and (rewrite.by_another_program or refused_at.sighting is None):
            later_events.append(Position(None, rewrite.time))
        if any(_is_after(event, refused_at) for event in later_events):
            superseded.add(mbid)
    return superseded


def _is_after(event: Position, refusal: Position) -> bool:
    if event.sighting is not None and refusal.sighting is not None:
        return event.sighting > refusal.sighting
    return event.time > refusal.time


def _last_seen(
    connection: Connection, data_type: DataType, letters: Mapping[str, Position]
) -> dict[str, Position]:
    earliest = min(position.sighting or 0 for position in letters.values())
    rows = connection.execute(
        f"""
        SELECT mbid, max(id), extract(epoch FROM max(seen_at))
        FROM (
            SELECT id, seen_at, unnest(mbids) AS mbid FROM {SIGHTINGS}
            WHERE data_type = %s AND id > %s AND arrival <> %s
        ) AS seen
        WHERE mbid = ANY (%s::uuid[]) GROUP BY mbid
        """,
        [data_type.name, earliest, Arrival.REPLAYED.value, array(letters)],
    )
    return {mbid: Position(sighting, time) for mbid, sighting, time in rows}


def _last_rewrites(
    connection: Connection, data_type: DataType, mbids: Collection[str]
) -> dict[str, _Rewrite]:
    rows = connection.execute(
        f"SELECT mbid, extract(epoch FROM updated_at), mapping IS NULL FROM {data_type.table}"
        " WHERE mbid = ANY (%s::uuid[]) AND updated_at IS NOT NULL",
        [array(mbids)],
    )
    return {mbid: _Rewrite(time, is_foreign) for mbid, time, is_foreign in rows}
