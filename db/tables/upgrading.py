"""Rows from the catalogue's first version. Filling in what they lack is no change.

But a real change may come with it, which their digests cannot tell. So what that version stored is compared
before and after the write.
"""

from collections.abc import Collection

from db.connection import Connection
from db.model.data_types import DataType
from db.tables.bulk import array

_CREDIT = "artist_credit, artist_mbids"
_PARTY = "country, genres, isnis, ipis"
# Beside `data`, which is compared anyway.
_COLUMNS = {
    "artists": _PARTY,
    "labels": f"{_PARTY}, aliases",
    "release_groups": f"{_CREDIT}, genres",
    "releases": (
        f"{_CREDIT}, genres, disambiguation, date, country, packaging, language, script,"
        " asin, has_front_cover"
    ),
    "works": "iswcs, languages",
    "areas": "iso_codes",
    "places": "address, area_mbid, latitude, longitude",
    "events": "time, cancelled, setlist",
    "instruments": "description",
    "recordings": f"name, disambiguation, length_ms, video, {_CREDIT}, isrcs, first_release_date",
    "media": "position, name, format, track_count",
    "tracks": f"mbid, medium_position, position, number, name, length_ms, {_CREDIT}, is_data, recording_mbid",
    "release_labels": "label_mbid, catalog_number",
    "release_events": "date, country",
    "series_items": "mbid, entity_type, position, number",
}


def is_of_version_1(data_type: DataType) -> str:
    """A condition on `stored`."""
    if data_type.embedding:
        return "stored.digest IS NULL"
    return "stored.catalogue_version IS NULL AND stored.catalogue_digest IS NOT NULL"


def before(connection: Connection, data_type: DataType, mbids: Collection[str]) -> dict[str, str]:
    """A fingerprint of each of these that is from that version."""
    return _fingerprints(connection, data_type, mbids, is_of_version_1(data_type))


def really_changed(connection: Connection, data_type: DataType, earlier: dict[str, str]) -> list[str]:
    """Call this after the write. It moves their `updated_at`."""
    now = _fingerprints(connection, data_type, earlier, "updated_at IS DISTINCT FROM now()")
    if changed := [mbid for mbid, fingerprint in now.items() if fingerprint != earlier[mbid]]:
        connection.execute(
            f"UPDATE {data_type.table} SET updated_at = now() WHERE mbid = ANY (%s::uuid[])", [array(changed)]
        )
    return changed


def _fingerprints(
    connection: Connection, data_type: DataType, mbids: Collection[str], condition: str
) -> dict[str, str]:
    def hashed(table_name: str) -> str:
        return f"hashtextextended(ROW({_COLUMNS.get(table_name, '')})::text, 0)"

    if not mbids:
        return {}
    parts = [hashed(data_type.table.name)]
    for table in data_type.child_tables:
        parts.append(
            f"(SELECT sum({hashed(table.name)}) FROM {table} WHERE {table.owner_column} = stored.mbid)"
        )
    query = f"""
        SELECT mbid, ROW({", ".join(parts)})::text FROM {data_type.table} AS stored
        WHERE mbid = ANY (%s::uuid[]) AND {condition}
    """
    return dict(connection.execute(query, [array(mbids)]).fetchall())
