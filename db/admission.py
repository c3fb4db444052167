"""A batch's first transaction: book it to its import, and find the few envelopes that need writing."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from db import ordering
from db.connection import Connection
from db.imports import ledger, markers
from db.model.data_types import DataType
from db.model.digests import content_digest, digest
from db.model.envelopes import (
    Arrival,
    BadMessage,
    Batch,
    Counts,
    Envelope,
    Mode,
    Origin,
    Position,
    WriteOptions,
)
from db.model.imports import Import, ImportState
from db.model.records import Record, record_mapper
from db.tables import changes, entities
from db.tables.entities import Stored

_UNTRUSTED = Stored(has_row=True, catalogue_digest=0)
_WORTH_ASSUMING = 200  # for fewer records, a lookup costs next to nothing


class Change(Struct, gc=False, eq=False):
    """An envelope that differs from what is stored."""

    mbid: str
    envelope: Envelope
    stored: Stored
    content_digest: int | None = None
    record: Record | None = None  # once it is decoded
    # The versions before it in its batch, oldest first. The last takes its place if it is refused.
    superseded: list[Envelope] | None = None

    @property
    def has_same_catalogue(self) -> bool:
        """True for a message, which leaves the catalogue as it is."""
        catalogue = self.envelope.catalogue
        return catalogue is None or catalogue.digest == self.stored.catalogue_digest

    @property
    def is_stored(self) -> bool:
        catalogue = self.envelope.catalogue
        has_same_copies = catalogue is None or catalogue.copies_digest == self.stored.copies_digest
        return (
            self.content_digest == self.stored.content_digest and self.has_same_catalogue and has_same_copies
        )


@dataclass
class Admission:
    entry: Import | None  # None for replayed records
    position: Position | None = None
    counts: Counts = field(default_factory=Counts)  # of the envelopes that need no more
    changes: list[Change] = field(default_factory=list)
    # What writing them takes.
    origin: Origin | None = None
    source_id: int | None = None  # the import that they came with, even if they are replayed
    filled: frozenset[str] = frozenset()  # the kinds of entity that are

    @property
    def import_id(self) -> int | None:
        return self.entry.id if self.entry else None

    def book(self, connection: Connection, counts: Counts) -> None:
        """Add what a write of its changes came to. This is the last step of that transaction."""
        assert self.position
        ledger.add_counts(connection, self.import_id, counts, sighting=self.position.sighting)


def admit(
    connection: Connection, data_type: DataType, batch: Batch, options: WriteOptions, *, may_assume_new: bool
) -> Admission:
    """`may_assume_new` is for a caller that can cope with a duplicate key."""
    is_replay = batch.arrival is Arrival.REPLAYED
    admission = Admission(None if is_replay else markers.import_for(connection, data_type, batch.origin))
    envelopes = batch.envelopes
    outdated = _outdated_mbids(connection, data_type, batch, admission.entry)

    # What a newer hourly dump has overtaken still belongs to its own dump. Other outdated records are unseen.
    is_seen = bool(admission.entry and admission.entry.state is not ImportState.OUTDATED)
    seen = [each.mbid for each in envelopes if each.mbid and (is_seen or each.mbid not in outdated)]
    admission.position = ledger.note_sighting(connection, data_type, admission.import_id, batch.arrival, seen)
    if admission.entry and batch.origin and batch.origin.version and batch.origin.version.is_hourly:
        ordering.note_hourly(connection, data_type, admission.entry.id, set(seen) - outdated)

    if admission.entry and admission.entry.shortfall:  # the broker has let their marker overtake these
        ledger.count_again(connection, admission.entry)

    if outdated:
        for envelope in envelopes:
            if envelope.mbid in outdated:
                envelope.refusal = None  # a dead letter of it would only be dropped
        envelopes = [each for each in envelopes if each.mbid not in outdated]
    source = admission.entry or (batch.origin and ledger.find(connection, data_type, batch.origin))
    admission.origin, admission.source_id = batch.origin, source.id if source else None
    admission.filled = changes.filled_entities(connection, [data_type])
    is_filling = data_type.entity not in admission.filled and batch.arrival is Arrival.FRESH
    assumed = None
    if options.mode is Mode.REWRITE or data_type.embedding:  # copies are compared as they are written
        assumed = _UNTRUSTED
    elif may_assume_new and is_filling and len(envelopes) >= _WORTH_ASSUMING:
        assumed = entities.ABSENT
    admission.changes = _find_changes(connection, data_type, envelopes, assumed, options)

    counts = admission.counts
    counts.outdated = len(batch.envelopes) - len(envelopes)
    counts.dead_lettered = sum(each.refusal is not None for each in envelopes)
    counts.unchanged = len(envelopes) - counts.dead_lettered - len(admission.changes)
    nameless = sum(each.mbid is None for each in envelopes)
    ledger.add_counts(connection, admission.import_id, counts, nameless=nameless, expected=batch.expected)
    return admission


def digest_content(envelope: Envelope) -> int | None:
    return content_digest(envelope.body) if envelope.line_digest is None else digest(envelope.body)


def fall_back(refused: Change) -> Change | None:
    """The change to make in place of one that was refused: a bad version supersedes nothing."""
    if not refused.superseded:
        return None
    *earlier, envelope = refused.superseded
    return Change(refused.mbid, envelope, _UNTRUSTED, superseded=earlier)


def _outdated_mbids(
    connection: Connection, data_type: DataType, batch: Batch, entry: Import | None
) -> set[str]:
    if entry is None and batch.origin is None:
        letters = {each.mbid: each.refused_at for each in batch.envelopes if each.mbid and each.refused_at}
        return ordering.superseded_letters(connection, data_type, letters)
    if batch.origin is None:
        return set()
    mbids = {each.mbid for each in batch.envelopes if each.mbid}
    is_outdated = entry and entry.state is ImportState.OUTDATED
    if is_outdated or ordering.newer_dump(connection, data_type, batch.origin):
        return mbids
    return ordering.overtaken_by_hourly(connection, data_type, batch.origin, mbids)


def _find_changes(
    connection: Connection,
    data_type: DataType,
    envelopes: list[Envelope],
    assumed: Stored | None,
    options: WriteOptions,
) -> list[Change]:
    """What is stored is looked up, unless it is `assumed`."""
    candidates = [each for each in envelopes if each.refusal is None]
    latest = {each.mbid or "": each for each in candidates}
    versions: dict[str, list[Envelope]] = {}
    if len(latest) < len(candidates):
        repeated = {each.mbid for each in candidates if latest[each.mbid or ""] is not each}
        versions = _good_versions(data_type, (each for each in candidates if each.mbid in repeated))
        latest = {mbid: each for mbid, each in latest.items() if mbid not in repeated}
        latest |= {mbid: good.pop() for mbid, good in versions.items()}
    if not latest:
        return []

    if assumed:
        differing = dict.fromkeys(latest, assumed)
    else:
        differing = entities.look_up(
            connection, data_type, list(latest.values()), with_catalogue=options.with_catalogue
        )
    found = []
    for mbid in sorted(differing):  # one order, in which rows are locked
        change = Change(mbid, latest[mbid], differing[mbid], superseded=versions.get(mbid))
        if change.stored.content_digest is not None:
            change.envelope.complete()
            if change.envelope.refusal:
                continue
            change.content_digest = digest_content(change.envelope)
            if change.is_stored:
                continue
        found.append(change)
    return found


def _good_versions(data_type: DataType, envelopes: Iterable[Envelope]) -> dict[str, list[Envelope]]:
    """A bad version is refused even when a later one supersedes it."""
    to_record = record_mapper(data_type)
    versions = defaultdict(list)
    for envelope in envelopes:
        mbid = envelope.mbid or ""
        envelope.complete()
        if envelope.refusal:
            continue
        try:
            to_record(mbid, envelope.body)
        except BadMessage as bad:
            envelope.refusal = bad.with_traceback(None)
        else:
            versions[mbid].append(envelope)
    return versions
