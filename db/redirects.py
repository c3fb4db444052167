"""The table of merged MBIDs, and which export it is from."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from db import extras
from db.connection import Connection, has_rows, one_value
from db.extras import Extra
from db.model.tables import EXTRAS, REDIRECTS
from db.model.versions import DumpVersion
from db.tables.bulk import copy_rows, select_from_json

_OWN_ROW = f"name = '{Extra.REDIRECTS}'"


class Stored(Struct):
    version: DumpVersion | None = None
    sha256: str | None = None
    rows: int = 0
    # The last download that turned out to be bad, and when.
    bad_download: str | None = None
    bad_at: float = 0


class Share(NamedTuple):
    """All the redirects whose old MBID begins with the same two digits."""

    digits: str
    rows: set[tuple[str, ...]]  # with the columns of REDIRECTS


class Difference(Struct):
    rows: int = 0
    added: int = 0
    removed: int = 0


def read(connection: Connection, *, keeps_others_out: bool = False) -> Stored:
    if not extras.have_table(connection):  # as before a dry run
        return Stored()
    query = f"SELECT state::text FROM {EXTRAS} WHERE {_OWN_ROW}" + " FOR UPDATE" * keeps_others_out
    stored = msgspec.json.decode(one_value(connection, query), type=Stored)
    if stored.rows and not has_rows(connection, REDIRECTS):  # someone has emptied it
        stored.version = stored.sha256 = None
    return stored


def require_writable(connection: Connection) -> Stored:
    """So that a role which could not store an export does not read it."""
    connection.execute(f"DELETE FROM {REDIRECTS} WHERE false")
    connection.execute(f"INSERT INTO {REDIRECTS} SELECT * FROM {REDIRECTS} WHERE false")
    return read(connection, keeps_others_out=True)


def note(connection: Connection, stored: Stored) -> None:
    connection.execute(
        f"UPDATE {EXTRAS} SET state = %s::jsonb WHERE {_OWN_ROW}", [msgspec.json.encode(stored)]
    )


def replace(connection: Connection, shares: Iterable[Share]) -> Difference:
    """Only what differs is written. The caller commits."""
    difference, columns = Difference(), ", ".join(REDIRECTS.columns)
    for share in shares:
        bounds = [share.digits.ljust(32, digit) for digit in "0f"]
        query = f"SELECT {columns} FROM {REDIRECTS} WHERE mbid BETWEEN %s::uuid AND %s::uuid"
        stored = set(connection.execute(query, bounds).fetchall())
        if stale := list(stored - share.rows):
            connection.execute(
                f"DELETE FROM {REDIRECTS} WHERE ({columns}) IN ({select_from_json(REDIRECTS.columns)})",
                [msgspec.json.encode(stale)],
            )
        missing = sorted(share.rows - stored)
        copy_rows(connection, REDIRECTS, missing)
        difference.rows += len(share.rows)
        difference.added += len(missing)
        difference.removed += len(stale)
    return difference
