"""What every source hands to ingest: batches of envelopes, with their origin if that is known."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from db.model.digests import digest
from db.model.versions import DumpVersion

MBID_PATTERN = "[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[0-9a-fA-F]{4}-[0-9a-fA-F]{4}-[0-9a-fA-F]{12}"
is_mbid = re.compile(MBID_PATTERN).fullmatch


class BadMessage(Exception):
    """Set this message aside. `reason` is the same for all messages with the same fault."""

    def __init__(self, problem: str, field: str = "") -> None:
        self.field = field
        without_positions = re.sub(r"\[\d+\]", "[]", field)
        self.reason = f"{without_positions}: {problem}" if field else problem
        super().__init__(self.reason)


class Scope(StrEnum):
    """How much of MusicBrainz the publisher says that an import is."""

    UNSTATED = "unstated"  # its size decides
    UPDATE = "update"
    WHOLE = "whole"


class Origin(Struct, frozen=True, omit_defaults=True):
    """Names the import that a record belongs to. The pipeline's messages have none."""

    key: Annotated[str, Meta(pattern=r"\A[\w-]{1,64}\Z")]
    version: DumpVersion | None = None
    scope: Scope = Scope.UNSTATED
    allow_older: bool = False


class Arrival(StrEnum):
    FRESH = "fresh"
    REPEATED = "repeated"  # redelivered or retried, so it may have been seen already
    REPLAYED = "replayed"  # it was refused before, and its import has counted it


class Position(Struct, frozen=True):
    """Where a dead letter stood among its type's records when it was refused."""

    sighting: int | None  # None if the broker or an earlier release made the letter
    time: float  # epoch seconds; 0 if unknown


class Copy(Struct, gc=False, array_like=True):
    """All that one line says of an entity that many lines can hold, as rows from `encode_rows`."""

    mbid: str
    holder: str  # the MBID of that line, which may be the entity's own
    digest: int
    row: bytes
    links: bytes
    relationships: bytes


class CatalogueEntry(Struct, gc=False):
    """What a dump's line says beyond its message."""

    digest: int
    values: tuple[Any, ...]  # those of `DataType.catalogue_columns`
    child_rows: list[bytes]  # from `encode_rows`, for each of `DataType.child_tables`
    copies: list[Copy]
    copies_digest: int | None  # only if they are of other entities


class Envelope(Struct, gc=False, eq=False):
    """A dump's line may be only skimmed at first, since most need no more than their `digest`."""

    body: bytes
    mbid: str | None = None  # only a refused envelope can be without
    refusal: BadMessage | None = None
    refused_at: Position | None = None  # of a replayed dead letter
    catalogue: CatalogueEntry | None = None
    has_catalogue: bool = False  # or will have
    line_digest: int | None = None  # of all that we read of a line, whose body is compact, with sorted keys
    translate: Callable[[], tuple[bytes, CatalogueEntry | None]] | None = None  # while it is only skimmed

    @property
    def digest(self) -> int:
        return digest(self.body) if self.line_digest is None else self.line_digest

    def complete(self) -> None:
        """Make its body and its catalogue, or else its refusal."""
        translate, self.translate = self.translate, None
        try:
            if translate:
                self.body, self.catalogue = translate()
        except BadMessage as bad:
            self.refusal = bad.with_traceback(None)


class Counts(Struct):
    inserted: int = 0
    updated: int = 0
    unchanged: int = 0
    outdated: int = 0
    dead_lettered: int = 0
    skipped: int = 0  # relations and links, not records

    @property
    def stored(self) -> int:
        return self.inserted + self.updated + self.unchanged

    @property
    def handled(self) -> int:
        return self.stored + self.outdated + self.dead_lettered

    def __add__(self, other: Counts) -> Counts:
        pairs = zip(structs.astuple(self), structs.astuple(other), strict=True)
        return Counts(*map(sum, pairs))


@dataclass
class Batch:
    """Envelopes of one type, in their order, that all came in the same way."""

    envelopes: list[Envelope] = field(default_factory=list)
    origin: Origin | None = None
    arrival: Arrival = Arrival.FRESH
    expected: int | None = None  # the source's estimate of the whole import's size


class Mode(StrEnum):
    FILL = "fill"  # until a type's first full import has ended: see db/filling.py
    MERGE = "merge"
    REWRITE = "rewrite"  # even what is unchanged


@dataclass(frozen=True)
class WriteOptions:
    mode: Mode = Mode.MERGE
    with_catalogue: bool = False  # the import brings it, but for any messages among its lines
    # Look for existing rows even where there should be none, as after a duplicate key.
    is_cautious: bool = False
    # The kinds of entity that have no record of their own, so that nobody else writes their relationships.
    unwritten_entities: Collection[str] = ()


def of_one_kind(envelopes: list[Envelope]) -> list[list[Envelope]]:
    """A batch has either lines, with their catalogue, or messages. Refused envelopes go with either."""
    batches: list[list[Envelope]] = [[]]
    last_was_line = None
    for envelope in envelopes:
        if not envelope.refusal:
            is_line = envelope.has_catalogue
            if last_was_line is not None and is_line != last_was_line:
                batches.append([])
            last_was_line = is_line
        batches[-1].append(envelope)
    return batches
