"""Listing, showing and purging dead letters."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import BinaryIO

from procs.broker.connection import connect
from procs.broker.topology import Topology
from procs.dlq.letters import Letter, Scan, Selection, scan
from procs.runtime.settings import Settings

_MOST_GROUPS = 200


@dataclass
class Group:
    reason: str
    count: int = 0
    last_refused_at: float | None = None
    example_mbid: str | None = None


async def group_by_reason(
    settings: Settings, type_name: str, selection: Selection
) -> tuple[list[Group], int]:
    """The groups, largest first, and how many letters were looked at."""
    groups: dict[str, Group] = {}
    async with _scanning(settings, type_name) as reading:
        async for page in reading.pages():
            for letter in filter(selection.includes, page):
                reason = (
                    letter.reason if letter.reason in groups or len(groups) < _MOST_GROUPS else "(others)"
                )
                group = groups.setdefault(reason, Group(reason))
                group.count += 1
                group.last_refused_at = max(group.last_refused_at or 0, letter.refused_at or 0) or None
                group.example_mbid = group.example_mbid or letter.mbid
    return sorted(groups.values(), key=lambda group: -group.count), reading.total


async def first_letters(settings: Settings, type_name: str, selection: Selection, most: int) -> list[Letter]:
    found: list[Letter] = []
    async with _scanning(settings, type_name) as reading:
        async for page in reading.pages():
            found += filter(selection.includes, page)
            if len(found) >= most:
                break
    return found[:most]


async def write_messages(
    settings: Settings, type_name: str, selection: Selection, most: int | None, file: BinaryIO
) -> int:
    """One body a line. In JSON, a line end can only be white space."""
    written = 0
    async with _scanning(settings, type_name) as reading:
        async for page in reading.pages():
            for letter in filter(selection.includes, page):
                if written == most:
                    return written
                file.write(b" ".join(letter.body.splitlines()) + b"\n")
                written += 1
    return written


async def purge(settings: Settings, type_name: str, selection: Selection, among_first: int) -> int:
    """Spares the letters that came after the operator was asked."""
    purged = 0
    async with _scanning(settings, type_name, among_first) as reading:
        async for page in reading.pages():
            reading.remove(chosen := list(filter(selection.includes, page)))
            purged += len(chosen)
    return purged


@asynccontextmanager
async def _scanning(settings: Settings, type_name: str, most: int | None = None) -> AsyncIterator[Scan]:
    queue = Topology(settings.musicbrainz_exchange_prefix, type_name).dead_letter_queue
    async with connect(settings, "dlq") as broker, scan(broker, queue, most) as reading:
        yield reading
