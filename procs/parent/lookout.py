"""The parent's own looks at the database, for what its consumers cannot see.

One that has disconnected sees no load and no prune, one that is connected does not notice that new
connections are refused, and none looks at the types that have no queue.
"""

import asyncio
import time
from contextlib import closing
from typing import NamedTuple

from db import lease, schema
from db.connection import CONNECT_SECONDS, Connection
from db.errors import DatabaseUnavailable, IncompatibleDatabase, TooManyConnections
from db.imports import standing
from db.lease import HolderKind
from procs.parent.monitor import Look, Monitor
from procs.runtime.board import Dependency
from procs.runtime.database import new_database
from procs.runtime.settings import Settings
from procs.runtime.waiting import in_daemon_thread

_USUAL_SECONDS = 5
_UNANSWERED_SECONDS = 3  # a consumer that has waited this long may be facing a frozen server
_REFUSAL_SECONDS = 2  # a longer silence may be a pooler's, whose connections our consumers hold


class _Outcome(NamedTuple):
    looks: dict[str, Look]
    failure: DatabaseUnavailable | None = None
    is_refusal: bool = False


async def look_forever(monitor: Monitor, settings: Settings) -> None:
    await asyncio.sleep(settings.startup_delay)
    interval = min(_USUAL_SECONDS, settings.topology_refresh_interval or _USUAL_SECONDS)
    tried_at = time.monotonic()
    while True:
        await asyncio.sleep(min(1, interval))
        if (
            time.monotonic() - tried_at >= interval
            or Dependency.DATABASE in monitor.probes.failures
            or monitor.sees_load
            or any(each.database_busy_for > _UNANSWERED_SECONDS for each in monitor.observations())
        ):
            outcome = await in_daemon_thread(lambda: _try_database(settings))
            monitor.probes.note(Dependency.DATABASE, outcome.failure)
            monitor.probes.is_database_refusing = outcome.is_refusal
            monitor.note_looks(outcome.looks)
            tried_at = time.monotonic()


def _try_database(settings: Settings) -> _Outcome:
    started = time.monotonic()
    with closing(new_database(settings)) as database:
        try:
            with database.connected(CONNECT_SECONDS):
                pass
        except TooManyConnections:
            return _Outcome({})  # it answers, and our consumers may well be the ones that fill it
        except DatabaseUnavailable as failure:
            return _Outcome({}, failure, is_refusal=time.monotonic() - started < _REFUSAL_SECONDS)
        try:
            with database.reading(CONNECT_SECONDS) as connection:
                return _Outcome(_look(connection))
        except DatabaseUnavailable, IncompatibleDatabase:
            return _Outcome({})  # the consumers say what is wrong with the schema


def _look(connection: Connection) -> dict[str, Look]:
    if schema.current_version(connection) < schema.CORE.latest_version:
        return {}
    looks = {}
    for data_type in schema.stored_types(connection):
        holder = lease.holder_of(connection, data_type)
        is_being_loaded = holder.kind is HolderKind.LOAD and holder.shows_life
        looks[data_type.name] = Look(standing.read(connection, data_type), is_being_loaded)
    return looks
