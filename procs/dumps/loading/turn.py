"""A load's hold on a type. Two loads take turns, and a consumer hands over once its queue is empty."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from db import lease as leases
from db.connection import Database
from db.errors import DatabaseUnavailable
from db.lease import Lease
from procs.dumps.loading.persistence import Outage, persist

_POLL_SECONDS = 0.05
_PING_SECONDS = 1
_QUIET_SECONDS = 2  # a wait shorter than this is not worth a word


class Turn:
    """The turn is a lock in a transaction that stays open, so it ends with the load however that ends."""

    def __init__(
        self,
        lease: Lease,
        holding: Database,
        new_database: Callable[[], Database],
        say: Callable[[str], None],
        tell: Callable[[Outage], None],
    ) -> None:
        self._lease = lease
        self._holding = holding
        self._new_database = new_database
        self._say = say
        self._tell = tell
        self._is_taken = threading.Event()
        self._is_over = threading.Event()

    @contextmanager
    def taken(self, database: Database) -> Iterator[None]:
        """`database` is the caller's own, and is lent to us until the turn is taken."""
        arguments = (lambda: self._hold(database), self._tell, self._lease.data_type.name)
        thread = threading.Thread(target=persist, args=arguments, daemon=True)
        thread.start()
        try:
            self._is_taken.wait()
            yield
        finally:
            self._is_over.set()
            thread.join()

    def _hold(self, lent: Database) -> None:
        if self._is_over.is_set():
            return
        with self._holding.writing(is_chore=True) as connection:
            data_type = self._lease.data_type
            self._wait("another load of it", lambda _: leases.try_to_take_turn(connection, data_type))
            self._wait(
                "the service to empty its queue",
                lambda asked_for: not leases.is_consumer_at_work(connection, data_type, asked_for),
            )
            if self._is_over.is_set():
                return
            if self._is_taken.is_set():  # we are back after an outage
                with closing(self._new_database()) as database:
                    self._lease.claim(database)
            else:
                self._lease.claim(lent)
                self._is_taken.set()
            while not self._is_over.wait(_PING_SECONDS):
                with self._holding.savepoint():
                    # A consumer that looked just before we took the turn can claim the type after us.
                    if not (self._lease.is_held(connection) or self._is_over.is_set()):
                        raise DatabaseUnavailable(f"Another writer has taken over {data_type.name}.")

    def _wait(self, awaited: str, is_done: Callable[[float], bool]) -> None:
        started, has_said = time.monotonic(), False
        while not self._is_over.is_set():
            waited = time.monotonic() - started
            with self._holding.savepoint():
                if is_done(waited):
                    return
            if waited > _QUIET_SECONDS and not has_said:
                has_said = True
                self._say(f"{self._lease.data_type.name}: waiting for {awaited}")
            time.sleep(_POLL_SECONDS)
