"""A process that takes pieces of a dump all the way to rows: unpacking, decoding and writing."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from db.model.envelopes import Batch
from procs.dumps.content import Piece
from procs.dumps.lines import Text
from procs.dumps.loading.persistence import Outage, persist
from procs.dumps.loading.tasks import Chore, Destination, Result, Task
from procs.dumps.reader import Run
from procs.ingest.ingest import Ingest, Job
from procs.ingest.pool import Pool
from procs.runtime.database import new_database
from procs.runtime.forking import become_worker
from procs.runtime.settings import Settings

_SLICE_BYTES = 2**22  # a whole block would take more memory, and smaller slices more time


class _Worker:
    def __init__(self, settings: Settings, tell: Callable[[Outage], None]) -> None:
        self._pool = Pool(partial(new_database, settings))
        self._tell = tell
        self._ingests: dict[str, Ingest] = {}  # by type; each remembers what size of write gets through

    def answer(self, work: Task | Chore) -> Result | Exception | None:
        try:
            if isinstance(work, Task):
                return self._do_task(work)
            persist(partial(work.job, self._pool.first), self._tell, work.type_name)
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))  # which does not travel
            return error
        return None

    def _do_task(self, task: Task) -> Result:
        result = Result(task.reader)
        runs = list(task.reader.read_all(_texts_of(task, result)))  # all, as a block's checksum is at its end
        for run in runs:
            is_last = task.limit is not None and run.cut_to(task.limit - result.good_records)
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
        ingest.usual_options = manner
        # A file of messages can hold lines of a dump, and those alone have a catalogue.
        for envelopes in run.by_kind():
            batch = Batch(
                envelopes, destination.origin, expected=destination.expected, rewrite=manner.rewrite
            )
            job = Job(batch, result)
            persist(partial(ingest.write, job), self._tell, name)
            result.with_skipped_items += job.with_skipped_items


def _texts_of(task: Task, result: Result) -> Iterator[Text]:
    match task.material:
        case Piece() as piece:
            yield from _whole_lines_of(piece, result)
        case list() as seams:
            for seam in seams:
                task.reader.lines = seam.lines_before
                yield seam.text
        case text:
            yield text


def _whole_lines_of(piece: Piece, result: Result) -> Iterator[Text]:
    """Sets the result's `head`, `tail` and `after_text`."""
    offset, is_past_head = 0, piece.is_first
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
        if is_past_head:
            yield line
        else:
            result.head, is_past_head = line, True
        last_end = content.rfind(b"\n", start, end) + 1
        yield content[first_end:last_end]
        unfinished = [content[last_end:end]]
    result.tail = b"".join(unfinished)


def serve(settings: Settings, pipe: Connection) -> None:
    """Answers each Task or Chore with its result or its exception, and tells of any Outage before that."""
    become_worker()
    gc.freeze()
    gc.set_threshold(1_000_000)  # a batch makes many objects and no cycles
    worker = _Worker(settings, pipe.send)
    with suppress(EOFError, BrokenPipeError):  # the coordinator has ended
        while True:
            pipe.send(worker.answer(pipe.recv()))
