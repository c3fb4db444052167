"""How much a load may do at once, by the cores, the memory and the connections that there really are."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from db.connection import Database
from db.errors import DatabaseUnavailable, NeedsPerson, Persistent
from procs.dumps.options import LoadOptions
from procs.ingest.pool import connection_limit
from procs.runtime.database import new_database
from procs.runtime.resources import usable_cores, usable_memory
from procs.runtime.settings import Settings

# docs/performance.md has the measurements.
_OWN_BYTES = 150 * 10**6
_WORKER_BYTES = 150 * 10**6
_FEWEST_CONNECTIONS = 3  # for the leases, for one type's bookkeeping, and for one worker
_CONNECT_SECONDS = 2


class Capacity(NamedTuple):
    workers: int
    types_at_once: int = 2  # while one type's indexes are built, the other keeps the workers busy

    @property
    def connections(self) -> int:
        return self.workers + self.types_at_once + 1

    def within(self, connections: int) -> Capacity:
        types_at_once = self.types_at_once if connections >= 5 else 1
        return Capacity(max(min(self.workers, connections - types_at_once - 1), 1), types_at_once)


def of_machine(options: LoadOptions) -> Capacity:
    by_memory = (usable_memory() - _OWN_BYTES) // _WORKER_BYTES
    return Capacity(options.workers or max(min(usable_cores(), by_memory), 1))


def of_database(
    settings: Settings, options: LoadOptions, database: Database, say: Callable[[str], None]
) -> Capacity:
    """That of the machine, or less. `database` counts as one of its connections."""
    wanted, limit = of_machine(options), connection_limit(database)
    if limit < _FEWEST_CONNECTIONS:
        raise NeedsPerson(
            f"A load needs {_FEWEST_CONNECTIONS} connections, and PostgreSQL allows {limit}:"
            " raise the CONNECTION LIMIT of our role or database."
        )
    if not options.workers:
        if settings.postgres_pool_max_size < _FEWEST_CONNECTIONS:
            raise NeedsPerson(
                f"A load needs {_FEWEST_CONNECTIONS} connections: raise POSTGRES_POOL_MAX_SIZE."
            )
        # The other half is for a service and for readers.
        wanted = wanted.within(min(limit // 2, settings.postgres_pool_max_size))
    found = 1 + _try_connections(settings, wanted.connections - 1)
    if found < _FEWEST_CONNECTIONS:
        raise Persistent(
            f"A load needs {_FEWEST_CONNECTIONS} connections, and only {found} could be had:"
            " enlarge the pooler's pool, or close other connections."
        )
    if found < wanted.connections:
        say(
            f"The database has only {found} connections to spare, of {wanted.connections} that could be used."
        )
    return wanted.within(found) if found < wanted.connections else wanted


def _try_connections(settings: Settings, count: int) -> int:
    """How many can be had together. No limit shows who else is connected, and a full pooler is silent."""
    databases = [new_database(settings) for _ in range(count)]
    opened: list[Database] = []

    def connect(database: Database) -> None:
        with suppress(DatabaseUnavailable), database.connected(_CONNECT_SECONDS):
            opened.append(database)
        if is_over.is_set():
            database.close()

    is_over = threading.Event()
    threads = [threading.Thread(target=connect, args=(each,), daemon=True) for each in databases]
    for thread in threads:
        thread.start()
    give_up_at = time.monotonic() + _CONNECT_SECONDS
    for thread in threads:
        thread.join(max(give_up_at - time.monotonic(), 0))
    found = len(opened)
    is_over.set()
    for database in databases:
        database.abandon()
    return found
