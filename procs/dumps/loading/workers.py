"""The worker processes of a load, as its coordinator sees them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue

from db.connection import Database
from procs.dumps.loading import worker
from procs.dumps.loading.persistence import Outage
from procs.dumps.loading.worker import Result, Task
from procs.runtime.forking import CONTEXT
from procs.runtime.settings import Settings


class Workers:
    def __init__(self, executor: ProcessPoolExecutor, count: int) -> None:
        self._executor = executor
        self.count = count

    def submit(self, task: Task) -> Future[Result]:
        return self._executor.submit(worker.work, task)

    def do_chores(self, type_name: str, chores: Iterable[Callable[[Database], None]]) -> None:
        """Side by side, each on a worker's connection."""
        for running in [self._executor.submit(worker.do_chore, type_name, chore) for chore in chores]:
            running.result()


@contextmanager
def running_workers(settings: Settings, count: int, tell: Callable[[Outage], None]) -> Iterator[Workers]:
    """They are started when there is work for them, and killed at the end: no work is ever lost by that."""
    outages: SimpleQueue[Outage | None] = CONTEXT.SimpleQueue()

    def pass_on() -> None:
        while outage := outages.get():
            tell(outage)

    threading.Thread(target=pass_on, daemon=True).start()
    executor = ProcessPoolExecutor(count, CONTEXT, worker.start, (settings, outages))
    try:
        yield Workers(executor, count)
    finally:
        outages.put(None)
        processes = list(executor._processes.values())
        for process in processes:
            process.kill()
        executor.shutdown(cancel_futures=True)
