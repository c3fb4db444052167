"""What a dump says about itself, in the small members of its archives."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from db.model.versions import SHORTEST_GAP, DumpVersion

KNOWN_SCHEMA_NUMBER = 1
FACT_NAMES = ("TIMESTAMP", "REPLICATION_SEQUENCE", "JSON_DUMPS_SCHEMA_NUMBER")
LONGEST_FACT = 100


@dataclass
class DumpFacts:
    version: DumpVersion | None = None  # at first, what its folder's name says
    schema_number: int | None = None

    def note(self, name: str, content: bytes) -> None:
        """A member that makes no sense says nothing."""
        with suppress(ValueError):
            text = content.decode("utf-8-sig").strip()
            version = self.version or DumpVersion()
            if name == "TIMESTAMP":
                self.version = _with_packing_time(version, datetime.fromisoformat(text))
            elif name == "REPLICATION_SEQUENCE":
                self.version = DumpVersion(
                    int(text), version.started_at, version.packed_at, version.is_hourly
                )
            elif name == "JSON_DUMPS_SCHEMA_NUMBER":
                self.schema_number = int(text)

    @property
    def unknown_format(self) -> str | None:
        """Why such a dump must not be taken for whole."""
        if self.schema_number is None or self.schema_number <= KNOWN_SCHEMA_NUMBER:
            return None
        return (
            f"its JSON_DUMPS_SCHEMA_NUMBER is {self.schema_number}, and this program knows only"
            f" {KNOWN_SCHEMA_NUMBER}, so it may have been misread and prunes nothing:"
            " upgrade brainztableinator"
        )


def _with_packing_time(version: DumpVersion, packed_at: datetime) -> DumpVersion:
    packed_at = packed_at.replace(tzinfo=packed_at.tzinfo or UTC)
    started_at = version.started_at
    if started_at and not timedelta(0) <= packed_at - started_at < SHORTEST_GAP:
        started_at = None  # the archive has been put in another dump's folder
    return DumpVersion(version.sequence, started_at, packed_at, version.is_hourly)
