"""A process that takes pieces of a dump all the way to rows: unpacking, decoding and writing."""

import gc
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

from db.connection import Database
from db.lease import Lease
from db.model.envelopes import Batch, Counts, Label
from db.writer import Manner
from procs.dumps.content import Piece
from procs.dumps.lines import Text
from procs.dumps.loading.persistence import Outage, persist
from procs.dumps.reader import BadLine, Reader, Run
from procs.ingest.ingest import Ingest
from procs.ingest.job import Job
from procs.ingest.pool import Pool
from procs.runtime.board import Phase
from procs.runtime.database import new_database
from procs.runtime.forking import become_worker
from procs.runtime.settings import Settings

_SLICE_BYTES = 2**19  # small enough to be decoded while it is still in the processor's cache


@dataclass(frozen=True)
class Destination:
    lease: Lease
    label: Label
    manner: Manner
    expected: int | None = None


@dataclass(frozen=True)
class Task:
    reader: Reader  # which numbers the lines from 1
    material: Text | Piece
    destination: Destination | None  # None in a dry run
    limit: int | None = None


@dataclass(frozen=True)
class Chore:
    type_name: str
    job: Callable[[Database], None]


@dataclass
class Result:
    """Also the `Meter` of the task's jobs."""

    reader: Reader
    records: int = 0  # bad lines included
    counts: Counts = field(default_factory=Counts)
    phase_seconds: dict[Phase, float] = field(default_factory=lambda: defaultdict(float))
    bad_lines: list[BadLine] = field(default_factory=list)
    with_skipped_items: list[str] = field(default_factory=list)
    # Of a Piece: the ends of its text that belong to lines of other pieces, and what follows its text.
    head: bytes = b""
    tail: bytes = b""
    after_text: bytes = b""

    def add_committed(self, counts: Counts) -> None:
        self.counts += counts

    def add_time(self, phase: Phase, seconds: float) -> None:
        self.phase_seconds[phase] += seconds


class _Worker:
    def __init__(self, settings: Settings, tell: Callable[[Outage], None]) -> None:
        self._pool = Pool(partial(new_database, settings))
        self._tell = tell
        self._ingests: dict[str, Ingest] = {}  # by type; each remembers what size of write gets through

    def answer(self, work: Task | Chore) -> Result | Exception | None:
        try:
            if isinstance(work, Task):
                return self._do_task(work)
            persist(partial(work.job, self._pool.first), work.type_name, self._tell)
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))  # which does not travel
            return error
        return None

    def _do_task(self, task: Task) -> Result:
        result = Result(task.reader)
        texts = (
            _whole_lines_of(task.material, result) if isinstance(task.material, Piece) else [task.material]
        )
        runs = list(task.reader.read_all(texts))  # all of it first, as a block's checksum is at its end
        for run in runs:
            is_last = task.limit is not None and run.cut_to(
                task.limit - (result.records - len(result.bad_lines))
            )
            if task.destination:
                self._write(run, task.destination, result)
            result.records += len(run.envelopes)
            result.bad_lines += run.bad_lines()
            if is_last:
                break
        return result

    def _write(self, run: Run, destination: Destination, result: Result) -> None:
        lease, manner = destination.lease, destination.manner
        name = lease.data_type.name
        if name not in self._ingests or self._ingests[name].lease != lease:
            self._ingests[name] = Ingest(self._pool, lease, manner)
        ingest = self._ingests[name]
        ingest.usual_manner = manner
        # A file of messages can hold lines of a dump, and those alone have a catalogue.
        for envelopes in run.by_kind():
            batch = Batch(envelopes, destination.label, expected=destination.expected, rewrite=manner.rewrite)
            job = Job(batch, result)
            persist(partial(ingest.write, job), name, self._tell)
            result.with_skipped_items += job.with_skipped_items


def _whole_lines_of(piece: Piece, result: Result) -> Iterator[Text]:
    """Sets the result's `head`, `tail` and `after_text`."""
    offset, has_head = 0, False
    unfinished: list[bytes] = []
    for content in piece.chunk.slices(_SLICE_BYTES):
        start, end = max(piece.start - offset, 0), max(piece.end - offset, 0)
        offset += len(content)
        result.after_text += content[end:]
        first_end = content.find(b"\n", start, end) + 1
        if not first_end:
            unfinished.append(content[start:end])
            continue
        line = b"".join([*unfinished, content[start:first_end]])
        if has_head:
            yield line
        else:
            result.head, has_head = line, True
        last_end = content.rfind(b"\n", start, end) + 1
        yield content[first_end:last_end]
        unfinished = [content[last_end:end]]
    result.tail = b"".join(unfinished)


def serve(settings: Settings, pipe: Connection) -> None:
    """Answers each Task or Chore with its result or its exception, and tells of any Outage before that."""
    become_worker()
    gc.freeze()
    gc.set_threshold(1_000_000)  # a batch makes many objects and no cycles
    bytes(30 * 2**20)  # after freeing this, glibc reuses large buffers and stops mapping each anew
    worker = _Worker(settings, pipe.send)
    with suppress(EOFError, BrokenPipeError):  # the coordinator has ended
        while True:
            pipe.send(worker.answer(pipe.recv()))
