"""A process that takes pieces of a dump all the way to rows: unpacking, decoding and writing."""

import gc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.queues import SimpleQueue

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


@dataclass
class Result:
    """Also the `Meter` of the task's jobs."""

    reader: Reader
    records: int = 0  # bad lines included
    counts: Counts = field(default_factory=Counts)
    phase_seconds: dict[Phase, float] = field(default_factory=lambda: defaultdict(float))
    bad_lines: list[BadLine] = field(default_factory=list)
    # Of a Piece: the ends of its text that belong to lines of other pieces, and what follows its text.
    head: bytes = b""
    tail: bytes = b""
    after_text: bytes = b""

    def add_committed(self, counts: Counts) -> None:
        self.counts += counts

    def add_time(self, phase: Phase, seconds: float) -> None:
        self.phase_seconds[phase] += seconds


class _Worker:
    def __init__(self, settings: Settings, outages: "SimpleQueue[Outage | None]") -> None:
        self._pool = Pool(partial(new_database, settings))
        self._tell = outages.put
        self._ingests: dict[str, Ingest] = {}  # by type; each remembers what size of write gets through

    def work(self, task: Task) -> Result:
        result = Result(task.reader)
        text = _whole_lines_of(task.material, result) if isinstance(task.material, Piece) else task.material
        runs = task.reader.read(text)
        del text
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

    def do_chore(self, type_name: str, chore: Callable[[Database], None]) -> None:
        persist(partial(chore, self._pool.first), type_name, self._tell)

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
            persist(partial(ingest.write, Job(batch, result)), name, self._tell)


def _whole_lines_of(piece: Piece, result: Result) -> bytes:
    content = piece.chunk.unpack()
    start = content.find(b"\n", piece.start, piece.end) + 1 or piece.end
    end = max(content.rfind(b"\n", start, piece.end) + 1, start)
    result.head, result.tail = content[piece.start : start], content[end : piece.end]
    result.after_text = content[piece.end :]
    return content[start:end]


_worker: _Worker


def start(settings: Settings, outages: "SimpleQueue[Outage | None]") -> None:
    global _worker
    become_worker()
    gc.freeze()
    gc.set_threshold(1_000_000)  # a batch makes many objects and no cycles
    bytes(30 * 2**20)  # after freeing this, glibc reuses large buffers and stops mapping each anew
    _worker = _Worker(settings, outages)


def work(task: Task) -> Result:
    return _worker.work(task)


def do_chore(type_name: str, chore: Callable[[Database], None]) -> None:
    _worker.do_chore(type_name, chore)
