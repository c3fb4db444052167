"""Sends dead letters back to our queue, unless something newer is known of their record."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from db import lease, ordering
from db.connection import Database
from db.model.data_types import DataType
from db.model.envelopes import BadMessage
from db.model.messages import HEAD, MARKER, decode
from procs.broker.connection import Broker, connect
from procs.broker.headers import SUPERSEDED, replay_headers
from procs.broker.publisher import Publisher, persistent
from procs.broker.topology import Topology, declare, look_at
from procs.dlq.letters import Letter, Selection, scan
from procs.runtime.settings import Settings

_CONFIRM_SECONDS = 30
_ANSWER_SECONDS = 20  # how long to wait for the service to get through the replayed letters
_QUIET_SECONDS = 1


class _Age(NamedTuple):
    """The greater is the newer letter. Those of one batch are in the queue in their order."""

    refused_at: float
    place_in_queue: int


@dataclass
class Replayed:
    replayed: int = 0
    superseded: int = 0
    refused_again: int | None = 0  # None if the service has not got through them yet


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
                current = [letter for letter in chosen if _is_newest(newest, letter)]
                current = await asyncio.to_thread(_not_superseded, database, data_type, current)
                if not dry_run:
                    for letter in current:
                        properties = persistent(replay_headers(letter.position))
                        publisher.publish("", letter.body, properties, topology.queue)
                    await publisher.confirmed(timeout=_CONFIRM_SECONDS)
                    reading.remove(chosen)
                result.replayed += len(current)
                result.superseded += len(chosen) - len(current)
        if result.replayed and not dry_run:
            left = total - result.replayed - result.superseded
            waiting = await _count_when_quiet(reader, topology, database, data_type)
            result.refused_again = None if waiting is None else min(max(waiting - left, 0), result.replayed)
    return result


async def _find_newest(broker: Broker, topology: Topology) -> tuple[dict[str, _Age], int]:
    newest: dict[str, _Age] = {}
    async with scan(broker, topology.dead_letter_queue) as reading:
        async for page in reading.pages():
            for letter in page:
                if letter.mbid:
                    newest[letter.mbid] = max(_age(letter), newest.get(letter.mbid, _age(letter)))
    return newest, reading.total


def _age(letter: Letter) -> _Age:
    return _Age(letter.position.time, letter.tag)


def _is_newest(newest: dict[str, _Age], letter: Letter) -> bool:
    """Whether this is the one letter to replay for its record."""
    if letter.mbid is None:
        return not _is_marker(letter.body)
    return newest.get(letter.mbid) == _age(letter) and SUPERSEDED not in letter.headers


def _is_marker(body: bytes) -> bool:
    with suppress(BadMessage):
        return not decode(HEAD, body).is_record and bool(decode(MARKER, body))
    return False


def _not_superseded(database: Database, data_type: DataType, letters: list[Letter]) -> list[Letter]:
    """The consumer asks again, since a newer version can overtake a letter in the queue."""
    positions = {letter.mbid: letter.position for letter in letters if letter.mbid}
    with database.reading() as connection:
        superseded = ordering.superseded_letters(connection, data_type, positions)
    return [letter for letter in letters if letter.mbid not in superseded]


async def _count_when_quiet(
    broker: Broker, topology: Topology, database: Database, data_type: DataType
) -> int | None:
    """The dead letters, once the queue is empty and the service has been still for a moment."""
    channel = await broker.channel()
    started = changed_at = time.monotonic()
    letters: int | None = None
    while (now := time.monotonic()) - started < _ANSWER_SECONDS:
        queue = await look_at(channel, topology.queue)
        if queue.message_count and not queue.consumer_count:
            return None
        counted = (await look_at(channel, topology.dead_letter_queue)).message_count
        with database.reading() as connection:
            is_busy = lease.is_being_written(connection, data_type)
        if queue.message_count or is_busy or counted != letters:
            letters, changed_at = counted, now
        elif now - changed_at > _QUIET_SECONDS:
            return letters
        await asyncio.sleep(0.05)
    return None
