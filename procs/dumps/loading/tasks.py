"""What a load's coordinator asks of a worker, and what comes back."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from db.connection import Database
from db.lease import Lease
from db.model.envelopes import Counts, Origin
from db.writer import WriteOptions
from procs.dumps.content import Piece
from procs.dumps.lines import Text
from procs.dumps.reader import BadLine, Reader
from procs.runtime.board import Phase


@dataclass(frozen=True)
class Seam:
    """A line that lies across two pieces of an archive, so that neither's worker could read it."""

    lines_before: int
    text: Text


Material = Text | Piece | list[Seam]


@dataclass(frozen=True)
class Destination:
    lease: Lease
    origin: Origin
    manner: WriteOptions
    expected: int | None = None


@dataclass(frozen=True)
class Task:
    """Lines to read and write. They are numbered from 1, but seams keep their numbers in the source."""

    reader: Reader
    material: Material
    destination: Destination | None  # None in a dry run
    limit: int | None = None  # good records


@dataclass(frozen=True)
class Chore:
    """Other work for a worker's connection, such as building an index."""

    job: Callable[[Database], None]
    type_name: str | None


@dataclass
class Result:
    """What came of a Task. It is also the `Meter` of that task's jobs."""

    reader: Reader
    records: int = 0  # bad lines included
    counts: Counts = field(default_factory=Counts)
    phase_seconds: dict[Phase, float] = field(default_factory=lambda: defaultdict(float))
    bad_lines: list[BadLine] = field(default_factory=list)
    with_skipped_items: list[str] = field(default_factory=list)
    # Of a Piece: the ends of its text that belong to seams, and what follows its text.
    head: bytes = b""
    tail: bytes = b""
    after_text: bytes = b""

    @property
    def good_records(self) -> int:
        return self.records - len(self.bad_lines)

    def add_committed(self, counts: Counts) -> None:
        self.counts += counts

    def add_time(self, phase: Phase, seconds: float) -> None:
        self.phase_seconds[phase] += seconds
