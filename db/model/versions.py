"""Which of two dumps is the older, from whatever each says about itself."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

Moment = Annotated[datetime, Meta(tz=True)]

_FOLDER_FORMAT = "%Y%m%d-%H%M%S"
_FULL_FOLDER = re.compile(r"\d{8}-\d{6}")
_HOURLY_FOLDER = re.compile(r"json-dump-(\d{1,15})", re.IGNORECASE)
# Full dumps start on Wednesdays and Saturdays, and each is packed before the next one starts.
SHORTEST_GAP = timedelta(days=3)
USUAL_MAX_AGE_DAYS = 7  # a mirror whose newest data is older is overdue


class DumpVersion(Struct, frozen=True, omit_defaults=True):
    sequence: int | None = None  # the last hourly replication packet that the dump includes
    started_at: Moment | None = None  # from the name of a full dump's folder
    packed_at: Moment | None = None  # from an archive's TIMESTAMP, hours after the start
    is_hourly: bool = False

    def __post_init__(self) -> None:
        """A version can come from a message's header, and must fit wherever it is kept."""
        years = [moment.year for moment in (self.started_at, self.packed_at) if moment]
        if not (0 <= (self.sequence or 0) < 2**53 and all(1970 < year < 9999 for year in years)):
            raise ValueError("not a dump's version")

    @classmethod
    def from_name(cls, name: str) -> DumpVersion | None:
        if hourly := _HOURLY_FOLDER.fullmatch(name):
            return cls(sequence=int(hourly[1]), is_hourly=True)
        if _FULL_FOLDER.fullmatch(name):
            with suppress(ValueError):
                return cls(started_at=datetime.strptime(name, _FOLDER_FORMAT).replace(tzinfo=UTC))
        return None

    @property
    def made_at(self) -> datetime | None:
        return self.started_at or self.packed_at

    def __str__(self) -> str:
        if self.is_hourly:
            return f"json-dump-{self.sequence}"
        return f"{self.made_at:{_FOLDER_FORMAT}}" if self.made_at else f"sequence {self.sequence}"

    def is_older_than(self, other: DumpVersion) -> bool:
        """False for the same dump, and for two that cannot be compared."""
        if self.sequence is not None and other.sequence is not None:
            if self.sequence != other.sequence:
                return self.sequence < other.sequence
            if self.is_hourly or other.is_hourly:
                return not other.is_hourly  # a full dump is read after the packet that it names
        if self.started_at and other.started_at:
            return self.started_at < other.started_at
        if self.packed_at and other.made_at:
            return self.packed_at < (other.packed_at or other.made_at)
        if self.started_at and other.packed_at:
            return other.packed_at - self.started_at >= SHORTEST_GAP
        return False


def is_older(one: DumpVersion | None, other: DumpVersion | None) -> bool:
    """False if either is unknown."""
    return bool(one and other and one.is_older_than(other))
