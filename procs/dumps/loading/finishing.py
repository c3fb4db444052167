"""What is left to do when a type has been read: merging its runs, settling its recordings, and its indexes.

It finds that out by looking, so any later load or sync can do it instead.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial

from db import copies, indexes
from db.connection import Connection
from db.imports import marks, pruning, standing
from db.imports.standing import Standing
from db.indexes import TableIndex
from db.model.data_types import ALL_TYPES, DataType
from db.model.tables import LINKS, RELATIONSHIPS, Table
from db.search import schema as search
from procs.dumps.events import Event, Failed, Notice
from procs.dumps.loading.context import Context
from procs.dumps.options import LoadOptions
from procs.runtime.database import announce_search
from procs.runtime.errors import Failure


def finish_own_tables(context: Context, data_type: DataType, options: LoadOptions) -> None:
    """This need not wait for the other types."""
    if options.with_catalogue:
        context.build(indexes.of_own_tables(data_type), data_type)
    children = data_type.child_tables if options.with_catalogue else ()
    _analyze(context, [data_type.table, *children], data_type)


def finish(context: Context, data_types: Sequence[DataType], options: LoadOptions) -> Iterator[Event]:
    standings = [context.standing(each, options) for each in data_types]
    try:
        context.merge_runs(data_types, options)
        if options.with_catalogue:
            for embedded in {each.copied for each in data_types if each.copied}:
                yield from _settle(context, embedded)
    except Failure as failure:
        for each in standings:
            if each.unfinished or each.data_type.copied:
                yield Failed(failure, each.data_type)
        return
    yield from _finish_types(context, standings, options)
    try:
        yield from _build_for_search(context)
    except Failure as failure:
        yield Failed(failure)


def _settle(context: Context, embedded: DataType) -> Iterator[Event]:
    while context.write(partial(copies.settle_some, data_type=embedded)):
        pass
    outcome = context.reporting.retrying(partial(pruning.remove_unheld, context.database, embedded))
    if outcome.problem:
        yield Notice(f"{embedded.name}: {outcome.problem}")


def _finish_types(context: Context, standings: list[Standing], options: LoadOptions) -> Iterator[Event]:
    """The indexes of all are built side by side, and one that several share is built once."""
    missing_by_type: dict[Standing, list[TableIndex]] = {}
    for current in standings:
        try:
            wants_indexes = options.with_catalogue and not current.is_half_filled
            missing = context.missing(indexes.of_type(current.data_type), None) if wants_indexes else []
            if missing or current.unfinished:
                context.require_unlocked(current.data_type, options)
                missing_by_type[current] = missing
        except Failure as failure:
            yield Failed(failure, current.data_type)
    builds = {}
    for index in dict.fromkeys(index for missing in missing_by_type.values() for index in missing):
        builds[index] = context.workers.start_chore(partial(indexes.build, wanted=[index]), None)
    for current, missing in missing_by_type.items():
        try:
            _finish_type(context, current, options, [builds[index] for index in missing])
        except Failure as failure:
            yield Failed(failure, current.data_type)


def _finish_type(
    context: Context, current: Standing, options: LoadOptions, builds: list[Future[None]]
) -> None:
    data_type = current.data_type
    wait(builds)
    own_tables = data_type.tables(with_catalogue=options.with_catalogue)
    _analyze(context, [*own_tables, LINKS, RELATIONSHIPS], data_type)
    for build in builds:
        build.result()
    if current.unfinished:
        note = partial(marks.note_finished, data_type=data_type, import_id=current.unfinished)
        context.write(note, data_type)
    context.note_status(data_type, options)


def _build_for_search(context: Context) -> Iterator[Event]:
    """For all types, since search may just have been switched on. One that is being filled must wait."""

    def is_being_filled(connection: Connection, data_type: DataType) -> bool:
        host = data_type.embedding.host if data_type.embedding else data_type
        current = standing.read(connection, host, with_catalogue=True)
        return current.is_half_filled and current.last_load is not None

    find = partial(search.missing_indexes, context.database)
    if not context.reporting.retrying(partial(find, ALL_TYPES.values())):
        return
    ready = [
        each for each in ALL_TYPES.values() if not context.read(partial(is_being_filled, data_type=each))
    ]
    if missing := context.reporting.retrying(partial(find, ready)):
        yield Notice(announce_search(context.read(partial(search.cost_of, missing=missing))))
        context.build(missing, None)


def _analyze(context: Context, tables: list[Table], data_type: DataType) -> None:
    find_stale = partial(indexes.with_stale_statistics, context.database, tables)
    stale = context.reporting.retrying(find_stale, data_type)
    context.workers.do_chores([partial(indexes.analyze, table=table) for table in stale], data_type)
