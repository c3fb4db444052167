"""Messages that have left their queue, and wait in the database until they are where they belong.

Holding them here lets a consumer acknowledge strictly in order, and keeps them from the broker's limit on
deliveries. A load's refused records wait here too, so that another try needs no download.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from db.connection import Connection, one_value
from db.model.data_types import DataType
from db.model.envelopes import CatalogueEntry, Envelope
from db.model.tables import HELD
from db.tables.bulk import array

_PAGE_BYTES = 8 * 2**20
_MOST_KEPT = 1000  # for each import; any more are read from the dump again
LARGEST_KEPT = 2**28  # more than jsonb can hold


class Purpose(StrEnum):
    RETURNED = "returned"  # the broker has taken it back several times; it is written from here
    REFUSED = "refused"  # on its way to the dead-letter queue
    KEPT = "kept"  # a load's refused record
    POSTPONED = "postponed"  # a change to a stored record, which a first load writes last


class Held(Struct):
    headers: dict[str, Any]
    body: bytes
    id: int = 0
    deaths: int = 0  # how often a consumer took it up and did not live to say so


class _Kept(Struct):
    mbid: str | None
    body: bytes
    catalogue: CatalogueEntry | None
    line_digest: int | None

    def as_envelope(self) -> Envelope:
        return Envelope(
            self.body,
            self.mbid,
            catalogue=self.catalogue,
            has_catalogue=self.catalogue is not None,
            line_digest=self.line_digest,
        )


def add(connection: Connection, data_type: DataType, purpose: Purpose, messages: Iterable[Held]) -> None:
    statement = f"COPY {HELD} (data_type, purpose, headers, body) FROM STDIN (FORMAT binary)"
    with connection.cursor().copy(statement) as copy:
        copy.set_types(["text", "text", "bytea", "bytea"])
        for message in messages:
            copy.write_row(
                (data_type.name, purpose.value, msgspec.json.encode(message.headers), message.body)
            )


def oldest(connection: Connection, data_type: DataType, purpose: Purpose, most: int) -> list[Held]:
    return _page(connection, "data_type = %s AND purpose = %s", [data_type.name, purpose.value], most)


def _page(connection: Connection, condition: str, parameters: Sequence[Any], most: int) -> list[Held]:
    """Up to that many, and only a few megabytes unless the first alone is larger."""
    rows = connection.execute(
        f"""
        SELECT headers, body, id, deaths FROM (
            SELECT *, sum(length(body)) OVER (ORDER BY id) - length(body) AS bytes_before
            FROM (SELECT * FROM {HELD} WHERE {condition} ORDER BY id LIMIT %s) AS first
        ) AS sized WHERE bytes_before < %s ORDER BY id
        """,
        [*parameters, most, _PAGE_BYTES],
        binary=True,
    )
    return [
        Held(msgspec.json.decode(headers), body, row_id, deaths) for headers, body, row_id, deaths in rows
    ]


def count(connection: Connection, data_type: DataType, purpose: Purpose) -> int:
    query = f"SELECT count(*) FROM {HELD} WHERE data_type = %s AND purpose = %s"
    return int(one_value(connection, query, [data_type.name, purpose.value]))


def add_deaths(connection: Connection, messages: Sequence[Held], deaths: int) -> None:
    """Sets each count to what it was when the message was read, plus `deaths`."""
    connection.execute(
        f"UPDATE {HELD} AS held SET deaths = counted.deaths"
        " FROM unnest(%s::bigint[], %s::smallint[]) AS counted (id, deaths) WHERE held.id = counted.id",
        [array(str(each.id) for each in messages), array(str(each.deaths + deaths) for each in messages)],
    )


def remove(connection: Connection, messages: Sequence[Held]) -> None:
    take(connection, [message.id for message in messages])


def keep(connection: Connection, data_type: DataType, import_id: int, refused: Sequence[Envelope]) -> None:
    """One that is refused again, when a stretch of its file is read twice, is kept once."""
    query = f"SELECT headers FROM {HELD} WHERE import_id = %s AND purpose = %s"
    kept = {headers for (headers,) in connection.execute(query, [import_id, Purpose.KEPT.value])}
    new = [each for each in refused if _headers_for(each) not in kept]
    _add_envelopes(connection, data_type, import_id, Purpose.KEPT, new[: max(_MOST_KEPT - len(kept), 0)])


def postpone(
    connection: Connection, data_type: DataType, import_id: int, envelopes: Sequence[Envelope]
) -> None:
    _add_envelopes(connection, data_type, import_id, Purpose.POSTPONED, envelopes)


def _headers_for(envelope: Envelope) -> bytes:
    return msgspec.json.encode({"digest": envelope.digest})


def _add_envelopes(
    connection: Connection,
    data_type: DataType,
    import_id: int,
    purpose: Purpose,
    envelopes: Sequence[Envelope],
) -> None:
    statement = f"COPY {HELD} (data_type, purpose, import_id, headers, body) FROM STDIN (FORMAT binary)"
    with connection.cursor().copy(statement) as copy:
        copy.set_types(["text", "text", "bigint", "bytea", "bytea"])
        for each in envelopes:
            body = msgspec.msgpack.encode(_Kept(each.mbid, each.body, each.catalogue, each.line_digest))
            copy.write_row((data_type.name, purpose.value, import_id, _headers_for(each), body))


def envelopes_after(
    connection: Connection, import_id: int, purpose: Purpose, last_id: int
) -> dict[int, Envelope]:
    """The next few, by their ids."""
    condition = "import_id = %s AND purpose = %s AND id > %s"
    page = _page(connection, condition, [import_id, purpose.value, last_id], _MOST_KEPT)
    return {each.id: msgspec.msgpack.decode(each.body, type=_Kept).as_envelope() for each in page}


def take(connection: Connection, ids: Sequence[int]) -> int:
    """Returns how many were still there."""
    return connection.execute(
        f"DELETE FROM {HELD} WHERE id = ANY (%s::bigint[])", [array(map(str, ids))]
    ).rowcount


def forget_kept(connection: Connection, data_type: DataType, wanted_imports: Iterable[int]) -> None:
    connection.execute(
        f"DELETE FROM {HELD} WHERE data_type = %s"
        " AND import_id IS NOT NULL AND import_id <> ALL (%s::bigint[])",
        [data_type.name, array(map(str, wanted_imports))],
    )
