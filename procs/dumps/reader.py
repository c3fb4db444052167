"""The one reader of dumps. It cuts an import's files into tasks, and puts their results back in order.

`publish` does each task at once and sends its envelopes. `load` hands each to a
worker, which takes it all the way to rows.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from db.model.envelopes import Origin
from db.model.imports import Checkpoint
from procs.dumps.checkpoints import Checkpoints
from procs.dumps.dump_file import DataBlock, DumpFile, opened, require_known_schema
from procs.dumps.events import BadLines, Event, Finished
from procs.dumps.lines import Format, Joiner, Lines, Parser, count_lines
from procs.dumps.options import ImportOptions
from procs.dumps.sources import ImportFiles, Source
from procs.dumps.tasks import NumberedLine, Result, Task, do_task_here, slices_at
from procs.runtime.board import Progress

_UNPACKED_AHEAD = 2
# Split lines are gathered up to this size, because a task costs two transactions however small it is.
_SPLIT_LINES_BYTES = 2**20
_MOST_SPLIT_LINES = 8  # a checkpoint cannot pass one that waits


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
                    self.checkpoint = tasks.checkpoints.reached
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
    ends_at: _LineStart | None  # for whole lines
    checkpoint: Checkpoint | None  # for split lines: the one that waits for them


class _LineStart(NamedTuple):
    last_block: DataBlock
    offset: int  # in the lines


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
        self.checkpoints = Checkpoints(start)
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
        for position, ends_at, lines in self._whole_lines():
            if lines:
                self._start(Task(self._copy_of_parser(), self.limit, lines=lines), position, ends_at)
                # The first good line shows the format, and a file of messages may hold versions of a record.
                may_overlap = self._parser.format is Format.DUMP
                yield from self._collect(leave=self._workers if may_overlap else 0)
            elif not self._running:
                self.position = position
                yield Result(self._parser)  # so that even a line without end shows progress
            if self.limit == 0:
                return
        yield from self._collect(leave=0)

    def _whole_lines(self) -> Iterator[tuple[int, _LineStart | None, list[Lines]]]:
        """With how far they reach. Blocks are unpacked a little ahead, on other cores."""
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

    def _line_start_after(self, data: DataBlock) -> _LineStart:
        return _LineStart(data, data.offset + data.end - self._joiner.held_bytes)

    def _copy_of_parser(self) -> Parser:
        return replace(self._parser, lines=0, first_bad_lines=list(self._parser.first_bad_lines))

    def _start(
        self,
        task: Task,
        position: int,
        ends_at: _LineStart | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.was_out_of_order |= bool(self._running)
        follows_on = not task.numbered_lines
        self._running.append(
            _Running(self._submit(task), position, follows_on, task.block, ends_at, checkpoint)
        )

    def _start_split_lines(self, checkpoint: Checkpoint | None = None) -> None:
        split_lines, self._split_lines = self._split_lines, []
        if split_lines:
            task = Task(self._copy_of_parser(), self.limit, numbered_lines=split_lines)
            self._start(task, self.position, checkpoint=checkpoint)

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
            self.checkpoints.count(
                result.records, len(result.bad_lines), result.unreadable, were_split=not running.follows_on
            )
            if running.follows_on:
                self._follow_on(running, result)
            elif running.checkpoint:
                self.checkpoints.reach(running.checkpoint)
            yield result

    def _follow_on(self, running: _Running, result: Result) -> None:
        data = running.block
        self._join(result.head, data)
        result.lines_before = self._lines
        self._lines += result.parser.lines
        self._join(result.tail, data)
        self._after_lines = result.after_lines
        if running.ends_at:
            self.checkpoints.reach(self.checkpoints.after(*running.ends_at, self._lines))
        if data and self._has_enough_split_lines():
            self._start_split_lines(self.checkpoints.after(*self._line_start_after(data), self._lines))

    def _join(self, unfinished: bytes | range, data: DataBlock | None) -> None:
        if not (data and unfinished):
            return
        parts = [unfinished] if isinstance(unfinished, bytes) else slices_at(unfinished, data.block)
        for text in chain.from_iterable(map(self._joiner.add, parts)):
            self._split_lines.append(NumberedLine(self._lines, text))
            self._lines += count_lines(text)
            self.was_out_of_order = True

    def _has_enough_split_lines(self) -> bool:
        texts = [line.text for line in self._split_lines]
        gathered = sum(len(text) if isinstance(text, bytes) else _SPLIT_LINES_BYTES for text in texts)
        return gathered >= _SPLIT_LINES_BYTES or len(texts) >= _MOST_SPLIT_LINES
