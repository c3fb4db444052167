"""The write path: a batch of messages becomes rows, and the bad ones are singled out."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from uuid import UUID

import msgspec
import psycopg
from xxhash import xxh3_128_digest

from db import entities, imports, links, relationships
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

    def write(self, messages: Sequence[Message], origin: Origin, outcome: Outcome) -> None:
        """Commit every message, or set its `refusal`. After DatabaseUnavailable, call again with the same."""
        pending = [[message for message in messages if not message.committed]]
        while pending:
            if part := pending.pop():
                pending += reversed(self._commit_or_split(part, origin, outcome))

    def rehearse(self, messages: Sequence[Message]) -> None:
        """Raise DatabaseUnavailable if writing these would. Stores nothing."""
        with self._database.writing(self._data_type) as connection:
            try:
                with connection.transaction(force_rollback=True):
                    self._store(connection, _Attempt(messages, cautious=True), Outcome())
            except psycopg.Error as error:
                if not is_refusal(error):
                    raise

    def _commit_or_split(self, part: list[Message], origin: Origin, outcome: Outcome) -> list[list[Message]]:
        """Returns what is left to write, in order: nothing, or smaller parts if a value was refused."""
        attempt = _Attempt(part, cautious=False)
        error = self._try(attempt, origin, outcome)
        if error and error.sqlstate == "23505":
            # Rows that should not exist do: a race with another instance, or the original's leftovers.
            attempt = _Attempt(part, cautious=True)
            error = self._try(attempt, origin, outcome)
        if error is None:
            return []
        suspects = [message for message in part if message.refusal is None]
        if not suspects:
            raise as_unavailable(error)
        if len(suspects) == 1:
            suspects[0].refusal = as_bad_message(error, overlong_field(suspects[0].body))
            return [part]
        at = part.index(attempt.culprit(error) or suspects[len(suspects) // 2])
        return [part[:at], part[at : at + 1], part[at + 1 :]]

    def _try(self, attempt: "_Attempt", origin: Origin, outcome: Outcome) -> psycopg.Error | None:
        refused: psycopg.Error | None = None
        with self._database.writing(self._data_type) as connection:
            try:
                counts = self._store(connection, attempt, outcome)
            except psycopg.Error as error:
                if not is_refusal(error):
                    raise
                refused = error
                raise psycopg.Rollback from None
            started = time.monotonic()
            imports.note_batch(connection, self._data_type, _sighting(attempt.messages), counts, origin)
            if counts.dead_lettered:
                outcome.refused_at = float(
                    one_value(connection, "SELECT extract(epoch FROM clock_timestamp())")
                )
        if refused is None:
            _add_time(outcome, "commit", started)
            outcome.counts += counts
            for message in attempt.messages:
                message.committed = True
        return refused

    def _store(self, connection: Connection, attempt: "_Attempt", outcome: Outcome) -> Counts:
        data_type, started = self._data_type, time.monotonic()
        latest = attempt.latest = self._latest_by_mbid(connection, attempt.messages)
        changed = entities.find_changed(connection, data_type, {mbid: latest[mbid].body for mbid in latest})
        started = _add_time(outcome, "lookup", started)

        records = [record for mbid in changed if (record := self._map(mbid, latest[mbid]))]
        known = {record.mbid for record in records if attempt.cautious or changed[record.mbid]}
        attempt.copied = [record for record in records if record.mbid not in known]
        started = _add_time(outcome, "decode", started)

        entities.insert(connection, data_type, attempt.copied)
        inserted, updated = entities.upsert(connection, data_type, [r for r in records if r.mbid in known])
        synchronize_children(connection, data_type, records, known)
        _add_time(outcome, "write", started)

        inserted += len(attempt.copied)
        refused = sum(message.refusal is not None for message in attempt.messages)
        unchanged = len(attempt.messages) - inserted - updated - refused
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
            return self._to_record(mbid, message.body)
        except BadMessage as bad:
            message.refusal = bad.with_traceback(None)
            return None


def synchronize_children(
    connection: Connection, data_type: DataType, records: Sequence[Record], known: Collection[str]
) -> None:
    links.synchronize(connection, data_type, records, known)
    relationships.synchronize(connection, data_type, records, known)


@dataclass
class _Attempt:
    messages: Sequence[Message]
    cautious: bool  # look for existing rows even where there should be none
    latest: dict[str, Message] = field(default_factory=dict)
    copied: list[Record] = field(default_factory=list)

    def culprit(self, error: psycopg.Error) -> Message | None:
        """A good guess from the line that COPY names, which saves most of the halving."""
        found = re.search(r"^COPY (\w+), \D+(\d+)", error.diag.context or "", re.MULTILINE)
        if (
            found
            and found[1] not in ("external_links", "relationships")
            and int(found[2]) <= len(self.copied)
        ):
            return self.latest[self.copied[int(found[2]) - 1].mbid]
        return None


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
