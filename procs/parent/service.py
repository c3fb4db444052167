"""The parent's life: start the consumers, keep watch and serve, stop them."""

import asyncio
import os
import signal
import socket
from importlib.metadata import version

from procs.parent.child import Child
from procs.parent.monitor import Monitor
from procs.parent.progress_log import log_progress
from procs.parent.refresh import probe_database, refresh_topology
from procs.parent.supervisor_api import SupervisorApi
from procs.parent.trouble_log import log_trouble
from procs.parent.watchdog import reap_orphans, watch
from procs.parent.web.app import web_app
from procs.parent.web.server import HttpServer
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
    monitor = Monitor(settings, children)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(HttpServer(web_app(monitor), finished).serve_on(http))
        tasks.create_task(
            HttpServer(SupervisorApi(children, shut_down, ending).app(), finished).serve_on(control)
        )
        chores = [
            tasks.create_task(monitor.sample_forever()),
            tasks.create_task(watch(children.values(), settings)),
            tasks.create_task(refresh_topology(children, monitor, settings)),
            tasks.create_task(probe_database(monitor, settings)),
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
