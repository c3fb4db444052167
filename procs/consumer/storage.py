"""The consumer's database side. Its work runs on a thread, one job at a time, and outages are waited out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from db import filling, lease, schema
from db.connection import Connection
from db.errors import Contention, DatabaseUnavailable
from db.imports import standing
from db.imports.standing import Standing
from db.lease import Holder, HolderKind, Lease
from db.model.data_types import BY_ENTITY, DataType
from db.retrying import Retry
from procs.ingest.pool import Pool
from procs.runtime.board import Dependency, State
from procs.runtime.database import new_database
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings
from procs.runtime.waiting import wait_for_event

OnFailure = Callable[[], Awaitable[None]] | None

_LOOK_SECONDS = 10
# A message never makes a record of these, so their relationships usually have one writer.
UNQUEUED_ENTITIES = frozenset(entity for entity, each in BY_ENTITY.items() if not each.has_queue)


class Stopping(Exception):
    """The consumer was asked to stop while it waited for something."""


class Storage:
    def __init__(
        self, settings: Settings, data_type: DataType, reporter: Reporter, stopping: asyncio.Event
    ) -> None:
        self.data_type = data_type
        self.pool = Pool(partial(new_database, settings), settings.writers_per_type, len(settings.data_types))
        self.database = self.pool.first
        self.lease = Lease(data_type, HolderKind.CONSUMER)
        self.holder = Holder()  # at the last look
        # It raises once the broker has taken its messages back, since waiting to store them is then in vain.
        self.require_open_channel: Callable[[], None] = lambda: None
        self._reporter = reporter
        self.stopping = stopping
        self._thread = ThreadPoolExecutor(1, "database")
        self._has_lease = False
        self._may_have_lost_writes = False

    @property
    def must_make_way(self) -> bool:
        """For a load. But a consumer that has died has left its queue to empty first."""
        return self.holder.is_wanted_by_load and self.holder.kind is not HolderKind.CONSUMER

    async def retrying[T](self, job: Callable[[], T], on_failure: OnFailure = None) -> T:
        """Try until the database lets it through. Never by requeueing, which counts against a message."""

        async def attempt() -> T:
            try:
                return await self.run(job)
            except DatabaseUnavailable:
                if on_failure:
                    await on_failure()
                raise

        retry = Retry(
            DatabaseUnavailable,
            waits_for_person=True,
            tell=partial(self._reporter.note_outage, Dependency.DATABASE),
        )
        result = await retry.call_async(attempt, self._pause)
        self._reporter.reached(Dependency.DATABASE)
        return result

    async def run[T](self, job: Callable[[], T]) -> T:
        """One try."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, job)

    async def write[T](self, statements: Callable[[Connection], T]) -> T:
        """A transaction of our own bookkeeping, as the holder of the lease."""
        return await self.retrying(partial(self.write_now, statements))

    def write_now[T](self, statements: Callable[[Connection], T]) -> T:
        with self.lease.writing(self.database, is_chore=True, locks_tables=False) as connection:
            return statements(connection)

    async def migrate(self) -> None:
        await self.retrying(self._migrate)
        if self._reporter.report.state is State.MIGRATING:
            self._reporter.enter(State.STARTING)

    async def get_ready(self) -> None:
        """Return once a write could succeed, so that no delivery is taken in vain."""
        await self.retrying(self._probe)

    async def look(self) -> Standing:
        """Learn what others have done: a load, a prune, or a consumer that has replaced this one."""
        return await self.retrying(self._look)

    async def claim(self, window: int) -> int:
        """Become the type's one writer. Returns the prefetch window to use."""
        self.lease = Lease(self.data_type, HolderKind.CONSUMER)
        await self.retrying(self._claim)
        self.database.opening_statement = self.lease.presence
        self._has_lease = True
        await self.retrying(partial(filling.merge_own_runs, self.database, self.lease))
        return await self.write(lambda connection: lease.widest_window(connection, self.data_type, window))

    async def release(self) -> None:
        """Only saves a load from waiting for us, so one try is enough."""
        had_lease, self._has_lease = self._has_lease, False
        self.database.opening_statement = ""
        if had_lease and Dependency.DATABASE not in self._reporter.report.waiting_for:
            with suppress(DatabaseUnavailable):
                await self.run(partial(self.lease.release, self.database))

    async def disconnect(self) -> None:
        await self.run(self.pool.close)
        self._reporter.report.connected_to.discard(Dependency.DATABASE)

    def _run[T](self, job: Callable[[], T]) -> T:
        report = self._reporter.report
        report.database_busy_since = time.monotonic()
        try:
            if self._may_have_lost_writes and self._has_lease:
                self.lease.end_lost_writes(self.database)
            self._may_have_lost_writes = False
            return job()
        except DatabaseUnavailable as failure:
            self._may_have_lost_writes |= failure.may_have_committed
            if self._has_lease and self.database.is_open:
                with suppress(DatabaseUnavailable):
                    self.lease.show_life(self.database)  # or a load would take our silence for an empty queue
            raise
        finally:
            report.database_busy_since = None
            self.pool.give_back_spare()

    def _probe(self) -> None:
        with self.database.writing(self.lease.tables) as connection:
            schema.require_writable(connection, self.data_type)
        self.pool.learn_limits()

    def _migrate(self) -> None:
        with self.database.connected(_LOOK_SECONDS) as connection:
            if schema.current_version(connection) == schema.CORE.latest_version:
                return
        self._reporter.enter(State.MIGRATING)
        try:
            for name in schema.migrate(self.database):
                log.info("🧱 Migration applied", migration=name)
        except Contention:
            raise  # waiting for a lock is part of migrating
        except DatabaseUnavailable:
            self._reporter.enter(State.STARTING)
            raise

    def _look(self) -> Standing:
        with self.database.reading(_LOOK_SECONDS) as connection:
            current = standing.read(connection, self.data_type)
            self.holder = lease.holder_of(connection, self.data_type)
        self._reporter.show(current)
        if self._has_lease and self.holder.token != self.lease.token:
            raise self.lease.replaced()
        if self._has_lease and self.holder.is_wanted_by_load:
            self.lease.show_life(self.database)
        return current

    def _claim(self) -> None:
        with self.database.reading(_LOOK_SECONDS) as connection:
            last = lease.holder_of(connection, self.data_type)
        if last.kind is HolderKind.LOAD and last.is_wanted_by_load:
            raise self.lease.replaced()
        self.lease.claim(self.database, last)

    async def _pause(self, seconds: float) -> None:
        if await wait_for_event(self.stopping, seconds):
            raise Stopping
        self.require_open_channel()
