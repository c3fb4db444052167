"""A task takes some of a file's lines to their end, in any process."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from db.model.envelopes import Counts
from procs.dumps.dump_file import DataBlock
from procs.dumps.lines import BadLine, InPlace, Lines, Parsed, Parser, one_by_one
from procs.dumps.unpacking import Block
from procs.runtime.board import Phase

_SLICE_BYTES = 2**22
# The block that this process is at. Fresh memory for each would take a third more time.
_unpacked = bytearray()


class NumberedLine(NamedTuple):
    """One that is taken out of its order, such as a line that was split between two blocks."""

    lines_before: int
    text: Lines


@dataclass(frozen=True)
class Task:
    """It has one of `block`, `lines` and `numbered_lines`."""

    parser: Parser
    limit: int | None  # good records
    block: DataBlock | None = None
    lines: list[Lines] = field(default_factory=list)
    numbered_lines: list[NumberedLine] = field(default_factory=list)


@dataclass
class Result:
    """What came of a task. Its lines are numbered from 1, unless they came with their numbers."""

    parser: Parser
    batches: list[Parsed] = field(default_factory=list)  # a worker does not send them back
    records: int = 0  # bad lines included
    bad_lines: list[BadLine] = field(default_factory=list)
    lines_before: int = 0
    # Of a block: its two unfinished lines, or their places if they are long, and what follows its lines.
    head: bytes | range = b""
    tail: bytes | range = b""
    after_lines: bytes = b""
    # Of writing it.
    counts: Counts = field(default_factory=Counts)
    phase_seconds: dict[Phase, float] = field(default_factory=dict)
    with_skipped_items: list[str] = field(default_factory=list)
    unreadable: int = 0

    @property
    def good_records(self) -> int:
        return self.records - len(self.bad_lines)

    def add(self, part: Result) -> None:
        """For a task that is done in parts."""
        self.parser = replace(part.parser, lines=self.parser.lines)
        self.records += part.records
        self.bad_lines += part.bad_lines
        self.counts += part.counts
        self.with_skipped_items += part.with_skipped_items
        self.unreadable += part.unreadable


def do_task(task: Task, use: Callable[[Parsed, Result], None]) -> Result:
    """`use` gets each batch, and may refuse more of its envelopes."""
    result = Result(task.parser)
    for batch in task.parser.parse(_lines_of(task, result, _unpacked)):
        is_last = task.limit is not None and batch.cut_to(task.limit - result.good_records)
        use(batch, result)
        result.records += len(batch.envelopes)
        result.bad_lines += batch.bad_lines()
        if is_last:
            break
    return result


def do_task_here(task: Task) -> Future[Result]:
    done: Future[Result] = Future()
    done.set_result(do_task(task, lambda batch, result: result.batches.append(batch)))
    return done


def lines_one_by_one(task: Task) -> tuple[Result, list[NumberedLine]]:
    """The task's lines with their numbers, and its result but for what comes of those. Nothing is parsed."""
    task = replace(task, parser=replace(task.parser))
    result, numbered = Result(task.parser), []
    for text in _lines_of(task, result, bytearray()):
        for line in one_by_one(text):
            numbered.append(NumberedLine(task.parser.lines, line))
            task.parser.lines += 1
    return result, numbered


def _lines_of(task: Task, result: Result, buffer: bytearray) -> Iterator[Lines | InPlace]:
    if task.block:
        yield from _whole_lines_of(task.block, result, buffer)
    yield from task.lines
    for line in task.numbered_lines:
        task.parser.lines = line.lines_before
        yield line.text


def _whole_lines_of(data: DataBlock, result: Result, content: bytearray) -> Iterator[InPlace]:
    """Sets the result's `head`, `tail` and `after_lines`."""
    start, end = data.start, data.end
    data.block.unpack_into(content)
    result.after_lines = bytes(content[end : data.block.size])
    if last_end := content.rfind(b"\n", start, end) + 1:
        first_end = start if data.is_first else content.find(b"\n", start, end) + 1
        result.head = _text_or_place(content, range(start, first_end))
        yield InPlace(content, first_end, last_end)
    result.tail = _text_or_place(content, range(last_end or start, end))


def _text_or_place(content: bytearray, place: range) -> bytes | range:
    return place if len(place) > _SLICE_BYTES else bytes(content[place.start : place.stop])


def slices_at(place: range, block: Block) -> Iterator[bytes]:
    """Unpacking a long line again takes far less memory than sending it between processes."""
    offset = 0
    for content in block.slices(_SLICE_BYTES):
        yield content[max(place.start - offset, 0) : max(place.stop - offset, 0)]
        offset += len(content)
