"""A load's worker processes, each of which takes tasks all the way to rows: unpacking, decoding and writing.

Not a ProcessPoolExecutor: that cannot kill its workers, and its named semaphores would outlive a `kill -9`.
"""

import gc
import os
import queue
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from db import held
from db.connection import Database
from db.lease import Lease
from db.model.data_types import DataType
from db.model.envelopes import Arrival, Batch, Envelope, Origin, WriteOptions, of_one_kind
from procs.dumps.lines import Parsed, lost
from procs.dumps.loading.reporting import Reporting, retrying
from procs.dumps.tasks import NumberedLine, Result, Task, do_task, lines_one_by_one
from procs.ingest.ingest import Ingest, Job, Meter
from procs.ingest.pool import Pool
from procs.runtime.database import new_database
from procs.runtime.errors import Failure
from procs.runtime.forking import CONTEXT, become_worker
from procs.runtime.settings import Settings

_IDLE_SECONDS = 1  # then a worker gives up its connection, for which another may be waiting
_MOST_DEADLY_LINES = 20  # in one task; past that, it is hardly the lines that are at fault
_DEADLY = "its worker died each time that it was read: out of memory?"


class _WorkerDied(Exception):
    """Or it ran out of memory, or we did in talking to it."""


@dataclass(frozen=True)
class Destination:
    lease: Lease
    origin: Origin
    options: WriteOptions
    expected: int | None
    arrival: Arrival = Arrival.FRESH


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
        self._pool.first.compresses_wal = True
        self._retrying = partial(retrying, tell=lambda reason: pipe.send(_OutageNews(reason)))
        self._ingests: dict[str, Ingest] = {}  # by type; each remembers what size of write gets through

    def rest(self) -> None:
        self._pool.close()

    def answer(self, work: _Work) -> Result | Exception | None:
        try:
            if work.task:
                return do_task(work.task, partial(self._write, work.destination))
            if work.chore:
                self._retrying(partial(work.chore, self._pool.first))
        except MemoryError:
            os._exit(1)  # its connection may be in mid-statement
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
            batch = Batch(envelopes, destination.origin, destination.arrival, destination.expected)
            job = Job(batch, meter)
            self._retrying(partial(ingest.write, job))
            result.with_skipped_items += job.with_skipped_items
            refused = [each for each in envelopes if each.refusal]
            readable = [each for each in refused if 0 < len(each.body) <= held.LARGEST_KEPT]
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
    with suppress(EOFError, BrokenPipeError, MemoryError):  # the load has ended, or will see that we have
        while True:
            if not pipe.poll(_IDLE_SECONDS):
                worker.rest()
            pipe.send(worker.answer(pipe.recv()))


class _Process:
    """One worker as the load sees it. It is started when there is work for it, and again if it has died."""

    def __init__(self, settings: Settings, reporting: Reporting) -> None:
        self._settings = settings
        self._reporting = reporting
        self._process: BaseProcess | None = None
        self._pipe: Connection | None = None
        self._starting = threading.Lock()
        self._is_closed = False

    def do(self, work: _Work) -> Any:
        try:
            return self._ask(work)
        except _WorkerDied:
            if work.task:
                return self._do_in_parts(work, work.task)
            raise _out_of_memory() from None

    def close(self) -> None:
        """No work is lost by killing it: what is not committed is done by the next load."""
        with self._starting:
            self._is_closed = True
            self._kill()

    def hang_up(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe:
            pipe.close()

    def _do_in_parts(self, work: _Work, task: Task) -> Result:
        """Halve what kills a worker, until a line does so twice by itself. That line is then left out."""
        destination = work.destination and replace(work.destination, arrival=Arrival.REPEATED)
        result, lines = lines_one_by_one(task)

        def is_survived(part: list[NumberedLine]) -> bool:
            limit = task.limit and task.limit - result.good_records
            if limit == 0:
                return True
            with suppress(_WorkerDied):
                result.add(
                    self._ask(
                        _Work(work.data_type, Task(result.parser, limit, numbered_lines=part), destination)
                    )
                )
                return True
            return False

        parts, deadly_lines = [lines], 0
        while parts:
            part = parts.pop()
            if is_survived(part):
                continue
            if len(part) > 1:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
            elif not is_survived(part):
                deadly_lines += 1
                stand_ins = [line._replace(text=lost(line.text, _DEADLY)) for line in part]
                if deadly_lines > _MOST_DEADLY_LINES or not is_survived(stand_ins):
                    raise _out_of_memory()
        return result

    def _ask(self, work: _Work) -> Any:
        try:
            pipe = self._pipe or self._start()
            pipe.send(work)
            while isinstance(answer := pipe.recv(), _OutageNews):
                self._reporting.note_outage(work.data_type, answer.reason)
        except EOFError, OSError, MemoryError:
            with self._starting:
                self._kill()
            self.hang_up()
            raise _WorkerDied from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> Connection:
        with self._starting:
            if self._is_closed:
                raise Failure("The load has ended.")
            self._pipe, theirs = CONTEXT.Pipe()
            with theirs:
                process = CONTEXT.Process(target=_serve, args=(self._settings, theirs))
                process.start()
                self._process = process
            return self._pipe

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.join()


def _out_of_memory() -> Failure:
    return Failure(
        "Workers keep dying: out of memory? Try fewer, with --workers. Running this again is safe."
    )


class Workers:
    """Each has a thread here that feeds it."""

    def __init__(self, settings: Settings, count: int, reporting: Reporting) -> None:
        self.count = count
        self._requests: queue.SimpleQueue[tuple[_Work, Future[Any]] | None] = queue.SimpleQueue()
        self._processes = [_Process(settings, reporting) for _ in range(count)]
        for process in self._processes:
            threading.Thread(target=self._feed, args=(process,), name="feeder", daemon=True).start()

    def submit(self, task: Task, destination: Destination | None) -> Future[Result]:
        return self._request(_Work(task.parser.data_type, task, destination))

    def do_chores(self, chores: Iterable[Callable[[Database], None]], data_type: DataType | None) -> None:
        """Side by side, each on a worker's connection."""
        running = [self.start_chore(chore, data_type) for chore in chores]
        try:
            for each in running:
                each.result()
        except Exception:
            wait([each for each in running if not each.cancel()])  # nothing may be written behind our back
            raise

    def start_chore(self, chore: Callable[[Database], None], data_type: DataType | None) -> Future[None]:
        return self._request(_Work(data_type, chore=chore))

    def close(self) -> None:
        for process in self._processes:
            process.close()
            self._requests.put(None)

    def _request(self, work: _Work) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((work, future))
        return future

    def _feed(self, process: _Process) -> None:
        while request := self._requests.get():
            work, future = request
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(process.do(work))
                except Exception as error:
                    future.set_exception(error)
            del request, work, future  # or they would be kept until the next one comes
        process.hang_up()
