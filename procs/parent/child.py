"""One consumer process as the parent sees it: started, stopped, and started again when it ends."""

import asyncio
import os
import signal
import time
from collections import Counter, deque
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil

from procs.consumer.consumer import STACKS_SIGNAL, run_consumer
from procs.parent.observation import ConsumerProcess, Restart, RestartKind
from procs.runtime.board import Declared, Report, Slot, State
from procs.runtime.forking import CONTEXT
from procs.runtime.logs import log
from procs.runtime.settings import Settings
from procs.runtime.waiting import wait_for_event

_GRACE_SECONDS = 6
_STUCK_GRACE_SECONDS = 1
_GOOD_RUN_SECONDS = 10


def restart_delay(failures: int) -> float:
    """Grows slowly, because it takes several deaths to single out a message that crashes its consumer."""
    return min(0.05 * 1.25 ** min(failures, 50), 30.0)


class Child:
    def __init__(self, settings: Settings, type_name: str) -> None:
        self.name = type_name
        self.slot = Slot()
        self.process: psutil.Process | None = None
        self.declared: Declared | None = None  # by the parent's own refresh
        self.recent_restarts: deque[Restart] = deque(maxlen=10)
        self.start_time = self.stop_time = 0.0
        self.fatal_reason: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._log = log.bind(data_type=type_name)
        self._stopping = asyncio.Event()
        self._gone = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._stuck_reason: str | None = None
        self._restart_counts: Counter[RestartKind] = Counter()
        self._deaths = self._handled_at_death = 0
        self._stacks, self._stacks_sink = CONTEXT.Pipe(duplex=False)
        self._watch_stacks()

    @property
    def wanted(self) -> bool:
        return not self._stopping.is_set()

    @property
    def active(self) -> bool:
        """Running, or about to be restarted."""
        return bool(self._keeper and not self._keeper.done())

    def observe(self, report: Report) -> ConsumerProcess:
        return ConsumerProcess(
            pid=self.process.pid if self.process else None,
            heartbeat_age=max(time.monotonic() - self.slot.heartbeat, 0),
            heartbeat_timeout=self._settings.heartbeat_timeout,
            wanted=self.wanted,
            restart_counts=self._restart_counts,
            recent_restarts=list(self.recent_restarts),
            fruitless_deaths=self._fruitless_deaths(report),
            refreshed=self.declared,
            refresh_interval=self._settings.topology_refresh_interval,
        )

    def start(self) -> None:
        is_first = self._keeper is None
        if is_first:
            self._log.info("🚀 Starting the consumer")
        else:
            self._note_restart(RestartKind.REQUESTED, "started with supervisorctl")
        self._stopping.clear()
        process = self._spawn(self._settings.startup_delay if is_first else 0)
        self._keeper = asyncio.create_task(self._keep_running(process))

    async def stop(self) -> None:
        """Returns once the process is gone."""
        self._stopping.set()
        await self._end(_GRACE_SECONDS)
        if self._keeper:
            await asyncio.shield(self._keeper)

    async def replace_if_stuck(self) -> None:
        if not (reason := self.observe(self.slot.read()).why_stuck):
            return
        self._stuck_reason, gone = reason, self._gone
        self._log.error("🧊 The consumer is stuck", reason=reason)
        self.send(STACKS_SIGNAL)
        if not await wait_for_event(gone, 0.3):
            await self._end(_STUCK_GRACE_SECONDS)

    def send(self, signal_number: int) -> None:
        if self.process:
            with suppress(psutil.NoSuchProcess):
                self.process.send_signal(signal_number)

    async def _end(self, grace: float) -> None:
        gone = self._gone
        self.send(signal.SIGTERM)
        if self.process and not await wait_for_event(gone, grace):
            self.send(signal.SIGKILL)

    def _spawn(self, delay: float) -> BaseProcess | None:
        self.slot.write(Report(self.slot.read().tally))
        self.slot.beat()
        self._gone, self._stuck_reason, self.start_time = asyncio.Event(), None, time.time()
        arguments = (self._settings, self.name, self.slot, self._stacks_sink, delay)
        process = CONTEXT.Process(target=run_consumer, args=arguments)
        try:
            process.start()
        except (OSError, EOFError) as error:
            self._log.error("💥 Could not fork", reason=str(error))
            return None
        with suppress(psutil.NoSuchProcess):
            self.process = psutil.Process(process.pid)
        return process

    async def _keep_running(self, process: BaseProcess | None) -> None:
        failures = 0
        while True:
            started, handled = time.monotonic(), self.slot.read().tally.counts.handled
            exit_code = await self._wait_for_exit(process) if process else None
            report = self.slot.read()
            if report.is_exit_fatal and not self.fatal_reason.done():
                self.fatal_reason.set_result(report.exit_reason or "")
            if report.is_exit_fatal or not self.wanted:
                self._log.info("🛑 The consumer has stopped")
                return
            self._note_restart(*self._cause(exit_code, report))
            self._deaths = self._fruitless_deaths(report) + 1
            self._handled_at_death = report.tally.counts.handled
            did_well = report.tally.counts.handled > handled or time.monotonic() - started > _GOOD_RUN_SECONDS
            failures = 0 if did_well else failures + 1
            if await wait_for_event(self._stopping, restart_delay(failures)):
                return
            process = self._spawn(0)

    async def _wait_for_exit(self, process: BaseProcess) -> int | None:
        loop = asyncio.get_running_loop()
        loop.add_reader(process.sentinel, self._gone.set)
        await self._gone.wait()
        loop.remove_reader(process.sentinel)
        self.send(signal.SIGKILL)  # the sentinel also fires when only the fork server has died
        exit_code, self.process, self.stop_time = process.exitcode, None, time.time()
        process.close()
        return exit_code

    def _fruitless_deaths(self, report: Report) -> int:
        """How often in a row it has died, with no record handled and no time without work since."""
        has_no_work = report.state in (State.IDLE, State.STANDBY) and report.queued == 0
        if report.tally.counts.handled > self._handled_at_death or (has_no_work and self.process):
            self._deaths = 0
        return self._deaths

    def _cause(self, exit_code: int | None, report: Report) -> tuple[RestartKind, str]:
        if self._stuck_reason:
            return RestartKind.STUCK, self._stuck_reason
        if exit_code is None:
            return RestartKind.EXITED, "could not be forked"
        if exit_code < 0:
            return RestartKind.KILLED, f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        return RestartKind.EXITED, report.exit_reason or f"exited with status {exit_code}"

    def _note_restart(self, kind: RestartKind, reason: str) -> None:
        self._restart_counts[kind] += 1
        self.recent_restarts.appendleft(Restart(time.time(), kind, reason))
        self._log.warning("🔄 Restarting the consumer", reason=reason)

    def _watch_stacks(self) -> None:
        """faulthandler writes plain text a few bytes at a time, and the log takes whole JSON lines."""
        loop, descriptor = asyncio.get_running_loop(), self._stacks.fileno()

        def let_it_finish() -> None:
            loop.remove_reader(descriptor)
            loop.call_later(0.1, log_threads)

        def log_threads() -> None:
            for stack in os.read(descriptor, 2**16).decode(errors="replace").strip().split("\n\n"):
                self._log.warning("🧵 Stack of a thread", stack=stack)
            self._watch_stacks()

        loop.add_reader(descriptor, let_it_finish)
