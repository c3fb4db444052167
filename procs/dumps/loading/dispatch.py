"""Hands one source to the workers, piece by piece, and puts their results back in order."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, replace

from procs.dumps.content import Content, Piece
from procs.dumps.lines import Joiner, Text, texts_in_order
from procs.dumps.loading.worker import Destination, Result, Task
from procs.dumps.loading.workers import Workers
from procs.dumps.reader import Format, Reader


@dataclass(frozen=True)
class _Running:
    future: Future[Result]
    position: int  # in the file
    lines_before: int | None = None  # None if it follows on from the task before it


class Dispatch:
    def __init__(
        self,
        workers: Workers,
        content: Content,
        reader: Reader,
        destination: Callable[[], Destination | None],
    ) -> None:
        self._workers = workers
        self._content = content
        self._reader = reader
        self._destination = destination
        self._running: deque[_Running] = deque()
        self._joiner = Joiner()
        self._lines = 0
        self._after_text = b""
        self.has_overlapped = False  # two tasks have run at once
        self.limit: int | None = None  # good records still wanted

    def results(self, *, in_order: bool) -> Iterator[Result]:
        """Bad lines are numbered from the start of the source. Out of order, all cores work on it."""
        try:
            with closing(self._joiner):
                yield from (
                    self._pieces() if self._content.is_archive and not in_order else self._texts(in_order)
                )
        finally:
            for running in self._running:
                running.future.cancel()
            wait([running.future for running in self._running])  # nothing may be written behind our back
        if self.limit != 0:
            self._reader.require_records()

    def _texts(self, in_order: bool) -> Iterator[Result]:
        for text in texts_in_order(self._content):
            if text:
                self._submit(text, self._content.position)
                # The first good line shows the format, and a file of messages may hold versions of a record.
                may_overlap = not in_order and self._reader.format is Format.DUMP
                yield from self._collect(leave=self._workers.count if may_overlap else 0)
            else:
                yield Result(self._reader)  # for the progress alone
            if self.limit == 0:
                return
        yield from self._collect(leave=0)

    def _pieces(self) -> Iterator[Result]:
        for number, piece in enumerate(self._content.pieces()):
            self._submit(piece, piece.position, is_first=number == 0)
            yield from self._collect(leave=self._workers.count)
        yield from self._collect(leave=0)
        self._content.finish(self._after_text)  # first, or the last line of a damaged file would be read
        for text in self._joiner.end():
            self._submit(text, self._content.position, lines_before=self._lines)
        yield from self._collect(leave=0)

    def _submit(
        self, material: Text | Piece, position: int, lines_before: int | None = None, *, is_first: bool = True
    ) -> None:
        reader = replace(self._reader, lines=0, first_bad_lines=list(self._reader.first_bad_lines))
        if not is_first:  # an archive's first piece shows whether it is what it should be
            reader = replace(reader, format=Format.DUMP, has_good_line=True)
        task = Task(reader, material, self._destination(), self.limit)
        self.has_overlapped |= bool(self._running)
        self._running.append(_Running(self._workers.submit(task), position, lines_before))

    def _collect(self, leave: int) -> Iterator[Result]:
        while len(self._running) > leave:
            running = self._running.popleft()
            result = running.future.result()
            self._content.position = max(self._content.position, running.position)
            self._join(result.head)
            lines_before = self._lines if running.lines_before is None else running.lines_before
            result.bad_lines = [replace(bad, number=lines_before + bad.number) for bad in result.bad_lines]
            if running.lines_before is None:
                self._lines += result.reader.lines
                self._after_text = result.after_text
            self._join(result.tail)
            if result.records and not self._reader.has_good_line:
                self._reader = result.reader
            self._reader.format = self._reader.format or result.reader.format
            if self.limit is not None:
                self.limit -= result.records - len(result.bad_lines)
            yield result

    def _join(self, edge: bytes) -> None:
        """A line that lies across two pieces is a task of its own."""
        for text in self._joiner.add(edge):
            self._submit(text, self._content.position, self._lines)
            self._lines += 1
