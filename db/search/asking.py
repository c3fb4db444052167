"""Calling the two functions, as any client could."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from db.connection import Connection, Database
from db.errors import NeedsPerson
from db.model.data_types import ALL_TYPES, DataType
from db.model.tables import SCHEMA
from db.search import schema
from db.tables.bulk import array

_NOT_IN_POSTGRESQL = re.compile("[\0\ud800-\udfff]")


class Hit(NamedTuple):
    entity_type: str
    mbid: str
    name: str
    artist_credit: str | None
    disambiguation: str | None
    score: float


class Listen(NamedTuple):
    artist: str
    title: str


class Match(NamedTuple):
    mbid: str
    name: str
    artist_credit: str
    score: float


def require_search(database: Database) -> None:
    with database.reading() as connection:
        is_on = schema.is_on(connection)
    if not is_on:
        raise NeedsPerson(
            "Search is off for this database: switch it on with `brainztableinator migrate --search`."
        )
    if schema.missing_indexes(database, ALL_TYPES.values()):
        raise NeedsPerson(
            "The indexes for search are not built yet: let the load end, or run `brainztableinator migrate`."
        )


def search(connection: Connection, text: str, data_types: Collection[DataType], limit: int) -> list[Hit]:
    kinds = array(each.entity for each in data_types) if data_types else None
    rows = connection.execute(
        f"""
        SELECT entity_type, mbid, name, artist_credit, disambiguation, round(score::numeric, 3)
        FROM {SCHEMA}.search(%s, %s::text[], %s::integer)
        """,
        [_sendable(text), kinds, min(limit, 2**31 - 1)],
    )
    return [Hit(*row) for row in rows]


def match(connection: Connection, listens: Sequence[Listen]) -> list[Match | None]:
    different = list(dict.fromkeys(listens))
    rows = connection.execute(
        f"""
        SELECT place, mbid, name, artist_credit, round(score::numeric, 3)
        FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS given (listen, place),
            {SCHEMA}.match_recording(listen ->> 0, listen ->> 1)
        """,
        [msgspec.json.encode([list(map(_sendable, each)) for each in different])],
    )
    found = {different[place - 1]: Match(*columns) for place, *columns in rows}
    return [found.get(each) for each in listens]


def _sendable(text: str) -> str:
    return _NOT_IN_POSTGRESQL.sub(" ", text)
