"""What a `publish` or a `load` tells whoever is watching it."""

from dataclasses import dataclass, field

from db.model.data_types import DataType
from db.model.envelopes import Counts
from db.model.imports import Import
from procs.dumps.reader import BadLine
from procs.dumps.sources import Source
from procs.runtime.errors import Failure


@dataclass(frozen=True)
class Progress:
    source: Source
    position: int  # in the file
    records: int
    is_done: bool = False


@dataclass(frozen=True)
class BadLines:
    source: Source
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
class Pruned:
    data_type: DataType
    removed: int
    problem: str | None


Event = Progress | BadLines | Notice | Finished | Pruned | Failure
