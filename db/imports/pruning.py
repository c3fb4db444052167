"""Removing the entities that the last whole dump no longer contained."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from db import copies, schema
from db.connection import Connection, Database, has_rows, one_value
from db.errors import WriteFailed
from db.imports import ledger, standing, vanished, verdicts
from db.lease import keep_writers_out
from db.model.data_types import DataType
from db.model.imports import Import
from db.model.records import Record
from db.model.tables import COPY_RUNS, IMPORTS, LINKS, LOOSE, RELATIONSHIPS, SIGHTINGS
from db.retrying import retrying_contention
from db.tables import children, links, relationships, runs
from db.tables.bulk import array
from db.tables.changes import ChangeKind, Log
from db.tables.children import Holding

MOST_UNFORCED = 0.02
_BATCH_SIZE = 500
_MBID_LENGTH = 36


@dataclass
class Plan:
    data_type: DataType
    refusal: str | None = None
    whole: Import | None = None  # the dump that it goes by
    last_sighting: int = 0
    rows: int = 0
    vanished: int = 0
    packed_mbids: str = ""  # run together, which takes a third of a list's memory

    @property
    def has_work(self) -> bool:
        return bool(self.packed_mbids) and not self.refusal

    def batches(self) -> Iterator[list[str]]:
        step = _BATCH_SIZE * _MBID_LENGTH
        for first in range(0, len(self.packed_mbids), step):
            packed = self.packed_mbids[first : first + step]
            yield [packed[at : at + _MBID_LENGTH] for at in range(0, len(packed), _MBID_LENGTH)]


@dataclass
class Removal:
    refusal: str | None = None
    removed: int = 0
    kept: dict[str, str] = field(default_factory=dict)  # the MBIDs that PostgreSQL held on to, and why

    @property
    def problem(self) -> str | None:
        for mbid, reason in self.kept.items():
            return f"PostgreSQL kept {len(self.kept):,} of the vanished entities, such as {mbid}: {reason}"
        return self.refusal


def plan(database: Database, data_type: DataType, *, force: bool) -> Plan:
    retrying_contention(lambda: verdicts.give_verdicts(database, data_type))
    last_sighting = retrying_contention(lambda: _last_sighting(database, data_type))
    with database.reading() as connection:
        obstacle = schema.why_not_latest(connection)  # the service migrates only the core
        if (
            not obstacle
            and schema.has_catalogue(connection)
            and data_type.name in runs.types_with(connection, COPY_RUNS)
        ):
            obstacle = standing.UNFINISHED
    with database.reading() as connection:
        current = standing.read(connection, data_type)
        judged, refusal = current.last_full, current.why_not_prune
        refusal = refusal or obstacle
        if judged is None and not has_rows(connection, data_type.table):
            return Plan(data_type)
        if judged is None or refusal:
            return Plan(data_type, refusal)

        vanished.allow_large_sets(connection)
        result = Plan(data_type, None, judged, last_sighting)
        result.rows = one_value(connection, f"SELECT count(*) FROM {vanished.removable_rows(data_type)}")
        [(result.vanished, result.packed_mbids)] = connection.execute(
            f"""
            SELECT count(*) FILTER (WHERE {vanished.is_removal(data_type)}),
                coalesce(string_agg(mbid::text, '' ORDER BY mbid), '')
            FROM {vanished.rows(data_type, judged)}
            """
        ).fetchall()
    if result.vanished < (judged.vanished or 0):  # some have gone in another way, and the page must know
        retrying_contention(partial(_note_fewer, database, judged, result.vanished))
    if not force and result.vanished > result.rows * MOST_UNFORCED:
        result.refusal = (
            f"{judged.title} lacks {result.vanished:,} of {result.rows:,} rows, which is more than"
            f" {MOST_UNFORCED * 100:g} %: use `prune --force` if that is right"
        )
    return result


def prune_by(database: Database, data_type: DataType, whole: Import) -> Removal:
    """Unasked, and so never with force. If another import has taken the place of `whole`, nothing goes."""
    planned = plan(database, data_type, force=False)
    if planned.whole and planned.whole.id != whole.id:
        return Removal()
    return remove(database, planned)


def names(database: Database, planned: Plan) -> Iterator[tuple[str, str]]:
    """The MBID and the name of each entity that would go."""
    rows = vanished.removable_rows(planned.data_type)
    for batch in planned.batches():
        with database.reading() as connection:
            query = f"SELECT mbid, name FROM {rows} AND mbid = ANY (%s::uuid[]) ORDER BY mbid"
            found = connection.execute(query, [array(batch)]).fetchall()
        yield from found


def remove(
    database: Database, approved: Plan, on_progress: Callable[[int], None] = lambda _done: None
) -> Removal:
    """Remove in short transactions, unless the plan is a refusal. Spares whatever arrived since the plan."""
    outcome = Removal(approved.refusal)
    if approved.refusal or not approved.whole:
        return outcome
    for batch in approved.batches():
        _in_parts(batch, partial(_remove, database, approved), outcome)
        on_progress(len(batch))
    if not outcome.kept:
        retrying_contention(partial(_note_pruned, database, approved))
    if approved.data_type.embedded:
        outcome.kept |= remove_unheld(database, approved.data_type.embedded).kept
    return outcome


def remove_unheld(database: Database, data_type: DataType) -> Removal:
    """For an embedded type: the entities that have lost their last holder, unless one may yet come."""
    outcome = Removal()
    query = f"""
        SELECT mbid FROM {LOOSE} WHERE %(last)s::uuid IS NULL OR mbid > %(last)s
        ORDER BY mbid LIMIT {_BATCH_SIZE}
    """
    last = None
    while True:
        with database.reading() as connection:
            if not schema.has_catalogue(connection) or standing.read(connection, data_type).awaits_holders:
                return outcome
            batch = [mbid for (mbid,) in connection.execute(query, {"last": last})]
        if not batch:
            return outcome
        _in_parts(batch, partial(_remove_unheld, database, data_type), outcome)
        last = batch[-1]


def _in_parts(batch: list[str], remove_part: Callable[[list[str]], int], outcome: Removal) -> None:
    """Halves what fails, until the entity that PostgreSQL holds on to stands alone."""
    parts = [batch]
    while parts:
        part = parts.pop()
        try:
            outcome.removed += retrying_contention(partial(remove_part, part))
        except WriteFailed as failure:
            if len(part) == 1:
                outcome.kept[part[0]] = failure.problem
            else:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]


def _remove(database: Database, approved: Plan, mbids: list[str]) -> int:
    data_type = approved.data_type
    with database.writing([data_type.table, LINKS, RELATIONSHIPS]) as connection:
        keep_writers_out(connection, data_type)
        if not (judged := _still_allowing(connection, approved)):
            return 0
        action = (
            f"UPDATE {data_type.table} SET has_line = false"
            if data_type.embedding
            else f"DELETE FROM {data_type.table}"
        )
        rows = connection.execute(
            f"""
            {action} WHERE mbid = ANY (ARRAY(
                SELECT unnest(%s::uuid[]) EXCEPT {vanished.seen_after(data_type, approved.last_sighting)}
            ))
            RETURNING mbid
            """,
            [array(mbids)],
        )
        gone = [mbid for (mbid,) in rows]
        if data_type.embedding:
            copies.let_go(connection, [Holding(mbid, mbid) for mbid in gone])
            gone = copies.delete_unheld(connection, data_type, gone)
        _remove_their_rows(connection, data_type, gone, judged.id)
        # Removing counts as a write of that import, so an earlier one can tell that it has been undone.
        connection.execute(
            f"UPDATE {IMPORTS} SET vanished = greatest(vanished - %s, 0),"
            " last_write = greatest(last_write, began_after + 1) WHERE id = %s",
            [len(gone), judged.id],
        )
        return len(gone)


def _remove_unheld(database: Database, data_type: DataType, loose: list[str]) -> int:
    with database.writing([data_type.table, LINKS, RELATIONSHIPS]) as connection:
        gone = copies.delete_unheld(connection, data_type, loose)
        _remove_their_rows(connection, data_type, gone, None)
        return len(gone)


def _remove_their_rows(
    connection: Connection, data_type: DataType, gone: list[str], import_id: int | None
) -> None:
    log = Log(import_id)
    listing_nothing = [Record(mbid) for mbid in gone]
    links.synchronize(connection, data_type, listing_nothing, gone)
    log.touched = relationships.synchronize(connection, data_type, listing_nothing, gone)
    if data_type.child_tables and schema.has_catalogue(connection):
        copies.let_go(connection, children.delete(connection, data_type, gone))
    log.note(connection, data_type, ChangeKind.REMOVED, gone)
    log.note_touched(connection)


def _note_fewer(database: Database, whole: Import, count: int) -> None:
    with database.writing() as connection:
        connection.execute(
            f"UPDATE {IMPORTS} SET vanished = least(vanished, %s) WHERE id = %s", [count, whole.id]
        )


def _note_pruned(database: Database, approved: Plan) -> None:
    with database.writing() as connection:
        if whole := _still_allowing(connection, approved):
            ledger.update(connection, whole.id, vanished=0, is_pruned=True)


def _still_allowing(connection: Connection, approved: Plan) -> Import | None:
    current = standing.read(connection, approved.data_type)
    whole = current.last_full
    is_same = whole and approved.whole and whole.id == approved.whole.id
    return whole if is_same and not current.why_not_prune else None


def _last_sighting(database: Database, data_type: DataType) -> int:
    # With no write under way, every later sighting of this type gets a higher id.
    with database.writing() as connection:
        keep_writers_out(connection, data_type)
        return int(one_value(connection, f"SELECT coalesce(max(id), 0) FROM {SIGHTINGS}"))
