"""What `sync` remembers of each type that it keeps current."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from db.connection import Connection
from db.model.tables import TYPES
from db.model.versions import USUAL_MAX_AGE_DAYS, DumpVersion


class Mirror(Struct):
    with_catalogue: bool = True
    follows: int = 0  # the last hourly dump that the full one includes
    last_packet: int = 0  # the last hourly dump that has been asked for
    # Hourly dumps that had no archive when they were asked for, and may yet get one. Each has the time at
    # which a later dump was first seen, or None.
    awaited: dict[int, float | None] = {}
    missed: set[int] = set()  # those that had an archive, which could not be applied
    latest: DumpVersion | None = None  # the newest full dump that it should have
    # Epoch seconds: when the server last named that, and when hourly dumps last carried it further.
    asked_at: float | None = None
    carried_at: float | None = None
    full_every_days: int = 0
    max_age_days: int = USUAL_MAX_AGE_DAYS


def read(connection: Connection) -> dict[str, Mirror]:
    rows = connection.execute(f"SELECT data_type, mirror::text FROM {TYPES} WHERE mirror IS NOT NULL")
    return {name: msgspec.json.decode(text, type=Mirror) for name, text in rows}


def write(connection: Connection, mirrors: Mapping[str, Mirror]) -> None:
    """Forgets the types that are left out."""
    connection.execute(
        f"UPDATE {TYPES} SET mirror = NULL WHERE mirror IS NOT NULL AND data_type <> ALL (%s)",
        [list(mirrors)],
    )
    connection.execute(
        f"""
        INSERT INTO {TYPES} AS stored (data_type, mirror) SELECT * FROM jsonb_each(%s::jsonb) ORDER BY 1
        ON CONFLICT (data_type) DO UPDATE SET mirror = excluded.mirror
        WHERE stored.mirror IS DISTINCT FROM excluded.mirror
        """,
        [msgspec.json.encode(mirrors)],
    )
