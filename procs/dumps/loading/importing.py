"""One import of a load, from taking its type's turn to its verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from db import indexes, ordering
from db.imports import ledger, markers, pruning, verdicts
from db.imports.markers import Ending
from db.lease import HolderKind, Lease
from db.model.envelopes import Counts, Origin
from db.model.messages import Marker
from db.writer import WriteOptions
from procs.dumps.content import Content, opened
from procs.dumps.events import BadLines, Finished, Notice, Progress, Pruned
from procs.dumps.loading import planning
from procs.dumps.loading.dispatch import Dispatch
from procs.dumps.loading.lane import Lane
from procs.dumps.loading.persistence import persist
from procs.dumps.loading.tasks import Destination
from procs.dumps.loading.turn import Turn
from procs.dumps.reader import Reader
from procs.dumps.sources import ImportFiles
from procs.runtime.errors import Failure

T = TypeVar("T")

_MOST_EXAMPLES = 10


class Importer:
    def __init__(self, lane: Lane, files: ImportFiles) -> None:
        self._lane = lane
        self._options = lane.options
        self._database = lane.database
        self._emit = lane.reporting.emit
        self._files = files
        self._data_type = files.data_type
        self._lease = Lease(files.data_type, HolderKind.LOAD)
        self._manner = WriteOptions(rewrite=lane.options.rewrite)
        self._origin: Origin | None = None
        self._why_partial: str | None = None
        self._was_out_of_order = False
        self._expected: int | None = None
        self._finished = Finished(files.data_type, records=0)

    def run(self) -> None:
        if self._options.dry_run:
            self._read_all(in_order=False)
            self._emit(self._finished)
            return
        lane = self._lane
        if not self._is_done_already():
            turn = Turn(
                self._lease, lane.turn_database, lane.new_database, self._say, lane.reporting.note_outage
            )
            with turn.taken(self._database):
                if not self._is_done_already():  # by another load, while we waited for our turn
                    lane.unwritten_entities.discard(self._data_type.entity)
                    self._import(in_order=False)
                    self._put_versions_in_order()
        self._emit(self._finished)
        if self._options.prune and pruning.is_due(self._data_type, self._finished.entry):
            outcome = self._persist(partial(pruning.prune, self._database, self._data_type))
            self._emit(Pruned(self._data_type, outcome.removed, outcome.problem))
        self._persist(partial(self._lane.reporting.look, self._database, self._data_type))

    def _is_done_already(self) -> bool:
        if done := self._persist(partial(planning.as_finished, self._database, self._files, self._options)):
            self._finished = done
            self._build_indexes()  # if someone has dropped one
        return done is not None

    def _import(self, *, in_order: bool) -> None:
        if self._manner.rewrite:
            self._build_indexes()  # it deletes every entity's child rows, and must be able to find them
        elif self._options.with_catalogue:
            are_empty = self._persist(partial(indexes.prepare_for_load, self._database, self._data_type))
            self._manner = replace(self._manner, children_began_empty=are_empty)
        try:
            self._read_all(in_order=in_order)
        except Failure:
            self._build_indexes()  # for what was stored before
            raise
        self._build_indexes()
        children = self._data_type.child_tables if self._options.with_catalogue else ()
        self._lane.analyze([self._data_type.table, *children])
        self._persist(self._end)

    def _put_versions_in_order(self) -> None:
        """Pieces are written in any order, since a dump has each MBID once. If not, read it again."""
        entry = self._finished.entry
        if not (entry and entry.extra_copies and self._was_out_of_order):
            return
        if not all(source.identity for source in self._files.sources):
            raise Failure(
                f"{self._files.sources[0]} holds some MBIDs more than once, and their last lines may not have"
                " won: save it as a file, and load that."
            )
        self._say(f"{self._data_type.name}: some MBIDs come more than once, so it is read again, in order")
        first = self._finished
        self._origin, self._finished = None, Finished(self._data_type, records=0)
        self._manner = WriteOptions(rewrite=True)
        self._emit = lambda event: None if isinstance(event, BadLines) else self._lane.reporting.emit(event)
        self._import(in_order=True)
        self._finished.counts = first.counts

    def _read_all(self, *, in_order: bool) -> None:
        limit = self._options.limit
        bytes_before = 0
        for source in self._files.sources:
            if limit != 0:
                with opened(source) as content:
                    self._origin = self._origin or self._begin(content)
                    limit = self._read(content, limit, bytes_before, in_order=in_order or limit is not None)
            bytes_before += source.size or 0

    def _begin(self, content: Content) -> Origin:
        origin = self._options.new_origin(content.facts.version)
        self._finished.key = origin.key
        if not self._options.dry_run:
            self._persist(partial(self._open_import, content, origin))
        return origin

    def _open_import(self, content: Content, origin: Origin) -> None:
        with self._lease.writing(self._database) as connection:
            # Only now does a pipe or a download show how old it is.
            if not origin.allow_older and (newer := ordering.newer_dump(connection, self._data_type, origin)):
                raise planning.too_old(content.source, origin.version, newer)
            markers.import_for(connection, self._data_type, origin)
        self._lane.reporting.look(self._database, self._data_type)

    def _read(self, content: Content, limit: int | None, bytes_before: int, *, in_order: bool) -> int | None:
        """Returns what is left of the limit."""
        source, finished = content.source, self._finished
        options = self._options
        reader = Reader.for_source(source, with_catalogue=options.with_catalogue, validates=options.dry_run)
        dispatch = Dispatch(self._lane.workers, content, reader, self._destination, limit)
        records_before = finished.records
        with_skipped_items: list[str] = []
        self._emit(Progress(source, 0, 0))
        for result in dispatch.results(in_order=in_order):
            finished.records += result.records
            finished.counts += result.counts + Counts(dead_lettered=len(result.bad_lines))
            if self._files.size and (done := bytes_before + content.position):
                self._expected = options.limit or finished.records * self._files.size // done or None
            with_skipped_items = (with_skipped_items + result.with_skipped_items)[:_MOST_EXAMPLES]
            if result.bad_lines:
                self._emit(BadLines(source, result.bad_lines))
            self._lane.reporting.add(self._data_type, result, self._expected)
            self._emit(Progress(source, content.position, finished.records - records_before))
        self._emit(Progress(source, content.position, finished.records - records_before, is_done=True))
        self._was_out_of_order |= dispatch.was_out_of_order
        finished.checksums_compared += source.sha256 is not None and dispatch.limit != 0
        if with_skipped_items:
            examples = ", ".join(with_skipped_items)
            self._say(f"{source}: unusable relations or links were left out, such as those of {examples}")
        if problem := content.facts.unknown_format:
            self._why_partial = problem
            self._say(f"{source}: {problem}")
        return dispatch.limit

    def _destination(self) -> Destination | None:
        assert self._origin
        if self._options.dry_run:
            return None
        manner = replace(self._manner, unwritten_entities=frozenset(self._lane.unwritten_entities))
        return Destination(self._lease, self._origin, manner, self._expected)

    def _build_indexes(self) -> None:
        if self._options.with_catalogue:
            missing = self._persist(partial(indexes.missing, self._database, self._data_type))
            chores = [partial(indexes.build, wanted=[index]) for index in missing]
            self._lane.workers.do_chores(chores, self._data_type.name)

    def _end(self) -> None:
        finished, data_type = self._finished, self._data_type
        marker = Marker("file_complete", finished.records, partial=self._why_partial is not None)
        is_clean = not finished.counts.dead_lettered
        identity = planning.identity(self._files, self._options) if is_clean else None
        with self._lease.writing(self._database) as connection:
            markers.apply(
                connection,
                data_type,
                Ending(
                    marker,
                    self._origin,
                    why_partial=self._why_partial,
                    source=identity,
                    has_catalogue=self._options.with_catalogue,
                ),
            )
        verdicts.give_verdicts(self._database, data_type)
        with self._database.reading() as connection:
            finished.entry = ledger.find(connection, data_type, self._origin)

    def _persist(self, job: Callable[[], T]) -> T:
        return persist(job, self._lane.reporting.note_outage, self._data_type.name)

    def _say(self, text: str) -> None:
        self._emit(Notice(text))
