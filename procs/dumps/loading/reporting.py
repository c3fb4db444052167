"""Where a load's threads tell what is happening: a report for each type, and events for the terminal."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from db.connection import Database
from db.errors import DatabaseUnavailable, Replaced
from db.model.data_types import DataType
from db.model.versions import DumpVersion
from db.retrying import Retry
from procs.dumps.errors import DatabaseUnfit, NoRedirects, NotYet, TryLater
from procs.dumps.events import Event, Failed, download_listener
from procs.dumps.tasks import Result
from procs.runtime.board import Dependency, Progress, State
from procs.runtime.reporter import Reporter

_OF_FAILURES = (Dependency.DUMP_SERVER, Dependency.DUMP, Dependency.DATABASE_SETUP)


def retrying[T](job: Callable[[], T], tell: Callable[[str | None], None]) -> T:
    """`Replaced` is waited out too: a load gets its type back when the other writer is done."""
    try:
        return Retry((DatabaseUnavailable, Replaced), tell=tell).call(job)
    except DatabaseUnavailable as failure:
        raise DatabaseUnfit(str(failure)) from None


class Reporting:
    def __init__(self, data_types: Iterable[DataType], say: Callable[[str], None]) -> None:
        """`say` is for what must be heard at once, from any thread."""
        self.reporters = {data_type.name: Reporter() for data_type in data_types}
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.say = say
        self.failures: list[Failed] = []  # of the last load or round
        self.spare_databases: list[Database] = []  # in an outage, a worker may be waiting for one of these
        self._outage_reasons: set[str] = set()
        self._lock = threading.Lock()

    def of(self, data_type: DataType) -> Reporter:
        return self.reporters[data_type.name]

    def enter(self, data_type: DataType, state: State, dump: DumpVersion | None = None) -> None:
        """`dump` is the one that it is at, or waits for. A type that is finishing keeps the last one."""
        reporter = self.of(data_type)
        if state is not State.FINISHING:
            reporter.report.loading = str(dump) if dump else None
        reporter.report.progress = None
        reporter.enter(state)

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.reporters[event.type_name].report.progress = None if event.is_done else event
        self.events.put(event)

    @contextmanager
    def hearing_downloads(self, data_type: DataType | None) -> Iterator[None]:
        """Those of this thread, which are for that type or for all."""
        is_waiting = False

        def tell(reason: str | None) -> None:
            nonlocal is_waiting
            if bool(reason) is not is_waiting:
                self.say(f"Waiting: {reason}." if reason else "The download goes on.")
            is_waiting = bool(reason)
            for reporter in self._reporters_for(data_type):
                reporter.note_outage(Dependency.DUMP_SERVER, reason)

        token = download_listener.set(tell)
        try:
            yield
        finally:
            download_listener.reset(token)

    def showing_failures(self, events: Iterable[Event]) -> Iterator[Event]:
        """Of a load or a round. Each shows until its type is tried again, or a round passes without it."""
        self.failures = []
        for event in events:
            if isinstance(event, Failed):
                self.failures.append(event)
                self._show_failure(event)
            yield event
        self.forget_failures(None)
        for failed in reversed(self.failures):  # the first is usually the cause of the rest
            self._show_failure(failed)

    def forget_failures(self, data_type: DataType | None, *only: Dependency) -> None:
        for reporter in self._reporters_for(data_type):
            for dependency in only or _OF_FAILURES:
                reporter.reached(dependency)

    def retrying[T](self, job: Callable[[], T], data_type: DataType | None = None) -> T:
        return retrying(job, partial(self.note_outage, data_type))

    def holding_on[T](self, job: Callable[[], T]) -> T:
        """Even if only a person can mend what is wrong."""
        return Retry(DatabaseUnavailable, waits_for_person=True, tell=partial(self.note_outage, None)).call(
            job
        )

    def add(self, data_type: DataType, result: Result, expected: int | None) -> None:
        reporter, counts = self.of(data_type), result.counts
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

    def note_outage(self, data_type: DataType | None, reason: str | None) -> None:
        """With no reason, it is over. Each reason is said once, however many writers meet it."""
        for database in self.spare_databases if reason else ():
            database.close_if_idle()
        with self._lock:
            if reason is None:
                if self._outage_reasons:
                    self.say("The database is back.")
                self._outage_reasons.clear()
            elif reason not in self._outage_reasons:
                self._outage_reasons.add(reason)
                self.say(f"Waiting for the database. {reason}")
        for reporter in self._reporters_for(data_type):
            reporter.note_outage(Dependency.DATABASE, reason)

    def _show_failure(self, failed: Failed) -> None:
        failure = failed.failure
        if isinstance(failure, NotYet | NoRedirects):  # the one is ordinary, and the other concerns no type
            return
        dependency = Dependency.DUMP_SERVER if isinstance(failure, TryLater) else Dependency.DUMP
        if isinstance(failure, DatabaseUnfit):
            dependency = Dependency.DATABASE_SETUP
        for reporter in self._reporters_for(failed.data_type):
            reporter.waiting(dependency, failure)

    def _reporters_for(self, data_type: DataType | None) -> Iterable[Reporter]:
        return [self.of(data_type)] if data_type else self.reporters.values()
