"""A load's worker processes, each of which takes tasks all the way to rows: unpacking, decoding and writing.

Not a ProcessPoolExecutor: that cannot kill its workers, and its named semaphores would outlive a `kill -9`.
"""

import gc
import queue
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from db import held
from db.connection import Database
from db.lease import Lease
from db.model.data_types import DataType
from db.model.envelopes import Batch, Envelope, Origin, of_one_kind
from db.writer import WriteOptions
from procs.dumps.lines import Parsed
from procs.dumps.loading.reporting import Reporting, retrying
from procs.dumps.reader import Result, Task, do_task
from procs.ingest.ingest import Ingest, Job, Meter
from procs.ingest.pool import Pool
from procs.runtime.database import new_database
from procs.runtime.errors import Failure
from procs.runtime.forking import CONTEXT, become_worker
from procs.runtime.settings import Settings


@dataclass(frozen=True)
class Destination:
    lease: Lease
    origin: Origin
    options: WriteOptions
    expected: int | None


class _Work(NamedTuple):
    data_type: DataType | None
    task: Task | None = None
    destination: Destination | None = None  # of the task; None in a dry run
    chore: Callable[[Database], None] | None = None  # other work for its connection, such as an index


class _OutageNews(NamedTuple):
    reason: str | None


class _Worker:
    """Runs in the worker's process."""

    def __init__(self, settings: Settings, pipe: Connection) -> None:
        self._pool = Pool(partial(new_database, settings))
        self._retrying = partial(retrying, tell=lambda reason: pipe.send(_OutageNews(reason)))
        self._ingests: dict[str, Ingest] = {}  # by type; each remembers what size of write gets through

    def answer(self, work: _Work) -> Result | Exception | None:
        try:
            if work.task:
                return do_task(work.task, partial(self._write, work.destination))
            if work.chore:
                self._retrying(partial(work.chore, self._pool.first))
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))  # which does not travel
            return error
        return None

    def _write(self, destination: Destination | None, parsed: Parsed, result: Result) -> None:
        if destination is None:
            return
        lease, options = destination.lease, destination.options
        name = lease.data_type.name
        if name not in self._ingests or self._ingests[name].lease != lease:
            self._ingests[name] = Ingest(self._pool, lease, options)
        ingest = self._ingests[name]
        ingest.usual_options = options
        meter = Meter(result.counts, defaultdict(float, result.phase_seconds))
        for envelopes in of_one_kind(parsed.envelopes):
            batch = Batch(
                envelopes, destination.origin, expected=destination.expected, rewrite=options.rewrite
            )
            job = Job(batch, meter)
            self._retrying(partial(ingest.write, job))
            result.with_skipped_items += job.with_skipped_items
            refused = [each for each in envelopes if each.refusal]
            readable = [each for each in refused if each.body]
            result.unreadable += len(refused) - len(readable)
            if readable and destination.origin.version:
                self._retrying(partial(self._keep, lease, job, readable))
        result.counts, result.phase_seconds = meter.counts, meter.phase_seconds

    def _keep(self, lease: Lease, job: Job, refused: list[Envelope]) -> None:
        assert job.admission and job.admission.import_id
        with lease.writing(self._pool.first, is_chore=True, locks_tables=False) as connection:
            held.keep(connection, lease.data_type, job.admission.import_id, refused)


def _serve(settings: Settings, pipe: Connection) -> None:
    """Answers each piece of work with its result or its exception, and tells of any outage before that."""
    become_worker()
    gc.freeze()
    gc.set_threshold(1_000_000)  # a batch makes many objects and no cycles
    worker = _Worker(settings, pipe)
    with suppress(EOFError, BrokenPipeError):  # the load has ended
        while True:
            pipe.send(worker.answer(pipe.recv()))


class Workers:
    """Each is started when there is work for it, and has a thread here that feeds it."""

    def __init__(self, settings: Settings, count: int, reporting: Reporting) -> None:
        self.count = count
        self._settings = settings
        self._reporting = reporting
        self._requests: queue.SimpleQueue[tuple[_Work, Future[Any]] | None] = queue.SimpleQueue()
        self._processes: list[BaseProcess] = []
        self._starting = threading.Lock()
        self._is_closed = False
        for _ in range(count):
            threading.Thread(target=self._feed, daemon=True).start()

    def submit(self, task: Task, destination: Destination | None) -> Future[Result]:
        return self._request(_Work(task.parser.data_type, task, destination))

    def do_chores(self, chores: Iterable[Callable[[Database], None]], data_type: DataType | None) -> None:
        """Side by side, each on a worker's connection."""
        for running in [self._request(_Work(data_type, chore=chore)) for chore in chores]:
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

    def _request(self, work: _Work) -> Future[Any]:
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
            process = CONTEXT.Process(target=_serve, args=(self._settings, theirs))
            process.start()
            self._processes.append(process)
        return ours

    def _ask(self, pipe: Connection, work: _Work) -> Any:
        pipe.send(work)
        while isinstance(answer := pipe.recv(), _OutageNews):
            self._reporting.note_outage(work.data_type, answer.reason)
        return answer
