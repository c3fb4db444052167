"""Fills in one type's report. It alone sets the writer's state."""

import threading
import time

import msgspec

from db.imports.standing import Standing
from db.model.envelopes import Counts
from procs.runtime.board import Dependency, Phase, Report, Slot, State

_LONGEST_REASON = 1000


class Reporter:
    def __init__(self, slot: Slot | None = None) -> None:
        """A slot is for a report that another process reads."""
        self._slot = slot
        self._lock = threading.Lock()  # writer threads report too
        self.report = slot.read() if slot else Report()
        self.tally = self.report.tally

    def publish(self) -> None:
        if self._slot:
            self._slot.beat()
            with self._lock:
                self._slot.write(self.report)

    def snapshot(self) -> Report:
        """For another thread of this process."""
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self.report), type=Report)

    def show(self, standing: Standing) -> None:
        self.tally.show(standing)

    def enter(self, state: State, standby_reason: str | None = None) -> None:
        self.report.state, self.report.standby_reason = state, standby_reason
        self.publish()

    def waiting(self, dependency: Dependency, reason: object) -> None:
        self.report.connected_to.discard(dependency)
        self.report.waiting_for[dependency] = str(reason)[:_LONGEST_REASON]
        self.publish()

    def note_outage(self, dependency: Dependency, reason: str | None) -> None:
        """With no reason, it is over."""
        if reason:
            self.waiting(dependency, reason)
        else:
            self.reached(dependency)

    def reached(self, dependency: Dependency) -> None:
        self.report.connected_to.add(dependency)
        if self.report.waiting_for.pop(dependency, None):
            self.publish()

    def add_committed(self, counts: Counts) -> None:
        with self._lock:
            self.tally.counts += counts
            self.tally.last_commit_time = time.time()

    def add_time(self, phase: Phase, seconds: float) -> None:
        with self._lock:
            self.tally.phase_seconds[phase] = self.tally.phase_seconds.get(phase, 0) + seconds

    def add_refusal(self, reason: str, mbid: str | None) -> None:
        with self._lock:
            self.tally.add_refusal(reason, mbid, time.time())

    def note_acknowledged(self, records: int) -> None:
        if records:
            self.tally.acknowledged += records
            self.tally.last_message_time = time.time()
            self.publish()

    def note_exit(self, reason: str, *, is_fatal: bool) -> None:
        self.report.exit_reason, self.report.is_exit_fatal = reason[:_LONGEST_REASON], is_fatal
        self.publish()
