"""One process's job in a `publish`: one type's files, read and sent, and then its `file_complete`."""

import asyncio
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from db.data_types import DataType
from procs.dumps.outbox import Outbox, Parcel
from procs.dumps.reader import Run, read_messages
from procs.dumps.sources import Source
from procs.forking import Emit
from procs.logs import silence_libraries
from procs.settings import Settings

_PARCEL_MESSAGES = 1000


@dataclass(frozen=True)
class Options:
    settings: Settings
    limit: int | None = None
    dry_run: bool = False
    max_backlog: int = 500_000


@dataclass
class Progress:
    source: Source
    position: int = 0
    records: int = 0
    done: bool = False


@dataclass
class BadLine:
    source: Source
    line: int
    reason: str


@dataclass
class Finished:
    data_type: DataType
    records: int
    marked_at: float


def marker(kind: str, **fields: Any) -> Parcel:
    return Parcel(
        [(0, msgspec.json.encode({"type": kind, "timestamp": datetime.now(UTC).isoformat(), **fields}))]
    )


def feed(job: tuple[list[Source], Options], emit: Emit) -> None:
    """Emits Progress, BadLine, notices as text, and Finished."""
    silence_libraries()
    sys.setswitchinterval(0.0001)  # or the decompressing thread mostly waits for its turn
    bytes(30 * 2**20)  # after freeing this, glibc reuses large buffers and stops mapping each anew
    feeder = _Feeder(*job, emit)
    if job[1].dry_run:
        for _ in feeder.parcels():
            pass
    else:
        asyncio.run(feeder.publish())
    emit(Finished(feeder.data_type, feeder.records, feeder.marked_at))


class _Feeder:
    def __init__(self, sources: list[Source], options: Options, emit: Emit) -> None:
        self._sources = sources
        self._options = options
        self._emit = emit
        self._partial = options.limit is not None
        self._sent = self._too_large = 0
        self.data_type = sources[0].data_type
        self.marked_at = 0.0

    @property
    def records(self) -> int:
        return self._sent - self._too_large

    async def publish(self) -> None:
        name, options, parcels = self.data_type.name, self._options, self.parcels()
        # Reading can block for long on a pipe, and the broker wants its heartbeats meanwhile.
        read = partial(asyncio.to_thread, next, parcels, None)
        async with Outbox(options.settings, name, options.max_backlog, self._emit) as outbox:
            while parcel := await read():
                await outbox.send(parcel)
            await outbox.settle()
            self.marked_at = time.time()
            fields = {"data_type": name, "total_processed": self.records, "file": self._file_name()}
            fields |= {"partial": True} if self._partial else {}
            await outbox.send(marker("file_complete", **fields))
            await outbox.settle()

    def parcels(self) -> Iterator[Parcel]:
        sizes, bytes_before = [source.size for source in self._sources], 0
        for source in self._sources:
            progress = Progress(source)
            for run in self._runs(source):
                for line, reason in run.bad_lines:
                    self._leave_out(source, line, reason)
                self._sent += len(run.messages)
                progress = Progress(source, run.position, progress.records + len(run.messages))
                self._emit(progress)
                share = all(sizes) and (bytes_before + run.position) / sum(filter(None, sizes))
                estimates = filter(None, [round(self._sent / share) if share else None, self._options.limit])
                expected = min(estimates, default=None)
                step = min(_PARCEL_MESSAGES, self._options.max_backlog)
                for at in range(0, len(run.messages), step):
                    yield Parcel(run.messages[at : at + step], partial(self._drop_large, source), expected)
            self._emit(Progress(source, progress.position, progress.records, done=True))
            bytes_before += source.size or 0

    def _runs(self, source: Source) -> Iterator[Run]:
        limit = self._options.limit
        for run in read_messages(source) if limit != self._sent else ():
            if limit is not None and len(run.messages) >= limit - self._sent:
                del run.messages[limit - self._sent :]
                run.bad_lines = [bad for bad in run.bad_lines if bad[0] < run.messages[-1][0]]
                yield run
                return
            yield run

    def _leave_out(self, source: Source, line: int, reason: str) -> None:
        self._partial = True  # or `prune` would take the record for a deleted one
        self._emit(BadLine(source, line, reason))

    def _drop_large(self, source: Source, line: int, reason: str) -> None:
        self._too_large += 1
        self._leave_out(source, line, reason)

    def _file_name(self) -> str:
        return self._sources[-1].path.name.encode(errors="replace").decode()
