"""What every source hands to ingest: batches of envelopes, with their origin if that is known."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from db.model.versions import DumpVersion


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


class CatalogueEntry(Struct, gc=False):
    """What a dump's line says beyond its message."""

    digest: int
    values: list[Any]  # one for each of `DataType.catalogue_columns`
    child_rows: list[bytes]  # from `encode_rows`, for each of `DataType.child_tables`


class Envelope(Struct, gc=False, eq=False):
    body: bytes
    mbid: str | None = None  # only a refused envelope can be without
    refusal: BadMessage | None = None
    refused_at: Position | None = None  # of a replayed dead letter
    catalogue: CatalogueEntry | None = None
    is_canonical: bool = False  # the body is known to be compact, with sorted keys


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

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(structs.astuple(self), structs.astuple(other), strict=True)
        return Counts(*map(sum, pairs))


@dataclass
class Batch:
    """Envelopes of one type, in their order, that all came in the same way."""

    envelopes: list[Envelope] = field(default_factory=list)
    origin: Origin | None = None
    arrival: Arrival = Arrival.FRESH
    expected: int | None = None  # the source's estimate of the whole import's size
    rewrite: bool = False  # write even what is unchanged


def of_one_kind(envelopes: list[Envelope]) -> list[list[Envelope]]:
    """A batch has either lines, with their catalogue, or messages. Refused envelopes go with either."""
    batches: list[list[Envelope]] = [[]]
    last_was_line = None
    for envelope in envelopes:
        if not envelope.refusal:
            is_line = envelope.catalogue is not None
            if last_was_line is not None and is_line != last_was_line:
                batches.append([])
            last_was_line = is_line
        batches[-1].append(envelope)
    return batches
