"""The write path: changed records become rows."""

from collections.abc import Sequence

from db import copies, filling, held
from db.admission import Admission, Change
from db.connection import Connection
from db.model.data_types import DataType
from db.model.envelopes import Counts, Mode, WriteOptions
from db.model.records import Record
from db.model.tables import LINKS, RELATIONSHIPS, Table
from db.tables import children, entities, links, relationships, upgrading
from db.tables.changes import ChangeKind, Entity, Log
from db.tables.children import Holding
from db.tables.entities import Written


def store(
    connection: Connection,
    data_type: DataType,
    admission: Admission,
    part: Sequence[Change],
    options: WriteOptions,
) -> Counts:
    """Write those of the changes that could be decoded. The caller commits."""
    part = [change for change in part if change.record]  # the stored version of a refused one stays whole
    return _Write(connection, data_type, admission, options).run(part)


def tables_written(data_type: DataType, change: Change) -> list[Table]:
    if not change.envelope.catalogue:
        return [data_type.table, LINKS, RELATIONSHIPS]
    embedded = [data_type.embedded.table_with_catalogue] if data_type.embedded else []
    return [data_type.table_with_catalogue, LINKS, RELATIONSHIPS, *data_type.child_tables, *embedded]


class _Write:
    def __init__(
        self, connection: Connection, data_type: DataType, admission: Admission, options: WriteOptions
    ) -> None:
        self._connection = connection
        self._data_type = data_type
        self._admission = admission
        self._options = options
        self._is_filling = options.mode is Mode.FILL
        self._rewrite = options.mode is Mode.REWRITE
        self._log = Log(admission.source_id, admission.filled)

    def run(self, part: list[Change]) -> Counts:
        counted = len(part)
        if self._is_filling and part:
            part, postponed = self._without_stored(part)
            counted -= postponed
        written = self._write_copies(part) if self._data_type.embedding else self._write_entities(part)
        self._log.note_touched(self._connection)
        return Counts(
            inserted=len(written.inserted),
            updated=len(written.updated),
            unchanged=counted - len(written.inserted) - len(written.updated),
            skipped=sum(record.skipped for record in _records(part)),
        )

    def _without_stored(self, part: list[Change]) -> tuple[list[Change], int]:
        """A record that is stored may have rows in runs and in tables without an index, so it must wait."""
        connection, data_type, options = self._connection, self._data_type, self._options
        if options.is_cautious:
            envelopes = [change.envelope for change in part]
            differing = entities.look_up(
                connection, data_type, envelopes, with_catalogue=options.with_catalogue
            )
            part = [change for change in part if change.mbid in differing]
            for change in part:
                change.stored = differing[change.mbid]

        def must_wait(change: Change) -> bool:
            has_had_line = change.stored.catalogue_digest is not None
            return change.stored.has_row and (has_had_line or not options.with_catalogue)

        if waiting := list(filter(must_wait, part)):
            assert self._admission.source_id
            held.postpone(
                connection, data_type, self._admission.source_id, [each.envelope for each in waiting]
            )
            entities.distrust(
                connection, data_type, [each.mbid for each in waiting]
            )  # or a later version could pass it
        return [change for change in part if not must_wait(change)], len(waiting)

    def _write_entities(self, part: list[Change]) -> Written:
        connection, data_type = self._connection, self._data_type
        may_all_exist = self._options.is_cautious and not self._is_filling
        known = {change.mbid for change in part if may_all_exist or change.stored.has_row}
        new = [record for record in _records(part) if record.mbid not in known]
        existing = [record for record in _records(part) if record.mbid in known]
        earlier = upgrading.before(connection, data_type, [each.mbid for each in existing if each.catalogue])

        entities.insert(connection, data_type, new)
        written = entities.upsert(connection, data_type, existing, rewrite=self._rewrite)
        written.inserted += [record.mbid for record in new]
        self._write_listed(new, existing)
        self._write_catalogue([change for change in part if change.envelope.catalogue], written)

        written.updated += upgrading.really_changed(connection, data_type, earlier)
        self._log.note(connection, data_type, ChangeKind.ADDED, written.inserted)
        self._log.note(connection, data_type, ChangeKind.CHANGED, written.updated)
        return written

    def _write_listed(self, new: list[Record], existing: list[Record]) -> None:
        """Links and relationships."""
        connection, data_type, options = self._connection, self._data_type, self._options
        # A message among an import's lines would not keep a later line from being merged over its runs.
        may_wait = self._is_filling and new and bool(new[0].catalogue) is options.with_catalogue
        if may_wait and filling.defer_listed(connection, data_type, new):
            new = []
        records = new + existing
        known = [record.mbid for record in (records if options.is_cautious else existing)]
        with_other_links = links.synchronize(connection, data_type, records, known)
        if self._rewrite:  # which mends them without a change to the record
            self._log.touched |= {Entity(data_type.entity, mbid) for mbid in with_other_links.mbids()}
        unwritten = () if options.is_cautious else options.unwritten_entities
        wanted_ends = self._log.wanted_ends(data_type.entity)
        self._log.touched |= relationships.synchronize(
            connection, data_type, records, known, unwritten, wanted_ends
        )

    def _write_catalogue(self, lines: list[Change], written: Written) -> None:
        """Child rows, and the copies of embedded entities."""
        connection, data_type = self._connection, self._data_type
        # An entity that was not written has its rows already, as after a commit whose answer was lost.
        was_written = {*written.inserted, *written.updated, *written.refreshed}
        changed = [each for each in lines if each.mbid in was_written and not each.has_same_catalogue]
        # Even a new entity can have child rows, if someone deleted its own row by hand.
        held_before = children.delete(
            connection, data_type, [] if self._is_filling else [each.mbid for each in changed]
        )
        if data_type.embedded and lines:
            self._write_copies(lines, held_before)
        children.insert(connection, data_type, _records(changed))

    def _write_copies(self, lines: list[Change], held_before: set[Holding] | None = None) -> Written:
        connection, import_id, origin = self._connection, self._admission.source_id, self._admission.origin
        offered = [
            copy for each in lines if each.envelope.catalogue for copy in each.envelope.catalogue.copies
        ]
        assert self._data_type.copied and import_id and origin
        if self._is_filling and filling.defer_copies(
            connection, self._data_type, offered, import_id, origin.key
        ):
            return Written()
        if held_before:
            copies.let_go(connection, held_before - {Holding(copy.mbid, copy.holder) for copy in offered})
        offer = copies.Offer(import_id, origin.allow_older, self._rewrite)
        return copies.store(connection, self._data_type.copied, offered, offer, self._log)


def _records(part: list[Change]) -> list[Record]:
    return [change.record for change in part if change.record]
