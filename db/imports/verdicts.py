"""The verdict on an import that has ended: what it brought is counted, and then judged."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import psycopg

from db import ordering
from db.connection import Connection, Database, one_value
from db.imports import ledger, marks, vanished
from db.model.data_types import DataType
from db.model.envelopes import Arrival, Scope
from db.model.imports import FULL_STATES, Import, ImportState
from db.model.tables import HOURLY, IMPORTS, SIGHTINGS
from db.tables import changes
from db.tables.bulk import array


@dataclass(frozen=True)
class Evidence:
    announced: int | None
    distinct: int  # MBIDs that arrived, refused ones included
    stored_rows: int
    nameless: int = 0  # refused messages that named no MBID
    extra_copies: int = 0  # records that their publisher sent again; redeliveries do not count
    last_pass_is_exact: bool = False  # it started over, and then brought each announced record once
    has_origin: bool = False
    is_hourly: bool = False
    is_partial: bool = False  # its publisher left records out
    scope: Scope = Scope.UNSTATED


@dataclass(frozen=True)
class Verdict:
    state: ImportState
    shortfall: int
    reason: str | None = None


def judge(evidence: Evidence) -> Verdict:
    shortfall = _shortfall(evidence)
    if reason := _why_update(evidence):
        return Verdict(ImportState.UPDATE, shortfall, reason)
    if shortfall:
        return Verdict(ImportState.SHORT, shortfall, f"it had a shortfall of {shortfall:,}")
    if reason := _why_doubtful(evidence):
        return Verdict(ImportState.DOUBTFUL, 0, reason)
    return Verdict(ImportState.WHOLE, 0)


def _shortfall(evidence: Evidence) -> int:
    arrived = evidence.distinct + evidence.nameless
    if evidence.has_origin:
        arrived += evidence.extra_copies  # our publisher announces lines, and marks those that it resends
    return max((evidence.announced or 0) - arrived, 0)


def _why_update(evidence: Evidence) -> str | None:
    if evidence.scope is Scope.UPDATE:
        return "it was partial: it was sent with --partial or --limit"
    if evidence.is_partial:
        return "it was partial: its publisher left records out"
    if evidence.scope is Scope.WHOLE:
        return None
    if evidence.is_hourly:
        return "it was an hourly dump"
    size = max(evidence.announced or 0, evidence.distinct)
    if size * 2 < evidence.stored_rows:
        return f"its {size:,} records were under half of the stored ones"
    return None


def _why_doubtful(evidence: Evidence) -> str | None:
    if evidence.announced is None:
        return "it did not announce its size"
    if evidence.last_pass_is_exact:
        return None
    if evidence.extra_copies:
        return "records came twice in it, so it may be two dumps, and that can hide a loss"
    if evidence.distinct > evidence.announced:
        return f"it brought {evidence.distinct:,} records and announced {evidence.announced:,}"
    if evidence.distinct < evidence.announced:
        return "it held refused messages that name no MBID, and any entity could be among those"
    return None


class _Seen(NamedTuple):
    distinct: int
    extra_copies: int


def give_verdicts(database: Database, data_type: DataType) -> list[Import]:
    """Judge the imports that wait for it, oldest first, and return them. Anyone may call this at any time."""
    with database.reading() as connection:
        due = ledger.in_states(connection, data_type, [ImportState.COUNTING], limit=1000)
    return [entry for entry in reversed(due) if _give_verdict(database, data_type, entry)]


def _give_verdict(database: Database, data_type: DataType, entry: Import) -> bool:
    with database.reading() as connection:
        vanished.allow_large_sets(connection)
        evidence = _gather(connection, data_type, entry)
    verdict = judge(evidence)
    entry.state, entry.shortfall, entry.reason = verdict.state, verdict.shortfall, verdict.reason
    entry.extra_copies = evidence.extra_copies

    with database.writing(is_chore=True) as connection:
        vanished.allow_large_sets(connection)
        earlier = next(iter(ledger.in_states(connection, data_type, FULL_STATES, limit=1)), None)
        if entry.state is ImportState.WHOLE:
            ordering.forget_hourly_before(connection, data_type, entry)
            entry.vanished = 0 if entry.is_first else vanished.count(connection, data_type, entry)
        elif earlier and earlier.vanished and entry.state is ImportState.UPDATE:
            _spare_what_returned(connection, data_type, earlier, entry)
        still_due = connection.execute(
            f"""
            UPDATE {IMPORTS} SET state = %(state)s, shortfall = %(shortfall)s, reason = %(reason)s,
                vanished = %(vanished)s, extra_copies = %(extra_copies)s, is_pruned = false
            WHERE id = %(id)s AND state = '{ImportState.COUNTING}'
                AND expected IS NOT DISTINCT FROM %(expected)s
            """,
            msgspec.to_builtins(entry),
        ).rowcount
        if not still_due:
            raise psycopg.Rollback
        if entry.state in FULL_STATES:
            _forget_before(connection, data_type, entry, earlier)
            marks.note_filled(connection, data_type, unless_finishing=entry)
        changes.expire(connection)
    return bool(still_due)


def _spare_what_returned(connection: Connection, data_type: DataType, whole: Import, update: Import) -> None:
    if vanished.may_have_returned(connection, data_type, whole, update):
        ledger.update(connection, whole.id, vanished=vanished.count(connection, data_type, whole))


def _gather(connection: Connection, data_type: DataType, entry: Import) -> Evidence:
    seen = _count_seen(connection, entry)
    may_have_started_over = entry.key is None and seen.extra_copies > 0
    last_pass = _count_last_pass(connection, entry) if may_have_started_over else None
    return Evidence(
        announced=entry.expected,
        distinct=seen.distinct,
        stored_rows=_count_stored(connection, data_type, entry, seen.distinct),
        nameless=entry.nameless,
        extra_copies=seen.extra_copies,
        last_pass_is_exact=bool(
            last_pass and last_pass.distinct == entry.expected and not last_pass.extra_copies
        ),
        has_origin=entry.key is not None,
        is_hourly=entry.is_hourly,
        is_partial=entry.partial,
        scope=entry.scope,
    )


def _count_stored(connection: Connection, data_type: DataType, entry: Import, distinct: int) -> int:
    """Whether the import is under half of the table is all that matters, so no more is counted."""
    if entry.is_first or entry.is_hourly or entry.scope is not Scope.UNSTATED:
        return 0
    stored = f"SELECT count(*) FROM (SELECT FROM {vanished.removable_rows(data_type)} LIMIT %s) AS counted"
    return int(one_value(connection, stored, [2 * max(entry.expected or 0, distinct) + 1]))


def _count_seen(
    connection: Connection, entry: Import, first_sighting: int = 0, first_place: int = 1
) -> _Seen:
    [(distinct, extra_copies)] = connection.execute(
        f"""
        SELECT count(*), coalesce(sum(greatest(fresh_copies - 1, 0)), 0)::bigint FROM (
            SELECT count(*) FILTER (WHERE arrival = '{Arrival.FRESH}') AS fresh_copies FROM (
                SELECT arrival, unnest(CASE WHEN id = %(first)s THEN mbids[%(place)s:] ELSE mbids END) AS mbid
                FROM {SIGHTINGS} WHERE import_id = %(import)s AND id >= %(first)s
            ) AS seen GROUP BY mbid
        ) AS once
        """,
        {"import": entry.id, "first": first_sighting, "place": first_place},
    ).fetchall()
    return _Seen(distinct, extra_copies)


def _count_last_pass(connection: Connection, entry: Import) -> _Seen | None:
    """After a crash the extractor starts its file again, so the last pass begins with the first record."""
    start = connection.execute(
        f"""
        WITH first AS (
            SELECT mbids[1] AS mbid FROM {SIGHTINGS} WHERE import_id = %(import)s AND mbids <> '{{}}'
            ORDER BY id LIMIT 1
        )
        SELECT id, place FROM {SIGHTINGS}, first, unnest(array_positions(mbids, first.mbid)) AS place
        WHERE import_id = %(import)s AND arrival = '{Arrival.FRESH}' ORDER BY id DESC, place DESC LIMIT 1
        """,
        {"import": entry.id},
    ).fetchone()
    return _count_seen(connection, entry, *start) if start else None


def _forget_before(connection: Connection, data_type: DataType, full: Import, earlier: Import | None) -> None:
    """What was seen before a full dump matters no more, but for an open import or a newer hourly dump."""
    connection.execute(
        f"UPDATE {IMPORTS} SET state = %s, reason = 'it never ended' WHERE data_type = %s AND state = %s"
        " AND key IS NOT NULL AND id < %s",
        [
            ImportState.ABANDONED.value,
            data_type.name,
            ImportState.RUNNING.value,
            earlier.id if earlier else 0,
        ],
    )
    unjudged = [ImportState.UNOPENED, ImportState.RUNNING, ImportState.COUNTING]
    connection.execute(
        f"""
        DELETE FROM {SIGHTINGS} AS sighting WHERE data_type = %s AND id <= %s
            AND NOT EXISTS (SELECT FROM {IMPORTS} WHERE id = sighting.import_id AND state = ANY (%s::text[]))
            AND (import_id = ANY (ARRAY(SELECT DISTINCT import_id FROM {HOURLY}))) IS NOT TRUE
        """,
        [data_type.name, full.began_after, array(unjudged)],
    )
