"""The parent's life: it starts the consumers, watches them and the servers, serves HTTP, and stops."""

import asyncio
import os
import signal
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version

import psutil

from procs.broker.connection import connect
from procs.broker.errors import BrokerUnavailable
from procs.broker.topology import Topology, declare
from procs.consumer.consumer import WAKE_SIGNAL
from procs.parent.child import Child
from procs.parent.logbook import log_progress, log_trouble
from procs.parent.lookout import look_forever
from procs.parent.monitor import Monitor
from procs.parent.supervisor_api import SupervisorApi
from procs.parent.web.app import web_app
from procs.parent.web.server import HttpServer
from procs.runtime.board import Dependency, Mode, State
from procs.runtime.forking import helper_processes
from procs.runtime.logs import log
from procs.runtime.settings import Settings


async def serve(settings: Settings, http: socket.socket, control: socket.socket) -> str | None:
    """Runs until it is asked to stop. Returns the reason if it gave up instead."""
    ending, finished = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, ending.set)
    loop.add_signal_handler(signal.SIGINT, ending.set)
    loop.add_signal_handler(signal.SIGCHLD, reap_orphans)

    def shut_down() -> None:
        ending.set()
        if settings.shutdown_supervisord and "SUPERVISOR_ENABLED" in os.environ:
            os.kill(os.getppid(), signal.SIGTERM)

    log.info("🎵 Starting", version=version("brainztableinator"), pid=os.getpid(), url=settings.health_url)
    for warning in settings.warnings:
        log.warning("⚠️ Check a setting", reason=warning)
    children = {name: Child(settings, name) for name in settings.data_types}
    for child in children.values():
        child.fatal_reason.add_done_callback(lambda _: ending.set())
        child.start()
    monitor = Monitor(
        settings, Mode.SERVICE, {name: child.slot.read for name, child in children.items()}, children
    )

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(HttpServer(web_app(monitor), finished).serve_on(http))
        tasks.create_task(
            HttpServer(SupervisorApi(children, shut_down, ending).app(), finished).serve_on(control)
        )
        chores = [
            tasks.create_task(monitor.sample_forever()),
            tasks.create_task(watch_heartbeats(children.values(), settings)),
            tasks.create_task(refresh_topology(children, monitor, settings)),
            tasks.create_task(look_forever(monitor, settings)),
            tasks.create_task(log_trouble(monitor)),
            tasks.create_task(log_progress(monitor, settings)),
        ]
        await ending.wait()
        log.info("🛑 Stopping")
        for chore in chores:
            chore.cancel()
        await asyncio.gather(*(child.stop() for child in children.values()))
        finished.set()

    reason = next(
        (child.fatal_reason.result() for child in children.values() if child.fatal_reason.done()), None
    )
    if reason:
        log.critical("⛔ Cannot go on", reason=reason)
    else:
        log.info("👋 Stopped", message_counts=monitor.health()["message_counts"])
    return reason


async def watch_heartbeats(children: Iterable[Child], settings: Settings) -> None:
    while True:
        await asyncio.sleep(settings.stuck_check_interval)
        await asyncio.gather(*(child.replace_if_stuck() for child in children))


def reap_orphans() -> None:
    """One by one: a blanket wait would take the statuses that multiprocessing waits for."""
    if os.getpid() == 1:
        for orphan in psutil.Process().children():
            if orphan.pid not in helper_processes():
                with suppress(ChildProcessError):
                    os.waitpid(orphan.pid, os.WNOHANG)


async def refresh_topology(children: Mapping[str, Child], monitor: Monitor, settings: Settings) -> None:
    """Again and again, because deleting an exchange silently unbinds our queue."""
    await asyncio.sleep(settings.startup_delay)
    while settings.topology_refresh_interval:
        await asyncio.sleep(settings.topology_refresh_interval)
        try:
            await _refresh(children, settings)
        except BrokerUnavailable as failure:
            monitor.probes.note(Dependency.BROKER, failure)
        else:
            monitor.probes.note(Dependency.BROKER, None)


async def _refresh(children: Mapping[str, Child], settings: Settings) -> None:
    async with connect(settings, "topology refresh") as broker:
        for name, child in children.items():
            child.declared = await declare(broker, Topology(settings.musicbrainz_exchange_prefix, name))
            for problem in child.declared.problems:
                log.error("🧭 A declaration failed", data_type=name, reason=problem)
            if child.declared.queued and child.slot.read().state is State.DISCONNECTED:
                child.send(WAKE_SIGNAL)
