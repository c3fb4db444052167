"""An import, as the ledger keeps it and as `/progress` shows it."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from db.model.envelopes import Scope
from db.model.versions import DumpVersion


class ImportState(StrEnum):
    """db/imports/verdicts.py gives the verdicts."""

    UNOPENED = "unopened"  # it has had only refused messages, which may be strays, so it is not shown
    RUNNING = "running"
    COUNTING = "counting"  # it has ended, and its verdict is due
    ABANDONED = "abandoned"  # it never ended, and two full dumps have come since
    FAILED = "failed"  # its files could not be read to their end, or were not what they should be
    OUTDATED = "outdated"  # its dump is older than the stored one
    UPDATE = "update"  # it is only a part of MusicBrainz
    # The last import in one of these three states decides whether anything may be pruned.
    WHOLE = "whole"  # a full dump that brought exactly what it announced
    SHORT = "short"  # a full dump that lost records
    DOUBTFUL = "doubtful"  # a full dump of which we cannot be sure


OPEN_STATES = (ImportState.UNOPENED, ImportState.RUNNING)
FULL_STATES = (ImportState.WHOLE, ImportState.SHORT, ImportState.DOUBTFUL)


class BlockPlace(Struct, frozen=True):
    """Where a block of an xz stream begins, and what it takes to check the stream's index from there."""

    position: int  # in the file
    stream_header: bytes
    blocks_before: int = 0
    index_bytes: int = 0  # the length of their records in the index
    index_crc: int = 0


class Checkpoint(Struct, frozen=True):
    """All of a file's lines before this offset have been dealt with."""

    offset: int
    lines: int
    records: int = 0
    bad_lines: int = 0
    unreadable: int = 0
    # Of the last block that had been read: where it is in the lines, and the file's hash up to its end.
    block_offset: int = 0
    hash_so_far: str | None = None
    block: BlockPlace | None = None  # if the offset is within it, and it can be unpacked by itself
    source: str = ""
    is_rewrite: bool = False


class Import(Struct):
    id: int
    state: ImportState
    started_at: float = 0.0
    completed_at: float | None = None
    reason: str | None = None  # why it is not whole
    key: str | None = None  # from its origin
    version: str | None = None  # the dump's name
    dump_version: DumpVersion | None = None
    scope: Scope = Scope.UNSTATED
    partial: bool = False
    is_first: bool = False  # its table was empty when it began, so nothing can have vanished
    began_after: int = 0  # the last sighting before it
    marker_digest: int | None = None
    inserted: int = 0
    updated: int = 0
    unchanged: int = 0
    outdated: int = 0
    dead_lettered: int = 0
    nameless: int = 0  # refused messages that named no MBID
    extra_copies: int = 0
    expected: int | None = None  # the publisher's estimate, until a marker announces the total
    shortfall: int | None = None
    vanished: int | None = None
    is_pruned: bool = False
    last_write: int = 0  # the sighting of its last batch that changed a row
    starts_over: bool = False  # it goes back or mends, so what earlier imports wrote counts no longer
    # Only a load has the rest.
    has_catalogue: bool = False
    catalogue_version: int = 0
    source: str | None = None  # tells whether later files are the same: as good, or as bad if it has failed
    is_unchecked: bool = False  # its files were plain lines, which may be a sample
    unreadable: int = 0  # refused lines that no change to the database could help
    checkpoint: Checkpoint | None = None  # until it has been read to its end
    kept: int = 0  # refused records that are held for another try

    @property
    def is_from_pipeline(self) -> bool:
        """Its records named neither their import nor their dump."""
        return self.key is None

    @property
    def is_hourly(self) -> bool:
        return bool(self.dump_version and self.dump_version.is_hourly)

    @property
    def is_of_full_dump(self) -> bool:
        return bool(self.dump_version and not self.dump_version.is_hourly)

    @property
    def handled(self) -> int:
        return self.inserted + self.updated + self.unchanged + self.outdated + self.dead_lettered

    @property
    def title(self) -> str:
        return f"import {self.id}" + (f" ({self.version})" if self.version else "")


def last_complete(newest_first: Iterable[Import]) -> Import | None:
    return next((each for each in newest_first if each.completed_at), None)
