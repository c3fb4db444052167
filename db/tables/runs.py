"""Sorted runs: rows that wait in a first load, so that they can enter their table in the order of its key.

A run is one batch's rows as JSON lines, each beginning with an MBID. It is cut into 256 buckets by that
MBID's first byte. Each is compressed by itself, and PostgreSQL can read a slice of a run without the rest. So
some buckets of all runs are a share of the whole that fits in memory.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from compression import zstd
from itertools import accumulate, pairwise
from typing import NamedTuple

from db.connection import Connection, one_value
from db.model.data_types import DataType
from db.model.tables import COPY_RUNS, LINKS, RELATIONSHIPS, RUNS, SCHEMA, Table
from db.tables.bulk import array

_BUCKETS = 256
_BUCKET_STARTS = [b'["%02x' % bucket for bucket in range(_BUCKETS)]
_SHARE_BYTES = 2 * 2**20  # compressed
_RUNS_A_READ = 200
_compressor = zstd.ZstdCompressor(level=1)


class Share(NamedTuple):
    table_name: str  # where its rows belong
    buckets: range


def home_of(table_name: str) -> str:
    """Copies are kept apart, so that their space can be given back before the other rows need it."""
    return RUNS if table_name in (LINKS.name, RELATIONSHIPS.name) else COPY_RUNS


def add(connection: Connection, data_type: DataType, table: Table, lines: list[bytes]) -> int:
    """Returns its id. Only the holder of that type's lease may merge it."""
    if not lines:
        return 0
    buckets = _cut(lines, _BUCKET_STARTS)
    offsets = [0, *accumulate(map(len, buckets))]
    statement = f"""
        INSERT INTO {home_of(table.name)} (data_type, table_name, offsets, lines)
        VALUES (%s, %s, %s::integer[], %b) RETURNING id
    """
    values = [data_type.name, table.name, array(map(str, offsets)), bytearray().join(buckets)]
    return int(one_value(connection, statement, values))


def existing(connection: Connection, home: str, ids: Collection[int]) -> set[int]:
    rows = connection.execute(f"SELECT id FROM {home} WHERE id = ANY (%s::bigint[])", [list(ids)])
    return {run_id for (run_id,) in rows}


def types_with(connection: Connection, home: str) -> set[str]:
    return {name for (name,) in connection.execute(f"SELECT DISTINCT data_type FROM {home}")}


def shares(connection: Connection, home: str, type_names: Collection[str]) -> list[Share]:
    """The same buckets of different tables are next to each other, so that workers seldom share an index."""
    sizes = connection.execute(
        f"SELECT table_name, sum(length(lines)) FROM {home} WHERE data_type = ANY (%s) GROUP BY 1",
        [list(type_names)],
    )
    found = []
    for table_name, size in sizes:
        step = max(_BUCKETS * _SHARE_BYTES // size, 1)
        found += [Share(table_name, range(_BUCKETS)[at : at + step]) for at in range(0, _BUCKETS, step)]
    return sorted(found, key=lambda share: share.buckets.start)


def read(connection: Connection, share: Share, type_names: Collection[str]) -> Iterator[list[bytes]]:
    """Its lines in their order, a few megabytes at a time. The connection is free again at once."""
    first, end = f"offsets[{share.buckets.start + 1}]", f"offsets[{share.buckets.stop + 1}]"
    query = f"""
        SELECT substring(lines FROM {first} + 1 FOR {end} - {first}) FROM {home_of(share.table_name)}
        WHERE table_name = %s AND data_type = ANY (%s) AND {first} < {end}
    """
    parameters = [share.table_name, list(type_names)]
    rows = connection.cursor().stream(query, parameters, binary=True, size=_RUNS_A_READ)
    parts = [part for (part,) in rows]
    if sum(map(len, parts)) > 2 * _SHARE_BYTES:
        return map(_sorted_lines, _divide(parts, share.buckets))
    return map(_sorted_lines, [parts])


def _cut(lines: list[bytes], starts: list[bytes]) -> list[bytes]:
    """A compressed part for each of these beginnings."""
    lines.sort()
    bounds = [*(bisect_left(lines, start) for start in starts), len(lines)]
    parts = [b"".join(lines[start:end]) for start, end in pairwise(bounds)]
    return [part and _compressor.compress(part, _compressor.FLUSH_FRAME) for part in parts]


def _sorted_lines(parts: Iterable[bytes]) -> list[bytes]:
    lines = []
    for part in filter(None, parts):
        lines += zstd.decompress(part).splitlines(keepends=True)
    lines.sort()
    return lines


def _divide(parts: list[bytes], buckets: range) -> list[list[bytes]]:
    """A share that is too large is cut again, by its MBIDs' next digit. This empties `parts`."""
    starts = [b"%b%x" % (_BUCKET_STARTS[bucket], digit) for bucket in buckets for digit in range(16)]
    at_once = max(len(parts) * _SHARE_BYTES // sum(map(len, parts)), 1)
    smaller_runs = []
    while parts:
        smaller_runs.append(_cut(_sorted_lines(parts[-at_once:]), starts))
        del parts[-at_once:]
    return [list(each) for each in zip(*smaller_runs, strict=True)]


def clear(connection: Connection, home: str, type_names: Collection[str]) -> None:
    """Deleting would write each of their pages to the WAL once more, so that is the last resort."""
    connection.execute(f"SELECT {SCHEMA}.ingest_truncate_runs(%s, %s)", [home, list(type_names)])
    connection.execute(f"DELETE FROM {home} WHERE data_type = ANY (%s)", [list(type_names)])
