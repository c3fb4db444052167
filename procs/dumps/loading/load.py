"""A whole load: its types side by side in a few lanes, all served by the same worker processes."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from db import schema
from db.model.data_types import RECORDINGS, DataType
from db.model.tables import LINKS, RELATIONSHIPS
from procs.dumps.events import Event, Notice
from procs.dumps.loading import planning
from procs.dumps.loading.importing import Importer
from procs.dumps.loading.lane import Lane
from procs.dumps.loading.options import LoadOptions
from procs.dumps.loading.persistence import persist
from procs.dumps.loading.reporting import Reporting
from procs.dumps.loading.workers import Workers
from procs.dumps.sources import ImportFiles, Source, as_dumps
from procs.ingest.pool import connection_limit
from procs.runtime.board import State
from procs.runtime.database import new_database, open_database
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings
from procs.runtime.units import size_text

# While one type's indexes are built, the other lane keeps the workers busy. Each lane has two connections.
_LANES = 2


class Loader:
    """Its workers come from the fork server, which must be running."""

    def __init__(self, settings: Settings, options: LoadOptions, reporting: Reporting) -> None:
        self._settings = settings
        self._options = options
        self._reporting = reporting
        self._lanes: list[Lane] = []
        self._unwritten_entities: set[str] = set()
        self._is_over = False
        self._crash: Exception | None = None

    @contextmanager
    def running(self) -> Iterator["Loader"]:
        """Migrates first. A database that is down now is a Failure; a later outage is waited out."""
        worker_count, lane_count = len(os.sched_getaffinity(0)), _LANES
        if not self._options.dry_run:
            with open_database(self._settings, any_version=True) as database:
                for name in schema.bring_up_to_date(database, with_catalogue=self._options.with_catalogue):
                    self._reporting.emit(Notice(f"Applied {name}"))
                connections = connection_limit(database) // 2  # the rest are for a service and for readers
            lane_count = _LANES if connections >= 3 * _LANES else 1
            worker_count = max(min(worker_count, connections - 2 * lane_count), 1)
        with ExitStack() as stack:
            stack.callback(self._close)
            workers = stack.enter_context(
                closing(Workers(self._settings, worker_count, self._reporting.note_outage))
            )
            self._lanes = [self._new_lane(workers) for _ in range(lane_count)]
            try:
                yield self
            finally:
                self._is_over = True

    def load(self, sources: Sequence[Source], *, announces_disk: bool = True) -> Iterator[Event]:
        """Raises Failure, before anything is written, if a dump is too old."""
        imports = [files for dump in as_dumps(sources) for files in dump]
        if not self._options.dry_run:
            imports = persist(partial(self._plan, imports, announces_disk), self._reporting.note_outage)
        waiting = deque(_by_type_in_starting_order(imports))
        for lane in self._lanes:
            threading.Thread(target=self._work, args=(lane, waiting), daemon=True).start()
        for _ in self._lanes:
            while event := self._reporting.events.get():
                yield event
        if self._crash:
            raise self._crash
        if not self._options.dry_run:
            self._lanes[0].analyze([LINKS, RELATIONSHIPS])

    def _new_lane(self, workers: Workers) -> Lane:
        make = partial(new_database, self._settings)
        return Lane(self._options, workers, self._reporting, make, self._unwritten_entities)

    def _plan(self, imports: list[ImportFiles], announces_disk: bool) -> list[ImportFiles]:
        database = self._lanes[0].database
        current = planning.without_outdated(database, imports, self._options)
        for files in imports:
            if files not in current:
                self._reporting.emit(Notice(f"Leaving out {files.sources[0]}: a newer dump is stored."))
        self._unwritten_entities.clear()
        self._unwritten_entities.update(planning.empty_entities(database))
        if announces_disk and self._options.limit is None:
            self._reporting.emit(Notice(_disk_notice(planning.disk_needed(database, current, self._options))))
        return current

    def _work(self, lane: Lane, waiting: deque[list[ImportFiles]]) -> None:
        try:
            while not self._is_over:
                try:
                    imports = waiting.popleft()
                except IndexError:
                    return
                self._import_type(lane, imports)
        except Exception as crash:
            self._crash = crash
        finally:
            self._reporting.events.put(None)

    def _import_type(self, lane: Lane, imports: list[ImportFiles]) -> None:
        data_type = imports[0].data_type
        self._reporting.enter(data_type, State.WORKING)
        try:
            for files in imports:
                Importer(lane, files).run()
        except Failure as failure:
            self._reporting.emit(failure)  # the later dumps of this type build on it, so they wait too
        finally:
            self._reporting.enter(data_type, State.IDLE)

    def _close(self) -> None:
        for lane in self._lanes:
            for database in (lane.database, lane.turn_database):
                database.abandon()


def _by_type_in_starting_order(imports: list[ImportFiles]) -> list[list[ImportFiles]]:
    """The largest type starts first, as it ends last.

    Recordings come last, since the other types write their relationships faster while there are none.
    """
    by_type: dict[DataType, list[ImportFiles]] = defaultdict(list)
    for each in imports:
        by_type[each.data_type].append(each)
    order = sorted(by_type, key=lambda kind: (kind is RECORDINGS, -(by_type[kind][0].size or 0)))
    return [by_type[kind] for kind in order]


def _disk_notice(needed: int | None) -> str:
    if needed is None:
        return "The disk that this needs is not known for a pipe: allow about five times its packed size."
    if not needed:
        return "These types are stored already, so the database needs little more disk."
    return f"Expect the database to need about {size_text(needed)} more disk, and some for its WAL."
