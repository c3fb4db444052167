"""How much disk a load will take, and whether the server has it."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import psutil

from db.connection import Connection, one_value
from db.imports import standing
from db.model.data_types import DataType
from db.model.tables import COPY_RUNS, LINKS, RELATIONSHIPS, RUNS
from procs.dumps.events import Notice
from procs.dumps.loading.context import Context
from procs.dumps.options import LoadOptions
from procs.dumps.sources import Source, as_dumps
from procs.runtime.errors import Failure
from procs.runtime.units import size_text

# docs/performance.md has the measurements.
_TEXT_A_PACKED_BYTE = 16
_SURELY_NEEDED = 0.7  # of the estimate
_SAME_MOMENT_SECONDS = 3


def announce(context: Context, sources: Sequence[Source], options: LoadOptions) -> Notice:
    """Raises Failure if the load cannot fit."""
    needed: dict[DataType, float] = defaultdict(float)
    for files in (files for dump in as_dumps(sources) for files in dump):
        data_type = files.data_type
        in_all = _disk_a_byte(data_type, with_catalogue=options.with_catalogue)
        more = in_all - _taken_a_byte(context, data_type)
        if more > 0 and files.size is None:
            return Notice("A pipe's need for disk is not known: allow about four times its packed size.")
        if more > 0:
            text = sum(each.text_size or each.likely_text_size(_TEXT_A_PACKED_BYTE) for each in files.sources)
            needed[data_type] = max(needed[data_type], text * more)
    # A load that has stopped midway has taken some of it already.
    begun = [each for each in needed if context.standing(each, options).unfinished]
    used = context.read(partial(_used_bytes, data_types=begun)) if begun else 0
    total = sum(needed.values()) - used
    if total <= 0:
        return Notice("These types are stored already, so the database needs little more disk.")
    free = context.read(_free_bytes)
    if free is not None and total * _SURELY_NEEDED > free:
        raise Failure(
            f"The database would need about {size_text(total)} more disk, and its server has"
            f" {size_text(free)}: make room, or take less with --type or --core."
        )
    return Notice(f"Expect the database to need about {size_text(total)} more disk, and some for its WAL.")


def _disk_a_byte(data_type: DataType, *, with_catalogue: bool) -> float:
    """Tables and indexes for each byte of a dump's text."""
    if data_type.embedded:  # its line is mostly tracks, which repeat their artists
        return 0.14 if with_catalogue else 0.03
    return 0.55 if with_catalogue else 0.45


def _taken_a_byte(context: Context, data_type: DataType) -> float:
    """Rows alone do not count: they may be those of a trial with --limit."""
    for with_catalogue in (True, False):
        read = partial(standing.read, data_type=data_type, with_catalogue=with_catalogue)
        if context.read(read, data_type).is_filled:
            return _disk_a_byte(data_type, with_catalogue=with_catalogue)
    return 0


def _used_bytes(connection: Connection, data_types: list[DataType]) -> float:
    own = [table for each in data_types for table in each.tables(with_catalogue=True)]
    names = {str(table) for table in (*own, LINKS, RELATIONSHIPS, RUNS, COPY_RUNS)}
    query = "SELECT sum(pg_total_relation_size(to_regclass(name))) FROM unnest(%s::text[]) AS name"
    return float(one_value(connection, query, [list(names)]))


def _free_bytes(connection: Connection) -> int | None:
    """None unless our session is a process of this machine, and the database is in the server's folder."""
    [(pid, started_at, is_in_folder, folder)] = connection.execute(
        """
        SELECT pid, extract(epoch FROM backend_start), pg_relation_filepath('pg_class') LIKE 'base/%',
            (SELECT setting FROM pg_settings WHERE name = 'data_directory')
        FROM pg_stat_activity WHERE pid = pg_backend_pid()
        """
    ).fetchall()
    with suppress(psutil.Error):
        session = psutil.Process(pid)
        is_ours = (
            session.name().startswith("post")
            and abs(session.create_time() - started_at) < _SAME_MOMENT_SECONDS
        )
        for path in filter(None, [f"/proc/{pid}/cwd", folder]) if is_ours and is_in_folder else ():
            with suppress(OSError):
                return shutil.disk_usage(path).free
    return None
