"""One process's job in a `publish`: one import's files, read and sent, and then its `file_complete`."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from db.model.envelopes import Origin, Scope
from procs.dumps.content import Content, opened
from procs.dumps.events import BadLines, Event, Finished, Notice, Progress
from procs.dumps.lines import texts_in_order
from procs.dumps.options import ImportOptions
from procs.dumps.publishing.outbox import Consignment, Line, Outbox
from procs.dumps.reader import BadLine, Reader, Run
from procs.dumps.sources import ImportFiles, Source
from procs.runtime.settings import Settings

_CONSIGNMENT_MESSAGES = 1000


@dataclass(frozen=True)
class FeedJob:
    settings: Settings
    files: ImportFiles
    options: ImportOptions
    max_backlog: int


def marker(kind: str, origin: Origin, **fields: Any) -> Consignment:
    body = msgspec.json.encode({"type": kind, "timestamp": datetime.now(UTC).isoformat(), **fields})
    return Consignment([Line(0, body)], origin)


def feed(job: FeedJob, emit: Callable[[Event], None]) -> None:
    sys.setswitchinterval(0.0001)  # or the unpacking threads mostly wait for their turn
    feeder = _Feeder(job, emit)
    if job.options.dry_run:
        for _ in feeder.consignments():
            pass
    else:
        asyncio.run(feeder.publish())
    emit(feeder.finished)


class _Feeder:
    def __init__(self, job: FeedJob, emit: Callable[[Event], None]) -> None:
        self._job = job
        self._emit = emit
        self._origin: Origin | None = (
            None  # made when the first file is open, since a pipe's version is in it
        )
        self._is_partial = False
        self._taken = 0
        self._expected = job.options.limit
        self._bytes_before = 0  # of the files that are done
        self.finished = Finished(job.files.data_type, records=0)

    async def publish(self) -> None:
        job, consignments = self._job, self.consignments()
        name = job.files.data_type.name
        # Reading can block for long on a pipe, and the broker wants its heartbeats meanwhile.
        read = partial(asyncio.to_thread, next, consignments, None)
        async with Outbox(
            job.settings, name, job.max_backlog, lambda text: self._emit(Notice(text))
        ) as outbox:
            while consignment := await read():
                await outbox.send(consignment)
            await outbox.wait_for_confirmations()
            assert self._origin
            file_name = job.files.sources[-1].location.name.encode(errors="replace").decode()
            fields = {"data_type": name, "total_processed": self.finished.records, "file": file_name}
            if self._is_partial or self._origin.scope is Scope.UPDATE:
                fields["partial"] = True
            await outbox.send(marker("file_complete", self._origin, **fields))
            await outbox.wait_for_confirmations()

    def consignments(self) -> Iterator[Consignment]:
        for source in self._job.files.sources:
            if self._taken != self._job.options.limit:
                with opened(source) as content:
                    yield from self._read(content)
            self._bytes_before += source.size or 0

    def _read(self, content: Content) -> Iterator[Consignment]:
        source, taken_before = content.source, self._taken
        origin = self._origin = self._origin or self._job.options.new_origin(content.facts.version)
        self.finished.key = origin.key
        self._emit(Progress(source, 0, 0))
        step = min(_CONSIGNMENT_MESSAGES, self._job.max_backlog)
        for run in self._runs(content):
            self._leave_out(source, run.bad_lines())
            pairs = zip(run.numbers, run.envelopes, strict=True)
            lines = [Line(number, envelope.body) for number, envelope in pairs if not envelope.refusal]
            self._taken += len(lines)
            self.finished.records += len(lines)
            self._emit(Progress(source, content.position, self._taken - taken_before))
            for first in range(0, len(lines), step):
                too_large = partial(self._drop_large, source)
                yield Consignment(lines[first : first + step], origin, self._expected, too_large)
        self._emit(Progress(source, content.position, self._taken - taken_before, is_done=True))

    def _runs(self, content: Content) -> Iterator[Run]:
        reader = Reader.for_source(content.source, validates=True)
        limit = self._job.options.limit
        for text in texts_in_order(content):
            if isinstance(text, bytes) and (lines := text.count(b"\n")) > 1:
                self._expected = self._estimate(content, lines)
            for run in reader.read_all([text]):
                if limit is not None and run.cut_to(limit - self._taken):
                    yield run
                    return
                yield run
            if not text:
                yield Run()  # for the progress alone
        reader.require_records()
        self.finished.checksums_compared += content.source.sha256 is not None
        if problem := content.facts.unknown_format:
            self._is_partial = True
            self._emit(Notice(f"{content.source}: {problem}"))

    def _estimate(self, content: Content, lines_in_hand: int) -> int | None:
        """From the records and the bytes of the pieces so far."""
        size, done = self._job.files.size, self._bytes_before + content.position
        estimates = [
            (self._taken + lines_in_hand) * size // done if size and done else None,
            self._job.options.limit,
        ]
        return min(filter(None, estimates), default=None)

    def _leave_out(self, source: Source, lines: list[BadLine]) -> None:
        if lines:
            self._is_partial = True  # or `prune` would take the record for a deleted one
            self._emit(BadLines(source, lines))

    def _drop_large(self, source: Source, line: BadLine) -> None:
        self.finished.records -= 1
        self._leave_out(source, [line])
