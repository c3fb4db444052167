"""The consumer's database side: writer threads, each with a connection, and a deadline on all they do."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from db import entities, imports, prune, schema
from db.connection import Database
from db.data_types import DataType
from db.errors import Contention, DatabaseUnavailable
from db.imports import Import, Origin
from db.writer import Outcome, Writer
from procs.consumer.inbox import Delivery
from procs.consumer.reporter import Reporter
from procs.logs import log
from procs.settings import Settings

_CANCEL_SECONDS = 5
_CHORE_SECONDS = 6 * 3600  # migrating or counting a whole table is not a batch
_SMALLEST_SHARE = 100  # below this, a second transaction costs more than it gains


class Store:
    def __init__(self, settings: Settings, data_type: DataType, reporter: Reporter) -> None:
        self._settings = settings
        self._data_type = data_type
        self._reporter = reporter
        self._databases = [
            Database(settings.database_parameters, settings.batch_timeout)
            for _ in range(settings.writers_per_type)
        ]
        self._database = self._databases[0]
        self._writers = [Writer(database, data_type) for database in self._databases]
        self._threads = ThreadPoolExecutor(len(self._writers), "writer")
        self._unwritten: Sequence[Delivery] = ()
        self.instance = uuid.uuid4().hex

    async def get_ready(self) -> None:
        """Raise DatabaseUnavailable unless a write would succeed, so that no delivery is taken in vain."""
        if await self._run(self._version) < schema.LATEST_VERSION:
            await self._migrate()
        await self._run(self._probe)
        self._unwritten = ()
        await self.read_imports()

    async def write(self, batch: Sequence[Delivery], origin: Origin) -> float:
        """Commit the batch. Returns the database's time if a message was refused. Safe to call again."""
        self._unwritten, started = batch, time.monotonic()
        shares = self._share(batch)
        outcomes = [Outcome() for _ in shares]
        jobs = zip(self._writers, shares, outcomes, strict=False)
        try:
            await self._run_all([partial(writer.write, share, origin, out) for writer, share, out in jobs])
        finally:
            for outcome in outcomes:
                self._count(outcome)
        self._unwritten = ()
        self._reporter.tally.add_write(time.monotonic() - started)
        return max(outcome.refused_at for outcome in outcomes)

    async def apply_marker(self, delivery: Delivery, origin: Origin) -> None:
        def apply() -> None:
            assert delivery.marker
            digest = entities.digest(delivery.body)
            with self._database.writing(self._data_type) as connection:
                imports.apply_marker(
                    connection, self._data_type, delivery.marker, digest, delivery.repeated, origin
                )

        await self._run(apply)

    async def read_imports(self, *, with_chores: bool = False) -> None:
        """Other instances take part in an import too, so its state is read and not remembered."""
        recent: list[Import] = await self._run(self._recent_imports)
        if with_chores and (finished := imports.last_complete(recent)) and finished.needs_count:
            await self._run(self._close_import, _CHORE_SECONDS)
            recent = await self._run(self._recent_imports)
        self._reporter.tally.imports = recent

    def close(self) -> None:
        for database in self._databases:
            database.close()
        self._reporter.report.connected_to.discard("database")

    async def _migrate(self) -> None:
        self._reporter.enter("migrating")
        try:
            for name in await self._run(partial(schema.migrate, self._database), _CHORE_SECONDS):
                log.info("🧱 Migration applied", migration=name)
        except Contention:
            raise  # waiting for a lock is part of migrating
        except DatabaseUnavailable:
            self._reporter.report.state = "starting"
            raise

    def _version(self) -> int:
        with self._database.connected() as connection:
            return schema.current_version(connection)

    def _probe(self) -> None:
        with self._database.writing(self._data_type) as connection:
            schema.require_writable(connection, self._data_type)
        if unwritten := [delivery for delivery in self._unwritten if not delivery.committed]:
            self._writers[0].rehearse(unwritten)

    def _recent_imports(self) -> list[Import]:
        with self._database.reading() as connection:
            return imports.recent(connection, self._data_type)

    def _close_import(self) -> None:
        if not (counted := prune.count_import(self._database, self._data_type)):
            return
        figures = {"import_id": counted.id, "expected": counted.expected, "shortfall": counted.shortfall}
        if counted.shortfall:
            log.warning("🕳️ Records were announced that never reached us", **figures)
        else:
            log.info("🏁 Import complete", **figures, vanished=counted.vanished)
        if self._settings.prune_after_import and counted.vanished:
            plan = prune.plan(self._database, self._data_type, force=False)
            if plan.refusal:
                log.warning("✂️ Not pruning", reason=plan.refusal)
            else:
                log.info("✂️ Pruned", removed=sum(prune.remove(self._database, plan)))

    def _share(self, batch: Sequence[Delivery]) -> Sequence[Sequence[Delivery]]:
        """Split by MBID, so that the versions of one record stay in order."""
        count = min(len(self._writers), len(batch) // _SMALLEST_SHARE)
        if count <= 1:
            return [batch]
        shares: list[list[Delivery]] = [[] for _ in range(count)]
        for delivery in batch:
            shares[hash(delivery.mbid) % count].append(delivery)
        return shares

    def _count(self, outcome: Outcome) -> None:
        tally = self._reporter.tally
        outcome.counts.dead_lettered = 0  # they count once the broker has confirmed them
        if outcome.counts.stored:
            tally.counts += outcome.counts
            tally.last_commit_time = time.time()
        for phase, seconds in outcome.phase_seconds.items():
            tally.phase_seconds[phase] = tally.phase_seconds.get(phase, 0) + seconds

    async def _run(self, job: Callable[[], Any], timeout: float | None = None) -> Any:
        return (await self._run_all([job], timeout))[0]

    async def _run_all(self, jobs: Sequence[Callable[[], Any]], timeout: float | None = None) -> list[Any]:
        loop, timeout = asyncio.get_running_loop(), timeout or self._settings.batch_timeout
        running = asyncio.gather(
            *(loop.run_in_executor(self._threads, job) for job in jobs), return_exceptions=True
        )
        if not (await asyncio.wait([running], timeout=timeout))[0]:
            log.warning("⌛ Cancelling a write that passed BATCH_TIMEOUT", seconds=timeout)
            await self._cancel(running)
        for result in running.result():
            if isinstance(result, BaseException):
                raise result
        return running.result()

    async def _cancel(self, running: asyncio.Future[Any]) -> None:
        with ExitStack() as stack:
            for database in self._databases:
                stack.enter_context(database.cancelling())
            if not (await asyncio.wait([running], timeout=_CANCEL_SECONDS))[0]:
                self._reporter.give_up("a write did not return, even when cancelled")
