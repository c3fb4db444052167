"""The write path: changed records become rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from db.admission import Change
from db.connection import Connection
from db.model.data_types import DataType
from db.model.envelopes import Counts
from db.model.imports import Import
from db.model.tables import LINKS, RELATIONSHIPS, Table
from db.tables import changes, children, entities, links, relationships
from db.tables.changes import ChangeKind


@dataclass(frozen=True)
class WriteOptions:
    """How to write."""

    # Look for existing rows even where there should be none, as after a duplicate key.
    is_cautious: bool = False
    rewrite: bool = False
    # The kinds of entity that have no record of their own, so that nobody else writes their relationships.
    unwritten_entities: Collection[str] = ()
    children_began_empty: bool = False  # and so may have no index yet


def store(
    connection: Connection,
    data_type: DataType,
    entry: Import | None,
    part: Sequence[Change],
    options: WriteOptions,
) -> Counts:
    """Write those of the changes that could be decoded. The caller commits."""
    part = [change for change in part if change.record]  # the stored version of a refused one stays whole
    records = [change.record for change in part if change.record]
    known = {change.mbid for change in part if options.is_cautious or change.stored.has_row}
    new = [record for record in records if record.mbid not in known]
    existing = [record for record in records if record.mbid in known]

    entities.insert(connection, data_type, new)
    written = entities.upsert(connection, data_type, existing, rewrite=options.rewrite)
    links.synchronize(connection, data_type, records, known)
    unwritten = () if options.is_cautious else options.unwritten_entities
    relationships.synchronize(connection, data_type, records, known, unwritten)

    inserted = [record.mbid for record in new] + written.inserted
    _replace_children(connection, data_type, part, entities.Written(inserted, written.updated), options)

    import_id = entry.id if entry else None
    if not (entry and entry.is_first):
        changes.note(connection, data_type, import_id, ChangeKind.ADDED, inserted)
    changes.note(connection, data_type, import_id, ChangeKind.CHANGED, written.updated)
    return Counts(
        inserted=len(inserted),
        updated=len(written.updated),
        unchanged=len(records) - len(inserted) - len(written.updated),
        skipped=sum(record.skipped for record in records),
    )


def _replace_children(
    connection: Connection,
    data_type: DataType,
    part: Sequence[Change],
    written: entities.Written,
    options: WriteOptions,
) -> None:
    if not data_type.child_tables:
        return
    inserted = set(written.inserted)
    # An entity that was not written has its rows already, as after a commit whose answer was lost.
    was_written = inserted.union(written.updated)
    changed = [
        each
        for each in part
        if each.envelope.catalogue
        and not each.stored.has_same_catalogue
        and (options.rewrite or each.mbid in was_written)
    ]
    # Even a new entity can have child rows, if someone deleted its own row by hand.
    may_have_rows = changed
    if options.children_began_empty:  # then each DELETE would read a whole table
        may_have_rows = [each for each in changed if each.mbid not in inserted and not each.stored.lacks_line]
    children.delete(connection, data_type, [each.mbid for each in may_have_rows])
    children.insert(connection, data_type, [each.record for each in changed if each.record])


def tables_written(data_type: DataType, change: Change) -> list[Table]:
    if change.envelope.catalogue:
        return [data_type.table_with_catalogue, LINKS, RELATIONSHIPS, *data_type.child_tables]
    return [data_type.table, LINKS, RELATIONSHIPS]
