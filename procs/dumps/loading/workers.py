"""The worker processes of a load, as its coordinator sees them.

Not a ProcessPoolExecutor: that cannot kill its workers, and its named semaphores would outlive a `kill -9`.
"""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from db.connection import Database
from procs.dumps.loading import worker
from procs.dumps.loading.persistence import Outage
from procs.dumps.loading.tasks import Chore, Result, Task
from procs.runtime.errors import Failure
from procs.runtime.forking import CONTEXT
from procs.runtime.settings import Settings

_Request = tuple[Task | Chore, Future[Any]]


class Workers:
    """Each is started when there is work for it, and has a thread here that feeds it."""

    def __init__(self, settings: Settings, count: int, tell: Callable[[Outage], None]) -> None:
        self.count = count
        self._settings = settings
        self._tell = tell
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._processes: list[BaseProcess] = []
        self._starting = threading.Lock()
        self._is_closed = False
        for _ in range(count):
            threading.Thread(target=self._feed, daemon=True).start()

    def submit(self, task: Task) -> Future[Result]:
        return self._request(task)

    def do_chores(self, jobs: Iterable[Callable[[Database], None]], type_name: str | None = None) -> None:
        """Side by side, each on a worker's connection."""
        for running in [self._request(Chore(job, type_name)) for job in jobs]:
            running.result()

    def close(self) -> None:
        """No work is lost by killing them: what is not committed is done by the next load."""
        with self._starting:
            self._is_closed = True
            for process in self._processes:
                process.kill()
        for _ in range(self.count):
            self._requests.put(None)
        for process in self._processes:
            process.join()

    def _request(self, work: Task | Chore) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((work, future))
        return future

    def _feed(self) -> None:
        pipe = None
        while request := self._requests.get():
            work, future = request
            if future.set_running_or_notify_cancel():
                try:
                    pipe = pipe or self._start_worker()
                    answer = self._ask(pipe, work)
                except (EOFError, OSError):
                    pipe = None
                    answer = Failure("A worker was killed: out of memory? Running this again is safe.")
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
            del request, work, future  # or they would be kept until the next one comes
        if pipe:
            pipe.close()

    def _start_worker(self) -> Connection:
        ours, theirs = CONTEXT.Pipe()
        with self._starting, theirs:
            if self._is_closed:
                raise EOFError
            process = CONTEXT.Process(target=worker.serve, args=(self._settings, theirs))
            process.start()
            self._processes.append(process)
        return ours

    def _ask(self, pipe: Connection, work: Task | Chore) -> Any:
        pipe.send(work)
        while isinstance(answer := pipe.recv(), Outage):
            self._tell(answer)
        return answer
