"""A load's hold on its types. Two loads take turns, and a consumer hands over once its queue is empty."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from db.connection import Database
from db.errors import DatabaseUnavailable, Replaced
from db.lease import SILENCE_SECONDS, Holder, HolderKind, Lease
from db.model.data_types import DataType
from procs.dumps.errors import Busy, DatabaseUnfit
from procs.dumps.loading.reporting import Reporting

_ASK_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1
_QUIET_SECONDS = 2  # a wait shorter than this is not worth a word
_LAST_RELEASE_SECONDS = 2
_PATIENCE_SECONDS = SILENCE_SECONDS + 2  # enough to outlast a holder that has died
_AWAITED = {HolderKind.LOAD: "another load of it", HolderKind.CONSUMER: "the service to empty its queue"}


@dataclass(eq=False)
class _Request:
    lease: Lease
    waits: bool
    granted: Future[None] = field(default_factory=Future)
    is_over: bool = False
    began_at: float = field(default_factory=time.monotonic)
    holder_seen_at: float = field(default_factory=time.monotonic)  # alive, or for the first time
    has_said: bool = False


class Leases:
    """One thread, on one connection, asks for them, keeps them alive, and gives them back."""

    def __init__(self, database: Database, reporting: Reporting) -> None:
        self._database = database
        self._reporting = reporting
        self._requests: list[_Request] = []
        self._changed = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._keep, name="leases", daemon=True)
        self._thread.start()

    @contextmanager
    def held(self, data_type: DataType, *, waits: bool) -> Iterator[Lease]:
        """Unless it `waits`, it raises Busy if another writer goes on working."""
        request = _Request(Lease(data_type, HolderKind.LOAD), waits)
        self._requests.append(request)
        self._changed.set()
        try:
            request.granted.result()
            yield request.lease
        finally:
            request.is_over = True
            self._changed.set()

    def close(self) -> None:
        """Giving them back only saves the next writer a few seconds, so it is not waited for long."""
        self._is_closed = True
        self._changed.set()
        self._thread.join(_LAST_RELEASE_SECONDS)
        self._database.abandon()

    def _keep(self) -> None:
        while not self._is_closed:
            is_waiting = not all(request.granted.done() for request in self._requests)
            self._changed.wait(_ASK_SECONDS if is_waiting else _HEARTBEAT_SECONDS)
            self._changed.clear()
            try:
                self._reporting.retrying(self._tend_all)
            except DatabaseUnfit as failure:
                for request in list(self._requests):
                    if not request.granted.done():
                        request.granted.set_exception(failure)
        with suppress(DatabaseUnavailable):
            for request in self._requests:
                request.lease.release(self._database)

    def _tend_all(self) -> None:
        """One type's trouble must not let another's lease lapse."""
        failures = []
        for request in list(self._requests):
            try:
                if not self._is_closed:
                    self._tend(request)
            except DatabaseUnavailable as failure:
                failures.append(failure)
        if failures:
            raise failures[0]

    def _tend(self, request: _Request) -> None:
        lease = request.lease
        if request.is_over:
            self._requests.remove(request)
            lease.release(self._database)  # if this fails, the lease lapses by itself
            return
        holder = lease.ask(self._database)
        if holder.token == lease.token:
            request.holder_seen_at = time.monotonic()
        elif self._is_at_work(holder, request):
            return
        else:
            try:
                lease.claim(self._database, holder)
            except Replaced:
                return
        if not request.granted.done():
            request.granted.set_result(None)

    def _is_at_work(self, holder: Holder, request: _Request) -> bool:
        now = time.monotonic()
        if holder.shows_life:
            request.holder_seen_at = now
        # A consumer shows life only once it has seen that a load is waiting.
        may_yet_answer = holder.kind is HolderKind.CONSUMER and now - request.holder_seen_at < SILENCE_SECONDS
        if not (holder.kind and (holder.shows_life or may_yet_answer)):
            return False
        if not (request.waits or request.granted.done()) and now - request.began_at > _PATIENCE_SECONDS:
            request.granted.set_exception(
                Busy(f"{request.lease.data_type.name}: another writer has it, so it comes later.")
            )
        if now - request.began_at > _QUIET_SECONDS and not request.has_said:
            request.has_said = True
            self._reporting.say(f"{request.lease.data_type.name}: waiting for {_AWAITED[holder.kind]}")
        return True
