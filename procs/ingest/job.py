"""One batch on its way into the tables."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from db.admission import Admission, Change
from db.model.envelopes import Batch, Counts
from procs.runtime.board import Phase


class Meter(Protocol):
    """Is told of a job's progress, from whichever thread made it."""

    def add_committed(self, counts: Counts) -> None:
        """These records have been committed. Refused ones are not among them: the source counts those."""

    def add_time(self, phase: Phase, seconds: float) -> None:
        """A writer has spent this long."""


@dataclass
class Job:
    """It remembers how far it has come, so that after an outage only the rest is written."""

    batch: Batch
    meter: Meter
    admission: Admission | None = None
    unwritten: dict[str, Change] = field(default_factory=dict)  # by MBID
    with_skipped_items: list[str] = field(default_factory=list)  # MBIDs with an unusable relation or link
    may_be_written: bool = False  # a connection was lost, perhaps just after a commit

    def add_counts(self, counts: Counts) -> None:
        self.meter.add_committed(replace(counts, dead_lettered=0))

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.meter.add_time(phase, time.monotonic() - started)
