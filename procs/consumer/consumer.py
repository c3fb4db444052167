"""A consumer process: it connects, takes its type over, consumes, and disconnects when all is done."""

import asyncio
import faulthandler
import gc
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from db.errors import IncompatibleDatabase, Replaced
from db.model.data_types import QUEUE_TYPES, DataType
from db.retrying import Retry
from procs.broker.connection import connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.topology import Topology, declare
from procs.consumer.session import Session, SessionEnd
from procs.consumer.storage import Stopping, Storage
from procs.consumer.takeover import QueueWatch, wait_to_take_over
from procs.runtime.board import Dependency, Slot, State
from procs.runtime.forking import die_with_parent
from procs.runtime.logs import configure_logging, dropped_log_lines, flush_log, log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings
from procs.runtime.waiting import in_background, wait_for_event

WAKE_SIGNAL = signal.SIGUSR2
STACKS_SIGNAL = signal.SIGUSR1
SIGNALS = (signal.SIGTERM, signal.SIGINT, WAKE_SIGNAL, STACKS_SIGNAL)
_LARGEST_PREFETCH = 65535
_BATCHES_A_WINDOW = 3
_LAST_WRITE_SECONDS = 4  # after being asked to stop; the parent kills a consumer after six


class WriteHung(Exception):
    """Only the end of the process can be rid of a thread."""


class Consumer:
    def __init__(self, settings: Settings, data_type: DataType, reporter: Reporter) -> None:
        self._settings = settings
        self._topology = Topology(settings.musicbrainz_exchange_prefix, data_type.name)
        self._reporter = reporter
        self._report = reporter.report
        self._stopping = asyncio.Event()
        self._woken = asyncio.Event()
        self._storage = Storage(settings, data_type, reporter, self._stopping)
        self._session: Session | None = None

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()
        asyncio.get_running_loop().call_later(_LAST_WRITE_SECONDS, self._storage.pool.interrupt)
        if self._session:
            self._session.stop()

    def wake(self) -> None:
        self._woken.set()

    async def run(self, delay: float) -> None:
        async with in_background(self._beat()):
            with suppress(Stopping):
                await self._pause(delay)
                await Retry(BrokerUnavailable).call_async(self._serve, self._pause)
            await self._storage.disconnect()
        self._reporter.publish()

    async def _pause(self, seconds: float) -> None:
        if await wait_for_event(self._stopping, seconds):
            raise Stopping

    async def _beat(self) -> None:
        tally = self._reporter.tally
        dropped_by_earlier_consumers = tally.dropped_log_lines
        while True:
            tally.dropped_log_lines = dropped_by_earlier_consumers + dropped_log_lines()
            if self._storage.pool.is_hung:
                raise WriteHung("a write did not return, even when its connection was cut")
            if self._session:
                self._session.report()
            else:
                self._reporter.publish()
            await asyncio.sleep(min(0.5, self._settings.heartbeat_timeout / 4))

    def _note_broker_failure(self, failure: BrokerUnavailable) -> None:
        self._report.queued = self._report.dead_letters = None
        if failure.was_connected:
            self._reporter.tally.lost_connections += 1
            self._reporter.tally.last_loss = str(failure)[:1000]
        self._reporter.enter(State.STARTING)
        self._reporter.waiting(Dependency.BROKER, failure)

    async def _serve(self) -> None:
        while not self._stopping.is_set():
            try:
                if await self._connect_and_work() is SessionEnd.FINISHED:
                    await self._rest()
            except Replaced as replaced:
                log.warning("👥 Standing by", reason=str(replaced))
            except BrokerUnavailable as failure:
                self._note_broker_failure(failure)
                raise

    async def _connect_and_work(self) -> SessionEnd:
        settings, storage = self._settings, self._storage
        watch = QueueWatch(self._topology, self._reporter)
        try:
            async with connect(settings, self._topology.type_name) as broker:
                self._report.declared = await declare(broker, self._topology)
                for problem in self._report.declared.problems:
                    log.error("🧭 A declaration failed", reason=problem)
                self._reporter.reached(Dependency.BROKER)
                async with (
                    in_background(watch.watch_queue(broker)),
                    in_background(watch.watch_dead_letters(broker)),
                ):
                    channel = await wait_to_take_over(broker, self._topology, storage, self._reporter, watch)
                    wanted = min(_BATCHES_A_WINDOW * settings.postgres_batch_size, _LARGEST_PREFETCH)
                    window = await storage.claim(wanted)
                    self._session = Session(settings, self._topology, storage, self._reporter, watch)
                    return await self._session.work(broker, channel, window)
        finally:
            self._session = None
            self._report.subscribed, self._report.in_flight = False, 0
            await storage.release()

    async def _rest(self) -> None:
        """Stay disconnected until the queue has something."""
        log.info("💤 Import complete and queue quiet: disconnected")
        await self._storage.disconnect()
        self._report.connected_to.clear()
        self._reporter.enter(State.DISCONNECTED)
        if not self._stopping.is_set():
            self._woken.clear()
        while not await wait_for_event(self._woken, self._settings.queue_check_interval):
            async with connect(self._settings, f"{self._topology.type_name} queue check") as broker:
                self._report.declared = await declare(broker, self._topology)
            if self._report.declared.queued:
                return


def run_consumer(settings: Settings, type_name: str, slot: Slot, stacks: Connection, delay: float) -> None:
    die_with_parent()
    configure_logging(settings.log_level, type_name)
    faulthandler.enable(stacks.fileno())
    faulthandler.register(STACKS_SIGNAL, stacks.fileno())
    # A writer that waits for the interpreter leaves PostgreSQL idle.
    sys.setswitchinterval(0.001)
    reporter = Reporter(slot)
    status = 1
    try:
        asyncio.run(_serve(Consumer(settings, QUEUE_TYPES[type_name], reporter), delay))
        status = 0
    except IncompatibleDatabase as error:
        reporter.note_exit(str(error), is_fatal=True)
    except WriteHung as error:
        faulthandler.dump_traceback(stacks.fileno())
        reporter.note_exit(str(error), is_fatal=False)
    except Exception as error:
        log.critical("💥 Crashed", exc_info=True)
        reporter.note_exit(f"crashed: {type(error).__name__}", is_fatal=False)
    finally:
        flush_log()
        os._exit(status)  # without waiting for a thread that may never return


async def _serve(consumer: Consumer, delay: float) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, consumer.stop)
    loop.add_signal_handler(signal.SIGINT, consumer.stop)
    loop.add_signal_handler(WAKE_SIGNAL, consumer.wake)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    _collect_garbage()
    await consumer.run(delay)


def _collect_garbage() -> None:
    """By the clock: a closed connection is a cycle of few objects, which can hold megabytes of messages."""
    gc.collect()
    asyncio.get_running_loop().call_later(10, _collect_garbage)
