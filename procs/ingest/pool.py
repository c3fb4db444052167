"""The connections that write one type. Only the first is needed: the others are used if they can be had."""

import time
from collections.abc import Callable

from db.connection import Database, one_value
from db.errors import DatabaseUnavailable

_CONNECT_SECONDS = 2
_SHUNNED_SECONDS = 30  # after an extra connection could not be had
_IDLE_SECONDS = 5
_CONNECTION_LIMIT = """
    SELECT min(most) FROM (
        SELECT rolconnlimit FROM pg_roles WHERE rolname = session_user AND NOT rolsuper
        UNION ALL SELECT datconnlimit FROM pg_database WHERE datname = current_database()
        UNION ALL SELECT current_setting('max_connections')::integer
    ) AS limits (most) WHERE most >= 0
"""


def connection_limit(database: Database) -> int:
    with database.connected() as connection:
        return int(one_value(connection, _CONNECTION_LIMIT))


class Pool:
    def __init__(self, new_database: Callable[[], Database], size: int = 1, sharers: int = 1) -> None:
        """`sharers` is how many pools like this one must fit into the server's limits together."""
        self._databases = [new_database() for _ in range(size)]
        self._sharers = sharers
        self._fair_share = size
        self._shunned_until = self._last_shared_at = 0.0
        self.first = self._databases[0]

    def __len__(self) -> int:
        return len(self._databases)

    @property
    def is_hung(self) -> bool:
        return any(database.is_hung for database in self._databases)

    def learn_limits(self) -> None:
        self._fair_share = connection_limit(self.first) // self._sharers

    def take(self, wanted: int) -> list[Database]:
        """At least one, and up to that many."""
        usable = [self.first]
        for extra in self._databases[1 : max(min(wanted, self._fair_share), 1)]:
            if extra.is_open or self._try_to_open(extra):
                self._last_shared_at = time.monotonic()
                usable.append(extra)
        return usable

    def give_back_spare(self) -> None:
        """Call this between jobs. With fewer connections than pools, even the first must take turns."""
        if not self._fair_share:
            self.close()
        elif time.monotonic() - self._last_shared_at > _IDLE_SECONDS:
            for extra in self._databases[1:]:
                extra.close()

    def interrupt(self) -> None:
        for database in self._databases:
            database.interrupt()

    def close(self) -> None:
        for database in self._databases:
            database.close()

    def _try_to_open(self, extra: Database) -> bool:
        if time.monotonic() < self._shunned_until:
            return False
        try:
            with extra.connected(_CONNECT_SECONDS):
                return True
        except DatabaseUnavailable:
            self._shunned_until = time.monotonic() + _SHUNNED_SECONDS
            return False
