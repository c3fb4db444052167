"""The write path: a batch of messages becomes rows, and the bad ones are singled out."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from uuid import UUID

import msgspec
import psycopg
from xxhash import xxh3_128_digest

from db import entities, imports, links, relationships
from db.bulk import blamed_row
from db.connection import Connection, Database, one_value
from db.data_types import DataType
from db.errors import BadMessage, as_bad_message, as_unavailable, is_refusal
from db.imports import Counts, Origin, Sighting
from db.messages import overlong_field
from db.records import Record, record_mapper

PHASES = ("lookup", "decode", "write", "commit")


class Message(msgspec.Struct, gc=False, eq=False):
    body: bytes
    mbid: str | None
    repeated: bool = False  # redelivered or replayed
    first_refused_at: float | None = None  # of a replayed dead letter, by the database's clock
    refusal: BadMessage | None = None
    committed: bool = False


@dataclass
class Outcome:
    """Grows with each commit, so it stays true when an outage interrupts a batch."""

    counts: Counts = field(default_factory=Counts)
    refused_at: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class Writer:
    def __init__(self, database: Database, data_type: DataType) -> None:
        self._database = database
        self._data_type = data_type
        self._to_record = record_mapper(data_type)
        self._mapped: dict[Message, Record] = {}  # kept for the retries after a refusal

    def write(self, messages: Sequence[Message], origin: Origin, outcome: Outcome) -> None:
        """Commit every message, or set its `refusal`. After DatabaseUnavailable, call again with the same."""
        pending = [[message for message in messages if not message.committed]]
        try:
            while pending:
                if part := pending.pop():
                    pending += reversed(self._commit_or_split(part, origin, outcome))
        finally:
            self._mapped.clear()

    def rehearse(self, messages: Sequence[Message]) -> None:
        """Raise DatabaseUnavailable if writing these would. Stores nothing."""
        with self._database.writing(self._data_type) as connection:
            try:
                with connection.transaction(force_rollback=True):
                    self._store(connection, messages, Outcome(), cautious=True)
            except psycopg.Error as error:
                if not is_refusal(error):
                    raise
            finally:
                self._mapped.clear()

    def _commit_or_split(self, part: list[Message], origin: Origin, outcome: Outcome) -> list[list[Message]]:
        """Returns what is left to write, in order: nothing, or smaller parts if a value was refused."""
        error = self._try(part, origin, outcome, cautious=False)
        if error and error.sqlstate == "23505":
            # Rows that should not exist do: a race with another instance, or the original's leftovers.
            error = self._try(part, origin, outcome, cautious=True)
        if error is None:
            return []
        suspects = [message for message in part if message.refusal is None]
        if not suspects:
            raise as_unavailable(error)
        if len(suspects) == 1:
            suspects[0].refusal = as_bad_message(error, overlong_field(suspects[0].body))
            return [part]
        # A row starts with the MBIDs that it is about. Guessing from them saves most of the halving.
        about = blamed_row(error)[:2]
        guess = next((each for each in reversed(suspects) if each.mbid in about), None)
        at = part.index(guess or suspects[len(suspects) // 2])
        return [part[:at], part[at : at + 1], part[at + 1 :]]

    def _try(
        self, messages: Sequence[Message], origin: Origin, outcome: Outcome, *, cautious: bool
    ) -> psycopg.Error | None:
        refused: psycopg.Error | None = None
        with self._database.writing(self._data_type) as connection:
            try:
                counts = self._store(connection, messages, outcome, cautious=cautious)
            except psycopg.Error as error:
                if not is_refusal(error):
                    raise
                refused = error.with_traceback(None)  # whose frames would keep the batch in memory
                raise psycopg.Rollback from None
            started = time.monotonic()
            imports.note_batch(connection, self._data_type, _sighting(messages), counts, origin)
            if counts.dead_lettered:
                now = one_value(connection, "SELECT extract(epoch FROM clock_timestamp())")
                outcome.refused_at = float(now)
        if refused is None:
            _add_time(outcome, "commit", started)
            outcome.counts += counts
            for message in messages:
                message.committed = True
        return refused

    def _store(
        self, connection: Connection, messages: Sequence[Message], outcome: Outcome, *, cautious: bool
    ) -> Counts:
        """`cautious` looks for existing rows even where there should be none."""
        data_type, started = self._data_type, time.monotonic()
        latest = self._latest_by_mbid(connection, messages)
        changed = entities.find_changed(connection, data_type, {mbid: latest[mbid].body for mbid in latest})
        started = _add_time(outcome, "lookup", started)

        records = [record for mbid in changed if (record := self._map(mbid, latest[mbid]))]
        known = {record.mbid for record in records if cautious or changed[record.mbid]}
        started = _add_time(outcome, "decode", started)

        entities.insert(connection, data_type, [r for r in records if r.mbid not in known])
        inserted, updated = entities.upsert(connection, data_type, [r for r in records if r.mbid in known])
        synchronize_children(connection, data_type, records, known)
        _add_time(outcome, "write", started)

        inserted += len(records) - len(known)
        refused = sum(message.refusal is not None for message in messages)
        unchanged = len(messages) - inserted - updated - refused
        return Counts(inserted, updated, unchanged, refused, sum(record.skipped for record in records))

    def _latest_by_mbid(self, connection: Connection, messages: Sequence[Message]) -> dict[str, Message]:
        candidates = [message for message in messages if message.refusal is None]
        if replayed := {m.mbid: m.first_refused_at for m in candidates if m.mbid and m.first_refused_at}:
            # A newer version can overtake a replayed dead letter in the queue.
            outdated = entities.changed_since(connection, self._data_type, replayed)
            outdated |= {message.mbid or "" for message in candidates if not message.first_refused_at}
            candidates = [m for m in candidates if not (m.first_refused_at and m.mbid in outdated)]
            candidates.sort(key=lambda message: message.first_refused_at or 0)
        latest = {message.mbid: message for message in candidates if message.mbid}
        if len(latest) < len(candidates):
            # A bad version must be refused even when it is superseded, and must supersede nothing.
            repeats = {m.mbid for m in candidates if m.mbid and latest[m.mbid] is not m}
            latest = {
                m.mbid: m for m in candidates if m.mbid and (m.mbid not in repeats or self._map(m.mbid, m))
            }
        return latest

    def _map(self, mbid: str, message: Message) -> Record | None:
        try:
            record = self._mapped[message] = self._mapped.get(message) or self._to_record(mbid, message.body)
            return record
        except BadMessage as bad:
            message.refusal = bad.with_traceback(None)
            return None


def synchronize_children(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> None:
    links.synchronize(connection, data_type, records, known)
    relationships.synchronize(connection, data_type, records, known)


def _sighting(messages: Sequence[Message]) -> Sighting:
    sighting = Sighting()
    for message in messages:
        # A message without an MBID still counts as arrived, under a stand-in made from its bytes.
        mbid = message.mbid or str(UUID(bytes=xxh3_128_digest(message.body)))
        (sighting.repeated if message.repeated else sighting.fresh).append(mbid)
    return sighting


def _add_time(outcome: Outcome, phase: str, started: float) -> float:
    now = time.monotonic()
    outcome.phase_seconds[phase] += now - started
    return now
