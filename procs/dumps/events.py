"""What a `publish`, a `load` or a `sync` tells whoever is watching it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from db.model.data_types import DataType
from db.model.envelopes import Counts
from db.model.imports import Import
from db.model.versions import DumpVersion
from db.redirects import Difference
from procs.dumps.lines import BadLine
from procs.runtime.board import Progress
from procs.runtime.errors import Failure


@dataclass(frozen=True)
class BadLines:
    file: str
    lines: list[BadLine]


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass
class Finished:
    """One import has been read to its end, and sent or stored."""

    data_type: DataType
    records: int
    key: str | None = None  # its origin's
    checksums_compared: int = 0
    # Only a load knows the rest.
    counts: Counts = field(default_factory=Counts)
    entry: Import | None = None
    was_passed_over: bool = False


@dataclass(frozen=True)
class Failed:
    failure: Failure
    data_type: DataType | None = None  # None if it concerns all


@dataclass(frozen=True)
class Pruned:
    data_type: DataType
    removed: int
    problem: str | None


@dataclass(frozen=True)
class NotCurrent:
    data_type: DataType
    reason: str


class Behind(NotCurrent):
    """After all that a sync could do."""


class Due(NotCurrent):
    """A sync would mend it, if it were not a dry run."""


class Overdue(NotCurrent):
    """It has all that the server has, and that is too old."""


@dataclass(frozen=True)
class Redirected:
    version: DumpVersion | None  # the export's
    difference: Difference


Event = Progress | BadLines | Notice | Finished | Failed | Pruned | Behind | Due | Overdue | Redirected

# Is told why this thread's download waits, and None when it goes on.
download_listener: ContextVar[Callable[[str | None], None]] = ContextVar(
    "listener", default=lambda _reason: None
)
