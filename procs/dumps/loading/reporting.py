"""Where a load's threads tell of their progress: events for the terminal, and reports for the status page."""

import queue
import threading
from collections.abc import Iterable

from db import ordering
from db.connection import Database
from db.imports import ledger
from db.model.data_types import DataType
from procs.dumps.events import Event, Notice
from procs.dumps.loading.persistence import Outage
from procs.dumps.loading.tasks import Result
from procs.runtime.board import Dependency, Slot, State
from procs.runtime.reporter import Reporter


class Reporting:
    def __init__(self, data_types: Iterable[DataType]) -> None:
        self.slots = {data_type.name: Slot() for data_type in data_types}
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.reporters = {name: Reporter(slot) for name, slot in self.slots.items()}
        self._outage_reasons: set[str] = set()
        self._lock = threading.Lock()

    def emit(self, event: Event) -> None:
        self.events.put(event)

    def enter(self, data_type: DataType, state: State) -> None:
        self.reporters[data_type.name].enter(state)

    def look(self, database: Database, data_type: DataType) -> None:
        reporter = self.reporters[data_type.name]
        with database.reading() as connection:
            reporter.tally.imports = ledger.recent(connection, data_type)
            reporter.tally.dump = ordering.current_dump(connection, data_type)
        reporter.reached(Dependency.DATABASE)
        reporter.publish()

    def add(self, data_type: DataType, result: Result, expected: int | None) -> None:
        reporter, counts = self.reporters[data_type.name], result.counts
        reporter.add_committed(counts)
        reporter.note_acknowledged(counts.stored + counts.outdated)
        for phase, seconds in result.phase_seconds.items():
            reporter.add_time(phase, seconds)
        for line in result.bad_lines:
            reporter.add_refusal(line.reason, line.mbid)
        for entry in (reporter.tally.imports or [])[:1]:  # ours, which saves asking the database each time
            entry.inserted += counts.inserted
            entry.updated += counts.updated
            entry.unchanged += counts.unchanged
            entry.outdated += counts.outdated
            entry.dead_lettered += len(result.bad_lines)
            entry.expected = expected
        reporter.publish()

    def note_outage(self, outage: Outage) -> None:
        """Each reason is told once, however many writers meet it."""
        reporter = self.reporters.get(outage.type_name) if outage.type_name else None
        with self._lock:
            if outage.reason is None:
                if self._outage_reasons:
                    self.emit(Notice("The database is back."))
                self._outage_reasons.clear()
            elif outage.reason not in self._outage_reasons:
                self._outage_reasons.add(outage.reason)
                self.emit(Notice(f"Waiting for the database. {outage.reason}"))
        if reporter and outage.reason:
            reporter.waiting(Dependency.DATABASE, outage.reason)
        elif reporter:
            reporter.reached(Dependency.DATABASE)
