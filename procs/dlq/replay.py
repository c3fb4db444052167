"""Sends dead letters back to our queue, unless something newer is known of their record."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from db import entities
from db.connection import Database
from db.data_types import DataType
from db.errors import BadMessage
from db.messages import HEAD, MARKER, decode
from procs.broker.connection import Broker, connect
from procs.broker.dead_letter_format import SUPERSEDED, replay_headers
from procs.broker.publisher import Publisher, persistent
from procs.broker.topology import Topology, declare
from procs.dlq.letters import Letter, Selection, scan
from procs.settings import Settings

_CONFIRM_SECONDS = 30
# When the newest letter of each MBID was refused, and its digest.
Newest = dict[str, tuple[float, int]]


@dataclass
class Replayed:
    replayed: int = 0
    superseded: int = 0


async def replay(
    settings: Settings, database: Database, data_type: DataType, selection: Selection, *, dry_run: bool
) -> Replayed:
    """A letter is removed only once the broker has confirmed its copy."""
    topology, result = Topology(settings.musicbrainz_exchange_prefix, data_type.name), Replayed()
    async with connect(settings, "dlq") as reader, connect(settings, "dlq replay") as sender:
        newest, total = await _find_newest(reader, topology)
        if total and not dry_run:
            await declare(sender, topology)
        publisher = await Publisher.open(sender)
        async with scan(reader, topology.dead_letter_queue, total) as reading:
            async for page in reading.pages():
                chosen = list(filter(selection.includes, page))
                current = [letter for letter in chosen if _claim(newest, letter)]
                current = await asyncio.to_thread(_not_overtaken, database, data_type, current)
                if not dry_run:
                    for letter in current:
                        properties = persistent(replay_headers(letter.refused_at))
                        publisher.publish("", letter.body, properties, topology.queue)
                    await publisher.confirmed(timeout=_CONFIRM_SECONDS)
                    reading.remove(chosen)
                result.replayed += len(current)
                result.superseded += len(chosen) - len(current)
    return result


async def _find_newest(broker: Broker, topology: Topology) -> tuple[Newest, int]:
    newest: Newest = {}
    async with scan(broker, topology.dead_letter_queue) as reading:
        async for page in reading.pages():
            for letter in page:
                version = _version(letter)
                if letter.mbid and version[0] >= newest.get(letter.mbid, version)[0]:
                    newest[letter.mbid] = version
    return newest, reading.total


def _version(letter: Letter) -> tuple[float, int]:
    return letter.refused_at or 0, entities.digest(letter.body)


def _claim(newest: Newest, letter: Letter) -> bool:
    """Whether this is the one letter to replay for its record."""
    if letter.mbid is None:
        return not _is_marker(letter.body)
    if newest.get(letter.mbid) != _version(letter):
        return False
    del newest[letter.mbid]
    return SUPERSEDED not in letter.headers


def _is_marker(body: bytes) -> bool:
    """Out of its place in the stream, a marker would close the wrong import."""
    with suppress(BadMessage):
        return not decode(HEAD, body).is_record and bool(decode(MARKER, body))
    return False


def _not_overtaken(database: Database, data_type: DataType, letters: list[Letter]) -> list[Letter]:
    times = {letter.mbid: letter.refused_at for letter in letters if letter.mbid and letter.refused_at}
    with database.reading() as connection:
        changed = entities.changed_since(connection, data_type, times)
    return [letter for letter in letters if letter.mbid not in changed]
