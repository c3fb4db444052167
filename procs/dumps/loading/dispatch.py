"""Hands one source to the workers, piece by piece, and puts their results back in order."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, replace

from procs.dumps.content import Content, Piece
from procs.dumps.lines import Joiner, count_lines, texts_in_order
from procs.dumps.loading.tasks import Destination, Material, Result, Seam, Task
from procs.dumps.loading.workers import Workers
from procs.dumps.reader import Format, Reader

# Seams are gathered up to this size, because a task costs two transactions however small it is.
_SEAM_BYTES = 2**20


@dataclass(frozen=True)
class _Running:
    future: Future[Result]
    position: int  # in the file
    is_of_seams: bool


class Dispatch:
    def __init__(
        self,
        workers: Workers,
        content: Content,
        reader: Reader,
        destination: Callable[[], Destination | None],
        limit: int | None,
    ) -> None:
        self._workers = workers
        self._content = content
        self._reader = reader
        self._destination = destination
        self._running: deque[_Running] = deque()
        self._joiner = Joiner()
        self._seams: list[Seam] = []
        self._lines = 0
        self._after_text = b""
        self.was_out_of_order = False  # a line may have been written before an earlier one
        self.limit = limit  # good records still wanted

    def results(self, *, in_order: bool) -> Iterator[Result]:
        """Bad lines are numbered from the start of the source. Out of order, all cores work on it."""
        try:
            with closing(self._joiner):
                if self._content.is_archive and not in_order:
                    yield from self._hand_out_pieces()
                else:
                    yield from self._hand_out_texts(in_order=in_order)
        finally:
            for running in self._running:
                running.future.cancel()
            wait([running.future for running in self._running])  # nothing may be written behind our back
        if self.limit != 0:
            self._reader.require_records()

    def _hand_out_texts(self, *, in_order: bool) -> Iterator[Result]:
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

    def _hand_out_pieces(self) -> Iterator[Result]:
        for piece in self._content.pieces():
            self._submit(piece, piece.position)
            # Results are taken in order, so spare pieces keep a slow one from holding up the other workers.
            yield from self._collect(leave=self._workers.count * 3 // 2)
        yield from self._collect(leave=0)
        self._content.finish(self._after_text)  # first, or the last line of a damaged file would be read
        self._seams += [Seam(self._lines, text) for text in self._joiner.end()]
        self._submit_seams()
        yield from self._collect(leave=0)

    def _submit(self, material: Material, position: int) -> None:
        reader = replace(self._reader, lines=0, first_bad_lines=list(self._reader.first_bad_lines))
        # An archive's first piece alone shows whether it is what it should be.
        if isinstance(material, Piece) and not material.is_first:
            reader = replace(reader, format=Format.DUMP, has_good_line=True)
        self.was_out_of_order |= bool(self._running)
        future = self._workers.submit(Task(reader, material, self._destination(), self.limit))
        self._running.append(_Running(future, position, is_of_seams=isinstance(material, list)))

    def _submit_seams(self) -> None:
        seams, self._seams = self._seams, []
        if seams:
            self._submit(seams, self._content.position)

    def _collect(self, leave: int) -> Iterator[Result]:
        while len(self._running) > leave:
            running = self._running.popleft()
            result = running.future.result()
            self._content.position = max(self._content.position, running.position)
            if result.records and not self._reader.has_good_line:
                self._reader = result.reader
            self._reader.format = self._reader.format or result.reader.format
            if not running.is_of_seams:
                self._follow_on(result)
            if self.limit is not None:
                self.limit -= result.good_records
            yield result

    def _follow_on(self, result: Result) -> None:
        """Put a task's lines after those of the task before it."""
        self._join(result.head)
        result.bad_lines = [replace(bad, number=self._lines + bad.number) for bad in result.bad_lines]
        self._lines += result.reader.lines
        self._join(result.tail)
        self._after_text = result.after_text

    def _join(self, edge: bytes) -> None:
        for text in self._joiner.add(edge):
            self._seams.append(Seam(self._lines, text))
            self._lines += count_lines(text)
            self.was_out_of_order = True
        if sum(len(seam.text) for seam in self._seams if isinstance(seam.text, bytes)) >= _SEAM_BYTES:
            self._submit_seams()
