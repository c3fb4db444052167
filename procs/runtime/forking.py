"""Child processes that start clean, start fast, and never outlive their parent."""

import fcntl
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

from procs.runtime.errors import Failure

Emit = Callable[[Any], None]

# A plain fork would hand the child our sockets, signal handlers and locks.
CONTEXT = multiprocessing.get_context("forkserver")


@contextmanager
def fork_server(preload: str) -> Iterator[None]:
    """The block starts at once; the server imports `preload` meanwhile."""
    os.environ["PYTHONSAFEPATH"] = "1"  # or a `db` folder where the user stands would replace ours
    CONTEXT.set_forkserver_preload([preload])
    forkserver.ensure_running()
    try:
        yield
    finally:
        # Left alone, they would outlast us by a moment.
        for pid, helper in helper_processes().items():
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                helper._stop()


def helper_processes() -> dict[int, Any]:
    """The two processes that multiprocessing runs for itself, by PID."""
    server: Any = forkserver._forkserver
    tracker: Any = resource_tracker._resource_tracker
    return {pid: each for pid, each in ((server._forkserver_pid, server), (tracker._pid, tracker)) if pid}


def die_with_parent() -> None:
    """Have the kernel kill us when the parent's pipe closes, which works even if we are frozen."""
    parent = multiprocessing.parent_process()
    assert parent
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)


def become_worker() -> None:
    die_with_parent()
    threading.excepthook = _die_with_thread
    bytes(30 * 2**20)  # after freeing this, glibc reuses large buffers and stops mapping each anew
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # these are for the parent to answer


def _die_with_thread(death: threading.ExceptHookArgs) -> None:
    """The parent notices that, where it would wait for ever on a worker that lacks a thread."""
    if death.exc_type is not MemoryError:
        threading.__excepthook__(death)
    os._exit(1)


def side_by_side[Job](work: Callable[[Job, Emit], None], jobs: Iterable[Job]) -> Iterator[Any]:
    """Run each job in a process of the fork server. Yields what they emit, and any Failure that ends one."""
    running = {}
    with ExitStack() as cleanup:
        for job in jobs:
            events, sink = CONTEXT.Pipe(duplex=False)
            with sink:
                running[events] = process = CONTEXT.Process(target=_work, args=(work, job, sink))
                process.start()
            for step in (events.close, process.join, process.kill):
                cleanup.callback(step)
        while running:
            for ready in wait(running):
                assert isinstance(ready, Connection)
                try:
                    yield ready.recv()
                except EOFError:
                    (process := running.pop(ready)).join()
                    if process.exitcode:
                        yield Failure(f"A worker ended with status {process.exitcode}: out of memory?")


def _work[Job](work: Callable[[Job, Emit], None], job: Job, sink: Connection) -> None:
    become_worker()
    try:
        work(job, sink.send)
    except Failure as error:
        sink.send(error)
