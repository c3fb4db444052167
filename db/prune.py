"""Entities that the last complete import no longer contained: counting them, and removing them."""

from collections.abc import Iterator
from dataclasses import dataclass

from db import imports
from db.bulk import array
from db.connection import IMPORTS, SIGHTINGS, Connection, Database, one_value
from db.data_types import DataType
from db.errors import retrying_contention
from db.imports import Import
from db.records import Record
from db.writer import synchronize_children

MOST_UNFORCED = 0.02
_CHUNK = 500
# Sightings are dropped when a later import completes, so all that remain are of the last one or after.
_SEEN = f"""
    SELECT unnest(mbids) AS mbid FROM {SIGHTINGS}
    WHERE import_id IN (SELECT id FROM {IMPORTS} WHERE data_type = %(type)s) AND id > %(after)s
"""


@dataclass
class Plan:
    data_type: DataType
    refusal: str | None = None
    import_id: int = 0
    last_sighting: int = 0
    rows: int = 0
    vanished: int = 0
    mbids: str = ""  # run together, which takes a third of a list's memory
    examples: tuple[tuple[str, str], ...] = ()


def count_import(database: Database, data_type: DataType) -> Import | None:
    """Update the last complete import's shortfall and vanished count. Returns it if that was due."""
    with database.reading() as connection:
        finished = _last_complete(connection, data_type)
        if finished is None or not finished.needs_count:
            return None
        finished.shortfall = imports.count_shortfall(connection, finished)
        finished.vanished = None
        if not finished.shortfall and not finished.partial:
            finished.vanished = one_value(
                connection, _vanished("count(*)", data_type), _since(finished, data_type)
            )
    with database.writing(data_type) as connection:
        # A commit that landed while we counted leaves the count due.
        stored = connection.execute(
            f"""
            UPDATE {IMPORTS} SET shortfall = %(shortfall)s, vanished = %(vanished)s, needs_count = false
            WHERE id = %(id)s AND needs_count AND expected IS NOT DISTINCT FROM %(expected)s
                AND (%(shortfall)s = 0 OR inserted + updated + unchanged + dead_lettered = %(handled)s)
            """,
            {
                name: getattr(finished, name)
                for name in ("id", "shortfall", "vanished", "expected", "handled")
            },
        )
        return finished if stored.rowcount else None


def plan(database: Database, data_type: DataType, *, force: bool) -> Plan:
    last_sighting = retrying_contention(_last_sighting, database, data_type)
    with database.reading() as connection:
        finished = _last_complete(connection, data_type)
        if finished is None:
            has_rows = one_value(connection, f"SELECT EXISTS (SELECT FROM {data_type.table})")
            return Plan(data_type, "no import has completed yet" if has_rows else None)
        if finished.partial:
            return Plan(
                data_type,
                "the last import was partial (--limit, or lines were left out): publish a whole dump",
            )
        if finished.expected is None:
            return Plan(data_type, "the last import did not announce its size: publish a whole dump")
        if shortfall := imports.count_shortfall(connection, finished):
            return Plan(
                data_type, f"the last import had a shortfall of {shortfall:,}: publish the dump again"
            )

        since = _since(finished, data_type)
        result = Plan(data_type, None, finished.id, last_sighting)
        result.rows = one_value(connection, f"SELECT count(*) FROM {data_type.table}")
        columns = "count(*), coalesce(string_agg(mbid::text, '' ORDER BY mbid), '')"
        [(result.vanished, result.mbids)] = connection.execute(
            _vanished(columns, data_type), since
        ).fetchall()
        if not result.vanished:
            return result
        examples = f"SELECT mbid, name FROM {data_type.table} WHERE mbid = ANY (%s::uuid[]) ORDER BY mbid"
        result.examples = tuple(connection.execute(examples, [array(next(_chunks(result))[:10])]))
        distinct = f"SELECT count(*) FROM (SELECT DISTINCT mbid FROM ({_SEEN}) AS seen) AS once"
        if one_value(connection, distinct, since) < finished.expected:
            result.refusal = (
                "records came twice in the last import, which can hide a loss: publish the dump again"
            )
        elif not force and result.vanished > result.rows * MOST_UNFORCED:
            result.refusal = (
                f"{result.vanished:,} of {result.rows:,} rows is more than {MOST_UNFORCED * 100:g} %:"
                " use `prune --force` if that is right"
            )
        return result


def remove(database: Database, approved: Plan) -> Iterator[int]:
    """Remove in short transactions, yielding each one's count. Spares whatever arrived since the plan."""
    for chunk in _chunks(approved):
        yield retrying_contention(_remove_chunk, database, approved, chunk)


def _remove_chunk(database: Database, approved: Plan, chunk: list[str]) -> int:
    data_type = approved.data_type
    with database.writing(data_type, alone=True) as connection:
        finished = _last_complete(connection, data_type)
        if finished is None or finished.id != approved.import_id:
            return 0
        rows = connection.execute(
            f"DELETE FROM {data_type.table}"
            f" WHERE mbid = ANY (ARRAY(SELECT unnest(%(chunk)s::uuid[]) EXCEPT {_SEEN})) RETURNING mbid",
            {"chunk": array(chunk), "type": data_type.name, "after": approved.last_sighting},
        )
        gone = [mbid for (mbid,) in rows]
        synchronize_children(connection, data_type, [Record(mbid) for mbid in gone], gone)
        connection.execute(
            f"UPDATE {IMPORTS} SET vanished = greatest(vanished - %s, 0) WHERE id = %s",
            [len(chunk), approved.import_id],
        )
        return len(gone)


def _last_sighting(database: Database, data_type: DataType) -> int:
    # With no write under way, every later sighting of this type gets a higher id.
    with database.writing(data_type, alone=True) as connection:
        return int(one_value(connection, f"SELECT coalesce(max(id), 0) FROM {SIGHTINGS}"))


def _chunks(planned: Plan) -> Iterator[list[str]]:
    for first in range(0, planned.vanished, _CHUNK):
        yield [
            planned.mbids[at * 36 : at * 36 + 36]
            for at in range(first, min(first + _CHUNK, planned.vanished))
        ]


def _last_complete(connection: Connection, data_type: DataType) -> Import | None:
    return imports.last_complete(imports.recent(connection, data_type, 2))


def _since(finished: Import, data_type: DataType) -> dict[str, object]:
    return {"type": data_type.name, "after": 0, "started_at": finished.started_at}


def _vanished(columns: str, data_type: DataType) -> str:
    return f"""
        SELECT {columns} FROM (
            SELECT mbid FROM {data_type.table} WHERE (updated_at >= to_timestamp(%(started_at)s)) IS NOT TRUE
            EXCEPT {_SEEN}
        ) AS vanished
    """
