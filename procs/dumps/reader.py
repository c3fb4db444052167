"""The one reader of dumps. It cuts an import's files into tasks, and puts their results back in order.

A task can be done in any process. `publish` does each at once and sends its envelopes. `load` hands each to a
worker, which takes it all the way to rows.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec import structs

from db.model.envelopes import Counts, Origin
from db.model.imports import Checkpoint
from procs.dumps.dump_file import DataBlock, DumpFile, opened, require_known_schema
from procs.dumps.events import BadLines, Event, Finished
from procs.dumps.lines import BadLine, Format, Joiner, Lines, Parsed, Parser, count_lines, one_by_one
from procs.dumps.options import ImportOptions
from procs.dumps.sources import ImportFiles, Source
from procs.dumps.unpacking import Block
from procs.runtime.board import Phase, Progress

_UNPACKED_AHEAD = 2
_SLICE_BYTES = 2**22  # a whole block would take more memory, and smaller slices more time
# Split lines are gathered up to this size, because a task costs two transactions however small it is.
_SPLIT_LINES_BYTES = 2**20
_MOST_SPLIT_LINES = 8  # a checkpoint cannot pass one that waits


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

    def add(self, part: "Result") -> None:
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
    batches = list(task.parser.parse(_lines_of(task, result)))  # all, as a block's checksum is at its end
    for batch in batches:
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
    for text in _lines_of(task, result):
        for line in one_by_one(text):
            numbered.append(NumberedLine(task.parser.lines, line))
            task.parser.lines += 1
    return result, numbered


def _lines_of(task: Task, result: Result) -> Iterator[Lines]:
    if task.block:
        yield from _whole_lines_of(task.block, result)
    yield from task.lines
    for line in task.numbered_lines:
        task.parser.lines = line.lines_before
        yield line.text


def _whole_lines_of(data: DataBlock, result: Result) -> Iterator[Lines]:
    """Sets the result's `head`, `tail` and `after_lines`."""
    offset, is_past_head = 0, data.is_first
    unfinished: list[bytes] = []
    for content in data.block.slices(_SLICE_BYTES):
        start, end = max(data.start - offset, 0), max(data.end - offset, 0)
        offset += len(content)
        result.after_lines += content[end:]
        first_end = content.find(b"\n", start, end) + 1
        if not first_end:
            unfinished.append(content[start:end])
            continue
        line = b"".join([*unfinished, content[start:first_end]])
        if is_past_head:
            yield line
        else:
            result.head, is_past_head = _or_its_place(line, data.start), True
        last_end = content.rfind(b"\n", start, end) + 1
        yield content[first_end:last_end]
        unfinished = [content[last_end:end]]
    tail = b"".join(unfinished)
    result.tail = _or_its_place(tail, data.end - len(tail))


def _or_its_place(text: bytes, start: int) -> bytes | range:
    return range(start, start + len(text)) if len(text) > _SLICE_BYTES else text


def _slices_at(place: range, block: Block) -> Iterator[bytes]:
    """Unpacking a long line again takes far less memory than sending it between processes."""
    offset = 0
    for content in block.slices(_SLICE_BYTES):
        yield content[max(place.start - offset, 0) : max(place.stop - offset, 0)]
        offset += len(content)


@dataclass
class Reader:
    """Reads one import, once."""

    files: ImportFiles
    options: ImportOptions
    emit: Callable[[Event], None]
    with_catalogue: bool = False
    validates: bool = True  # also find what only ingest would otherwise refuse
    schema_number_first: bool = True
    submit: Callable[[Task], Future[Result]] = do_task_here
    workers: int = 0  # how many tasks can be done at once; with none, each ends before the next begins
    on_start: Callable[[Source, Origin], None] = lambda _source, _origin: None

    def __post_init__(self) -> None:
        self.origin: Origin | None = None  # made when the first file is open, since a pipe's version is in it
        self.expected = self.options.limit  # an estimate of the import's size
        self.finished = Finished(self.files.data_type, records=0)
        self.is_checked = True  # an archive or a checksum has shown that no line is missing
        self.was_out_of_order = False  # a line may have been used before an earlier one
        self._limit = self.options.limit
        self._bytes_before = 0
        self.unreadable = 0  # lines
        self.start: Checkpoint | None = None
        self.checkpoint: Checkpoint | None = None  # the last that has been reached, in a lone source
        self._stopped_origin: Origin | None = None

    def go_on_from(self, checkpoint: Checkpoint, origin: Origin) -> None:
        self.start = self.checkpoint = checkpoint
        self._stopped_origin = origin

    def results(self) -> Iterator[tuple[Source, Result]]:
        for source in self.files.sources:
            if self._limit != 0:
                with opened(source, schema_number_first=self.schema_number_first) as dump_file:
                    yield from ((source, result) for result in self._read(dump_file))
            self._bytes_before += source.size or 0

    def _read(self, dump_file: DumpFile) -> Iterator[Result]:
        source, finished = dump_file.source, self.finished
        require_known_schema(source, dump_file.facts.schema_number)
        if not self.origin:
            self.origin = self._origin_for(dump_file)
            finished.key = self.origin.key
            self.on_start(source, self.origin)
        parser = Parser.for_source(source, with_catalogue=self.with_catalogue, validates=self.validates)
        workers = self.workers if self._limit is None else 0
        tasks = _Tasks(dump_file, parser, self.submit, workers, self._limit, self.start)
        progress = partial(Progress, source.data_type.name, str(source), source.size)
        records = self.start.records if self.start else 0
        self.emit(progress())
        with closing(tasks):
            for result in tasks.results():
                records += result.records
                finished.records += result.records
                self.unreadable += result.unreadable
                self._estimate(tasks.position)
                if len(self.files.sources) == 1:
                    self.checkpoint = tasks.checkpoint
                if result.bad_lines:
                    renumbered = [
                        replace(each, number=result.lines_before + (each.number or 0))
                        for each in result.bad_lines
                    ]
                    self.emit(BadLines(str(source), renumbered))
                self.emit(progress(tasks.position, records))
                yield result
        require_known_schema(source, dump_file.facts.schema_number)
        self.emit(progress(dump_file.file.position, records, is_done=True))
        self._limit = tasks.limit
        self.is_checked &= dump_file.is_archive or source.sha256 is not None
        self.was_out_of_order |= tasks.was_out_of_order
        finished.checksums_compared += (
            source.sha256 is not None and tasks.limit != 0 and not dump_file.file.has_jumped
        )

    def _origin_for(self, dump_file: DumpFile) -> Origin:
        start, stopped = self.start, self._stopped_origin
        if not (start and stopped and stopped.version == dump_file.facts.version):
            self.start = self.checkpoint = None
            return self.options.new_origin(dump_file.facts.version)
        self.finished.records, self.finished.counts.dead_lettered = start.records, start.bad_lines
        self.unreadable, self.was_out_of_order = start.unreadable, True
        return stopped

    def _estimate(self, position: int) -> None:
        size, done = self.files.size, self._bytes_before + position
        by_size = self.finished.records * size // done if size and done else None
        self.expected = min(filter(None, [by_size, self.options.limit]), default=None)


class _Running(NamedTuple):
    future: Future[Result]
    position: int  # in the file
    follows_on: bool  # its lines come after those of the task before it
    block: DataBlock | None
    offset: int | None  # in the lines: up to where it leaves none undone
    passed: Checkpoint | None  # for split lines: how far the others had come when it began


def _counting(checkpoint: Checkpoint, records: int, bad_lines: int, unreadable: int) -> Checkpoint:
    return structs.replace(
        checkpoint,
        records=checkpoint.records + records,
        bad_lines=checkpoint.bad_lines + bad_lines,
        unreadable=checkpoint.unreadable + unreadable,
    )


class _Tasks:
    """Those of one file."""

    def __init__(
        self,
        dump_file: DumpFile,
        parser: Parser,
        submit: Callable[[Task], Future[Result]],
        workers: int,
        limit: int | None,
        start: Checkpoint | None,
    ) -> None:
        self._dump_file = dump_file
        self._parser = parser
        self._submit = submit
        self._workers = workers
        self._running: deque[_Running] = deque()
        self._joiner = Joiner()
        self._split_lines: list[NumberedLine] = []
        self._start_at = start
        self._lines = start.lines if start else 0
        self._parser.has_good_line = start is not None
        # Lines are counted in their order, and the split ones apart, because those are dealt with later.
        self._in_order, self._split = start or Checkpoint(0, 0), Checkpoint(0, 0)
        self.checkpoint = start
        self._after_lines = b""
        self.position = 0
        self.was_out_of_order = False
        self.limit = limit  # good records still wanted

    def results(self) -> Iterator[Result]:
        if self._dump_file.is_archive and self._workers:
            yield from self._hand_out_blocks()
        else:
            yield from self._hand_out_lines()
        if self.limit != 0:
            self._parser.require_records()

    def close(self) -> None:
        self._joiner.close()
        for running in self._running:
            running.future.cancel()
        wait([running.future for running in self._running])  # nothing may be written behind our back

    def _hand_out_blocks(self) -> Iterator[Result]:
        """Still packed, so that all cores unpack."""
        for block in self._dump_file.data_blocks(self._start_at):
            task = Task(self._copy_of_parser(), self.limit, block=block)
            if not block.is_first:  # an archive's first block alone shows whether it is what it should be
                task.parser.format, task.parser.has_good_line = Format.DUMP, True
            self._start(task, block.position)
            # Results are taken in order, so spare tasks keep a slow one from holding up the other workers.
            yield from self._collect(leave=self._workers * 3 // 2)
        yield from self._collect(leave=0)
        self._dump_file.finish(self._after_lines)  # first, or the last line of a damaged file would be read
        self._split_lines += [NumberedLine(self._lines, text) for text in self._joiner.end()]
        self._start_split_lines()
        yield from self._collect(leave=0)

    def _hand_out_lines(self) -> Iterator[Result]:
        for position, offset, lines in self._whole_lines():
            if lines:
                self._start(Task(self._copy_of_parser(), self.limit, lines=lines), position, offset)
                # The first good line shows the format, and a file of messages may hold versions of a record.
                may_overlap = self._parser.format is Format.DUMP
                yield from self._collect(leave=self._workers if may_overlap else 0)
            elif not self._running:
                self.position = position
                yield Result(self._parser)  # so that even a line without end shows progress
            if self.limit == 0:
                return
        yield from self._collect(leave=0)

    def _whole_lines(self) -> Iterator[tuple[int, int | None, list[Lines]]]:
        """With how far they reach, in the file and in its lines. Blocks are unpacked a little ahead, on other cores."""
        ahead: deque[tuple[DataBlock, Future[tuple[bytes, bytes]]]] = deque()
        unread, after_lines = self._dump_file.data_blocks(self._start_at), b""
        with ThreadPoolExecutor(_UNPACKED_AHEAD) as threads:
            while True:
                while len(ahead) < _UNPACKED_AHEAD and (block := next(unread, None)):
                    ahead.append((block, threads.submit(block.unpack)))
                if not ahead:
                    break
                block, unpacking = ahead.popleft()
                text, after_lines = unpacking.result()
                lines = list(self._joiner.add(text))
                yield block.position, self._line_start_after(block), lines
        self._dump_file.finish(after_lines)  # first, or the last line of a damaged file would be read
        yield self._dump_file.file.position, None, list(self._joiner.end())

    def _line_start_after(self, data: DataBlock) -> int:
        return data.offset + data.end - self._joiner.held_bytes

    def _copy_of_parser(self) -> Parser:
        return replace(self._parser, lines=0, first_bad_lines=list(self._parser.first_bad_lines))

    def _start(
        self, task: Task, position: int, offset: int | None = None, passed: Checkpoint | None = None
    ) -> None:
        self.was_out_of_order |= bool(self._running)
        follows_on = not task.numbered_lines
        self._running.append(_Running(self._submit(task), position, follows_on, task.block, offset, passed))

    def _start_split_lines(self, passed: Checkpoint | None = None) -> None:
        split_lines, self._split_lines = self._split_lines, []
        if split_lines:
            task = Task(self._copy_of_parser(), self.limit, numbered_lines=split_lines)
            self._start(task, self.position, passed=passed)

    def _collect(self, leave: int) -> Iterator[Result]:
        while len(self._running) > leave:
            running = self._running.popleft()
            result = running.future.result()
            self.position = max(self.position, running.position)
            if result.records and not self._parser.has_good_line:
                self._parser = result.parser
            self._parser.format = self._parser.format or result.parser.format
            if self.limit is not None:
                self.limit -= result.good_records
            if running.follows_on:
                self._follow_on(running, result)
            else:
                split = self._split = _counting(
                    self._split, result.records, len(result.bad_lines), result.unreadable
                )
                if running.passed:
                    self.checkpoint = _counting(
                        running.passed, split.records, split.bad_lines, split.unreadable
                    )
            yield result

    def _follow_on(self, running: _Running, result: Result) -> None:
        data = running.block
        self._join(result.head, data)
        result.lines_before = self._lines
        self._lines += result.parser.lines
        self._join(result.tail, data)
        self._after_lines = result.after_lines
        self._in_order = _counting(self._in_order, result.records, len(result.bad_lines), result.unreadable)
        if running.offset is not None:
            self.checkpoint = structs.replace(self._in_order, offset=running.offset, lines=self._lines)
        if data and self._has_enough_split_lines():
            offset = self._line_start_after(data)
            place = data.block.place if offset >= data.offset else None
            self._start_split_lines(
                structs.replace(
                    self._in_order, offset=offset, lines=self._lines, block=place, block_offset=data.offset
                )
            )

    def _join(self, unfinished: bytes | range, data: DataBlock | None) -> None:
        if not (data and unfinished):
            return
        parts = [unfinished] if isinstance(unfinished, bytes) else _slices_at(unfinished, data.block)
        for text in chain.from_iterable(map(self._joiner.add, parts)):
            self._split_lines.append(NumberedLine(self._lines, text))
            self._lines += count_lines(text)
            self.was_out_of_order = True

    def _has_enough_split_lines(self) -> bool:
        texts = [line.text for line in self._split_lines]
        gathered = sum(len(text) if isinstance(text, bytes) else _SPLIT_LINES_BYTES for text in texts)
        return gathered >= _SPLIT_LINES_BYTES or len(texts) >= _MOST_SPLIT_LINES
