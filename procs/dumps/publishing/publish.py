"""A whole `publish`: dump after dump, each type in a process of its own, and then `extraction_complete`."""

import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from db.model.data_types import QUEUE_TYPES
from db.model.envelopes import Origin, Scope
from procs.dumps.dump_file import with_schema_numbers
from procs.dumps.events import BadLines, Event, Failed, Finished, Notice
from procs.dumps.lines import BadLine
from procs.dumps.options import ImportOptions
from procs.dumps.publishing.outbox import Line, MessageBatch, Outbox
from procs.dumps.reader import Reader
from procs.dumps.sources import ImportFiles, Source, as_dumps
from procs.runtime.errors import Failure
from procs.runtime.forking import side_by_side
from procs.runtime.settings import Settings

_BATCH_MESSAGES = 1000


@dataclass(frozen=True)
class _Job:
    settings: Settings
    files: ImportFiles
    options: ImportOptions
    max_backlog: int


def publish_sources(
    settings: Settings, sources: Sequence[Source], options: ImportOptions, max_backlog: int
) -> Iterator[Event]:
    for dump in as_dumps(sources if options.dry_run else with_schema_numbers(sources)):
        started = datetime.now(UTC)
        counts = {}
        for event in side_by_side(_publish, [_Job(settings, files, options, max_backlog) for files in dump]):
            if isinstance(event, Finished):
                counts[event.data_type.name] = event.records
            yield Failed(event) if isinstance(event, Failure) else event
        if len(counts) == len(dump) and not options.dry_run:
            asyncio.run(_end_extraction(settings, options.new_origin(dump[0].version), started, counts))


def _publish(job: _Job, emit: Callable[[Event], None]) -> None:
    sys.setswitchinterval(0.0001)  # or the unpacking threads mostly wait for their turn
    publisher = _Publisher(job, emit)
    if job.options.dry_run:
        for _ in publisher.batches():
            pass
    else:
        asyncio.run(publisher.publish())
    emit(publisher.finished())


class _Publisher:
    """Sends one import's files, and then its `file_complete`."""

    def __init__(self, job: _Job, emit: Callable[[Event], None]) -> None:
        self._job = job
        self._emit = emit
        self._reader = Reader(job.files, job.options, emit, schema_number_first=not job.options.dry_run)
        self._left_out = 0

    def finished(self) -> Finished:
        return replace(self._reader.finished, records=self._reader.finished.records - self._left_out)

    async def publish(self) -> None:
        job, batches = self._job, self.batches()
        name = job.files.data_type.name
        # Reading can block for long on a pipe, and the broker wants its heartbeats meanwhile.
        read = partial(asyncio.to_thread, next, batches, None)
        async with Outbox(
            job.settings, name, job.max_backlog, lambda text: self._emit(Notice(text))
        ) as outbox:
            while batch := await read():
                await outbox.send(batch)
            await outbox.wait_for_confirmations()
            origin = self._reader.origin
            assert origin
            file_name = job.files.sources[-1].location.name.encode(errors="replace").decode()
            fields = {"data_type": name, "total_processed": self.finished().records, "file": file_name}
            if self._left_out or origin.scope is Scope.UPDATE:
                fields["partial"] = True  # or `prune` would take what is missing for deleted
            await outbox.send(_marker("file_complete", origin, **fields))
            await outbox.wait_for_confirmations()

    def batches(self) -> Iterator[MessageBatch]:
        step = min(_BATCH_MESSAGES, self._job.max_backlog)
        for source, result in self._reader.results():
            assert self._reader.origin
            self._left_out += len(result.bad_lines)
            lines = [
                Line(result.lines_before + number, envelope.body)
                for parsed in result.batches
                for number, envelope in zip(parsed.numbers, parsed.envelopes, strict=True)
                if not envelope.refusal
            ]
            too_large = partial(self._leave_out, source)
            for first in range(0, len(lines), step):
                yield MessageBatch(
                    lines[first : first + step], self._reader.origin, self._reader.expected, too_large
                )

    def _leave_out(self, source: Source, line: BadLine) -> None:
        self._left_out += 1
        self._emit(BadLines(str(source), [line]))


async def _end_extraction(
    settings: Settings, origin: Origin, started: datetime, counts: dict[str, int]
) -> None:
    """For the exchanges' other consumers. Its origin tells ours that it has nothing new to say."""
    version = str(origin.version) if origin.version else f"{started:%Y%m%d-%H%M%S}"
    marker = _marker(
        "extraction_complete", origin, version=version, started_at=started.isoformat(), record_counts=counts
    )
    for name in QUEUE_TYPES:
        async with Outbox(settings, name, max_backlog=2**62, say=lambda _notice: None) as outbox:
            await outbox.send(replace(marker))
            await outbox.wait_for_confirmations()


def _marker(kind: str, origin: Origin, **fields: Any) -> MessageBatch:
    body = msgspec.json.encode({"type": kind, "timestamp": datetime.now(UTC).isoformat(), **fields})
    return MessageBatch([Line(0, body)], origin)
