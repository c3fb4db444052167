"""A publish or a load as the user sees it: a bar a file on a terminal, and a line now and then elsewhere."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

lazy from rich.progress import TaskID

from procs.cli.output import complain, notify, printable, progress_bars
from procs.dumps.events import (
    BadLines,
    Behind,
    Due,
    Event,
    Failed,
    Finished,
    Notice,
    Overdue,
    Pruned,
    Redirected,
)
from procs.dumps.finding import Wanted, find_sources
from procs.dumps.sources import Source
from procs.runtime.board import Progress
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings
from procs.runtime.units import counted, duration_text

_LINE_SECONDS = 10
_MOST_LINES_SHOWN = 100
_MOST_REASONS_SHOWN = 20
_MOST_FILES_SHOWN = 40


@dataclass
class Summary:
    finished: list[Finished] = field(default_factory=list)
    pruned: list[Pruned] = field(default_factory=list)
    behind: list[Behind] = field(default_factory=list)
    due: list[Due] = field(default_factory=list)
    overdue: list[Overdue] = field(default_factory=list)
    redirected: Redirected | None = None
    bad_lines: int = 0
    failures: list[Failure] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (
            self.bad_lines or self.failures or self.behind or any(each.problem for each in self.pruned)
        )

    @property
    def records(self) -> dict[str, int]:
        """By type, without the bad lines."""
        totals: Counter[str] = Counter()
        for each in self.finished:
            totals[each.data_type.name] += each.records - each.counts.dead_lettered
        return dict(sorted(totals.items()))

    def list_records(self) -> str:
        return ", ".join(counted(count, name) for name, count in self.records.items()) or "no file in full"

    def figures(self) -> dict[str, Any]:
        return {"records": self.records, "bad_lines": self.bad_lines, "errors": list(map(str, self.failures))}


def find_and_announce(paths: Sequence[str], wanted: Wanted, settings: Settings) -> list[Source]:
    found = find_sources(paths, wanted, settings.download_timeout)
    if names := found.passed_over:
        more = ", …" if len(names) > _MOST_FILES_SHOWN else ""
        notify(f"Not reading {', '.join(names[:_MOST_FILES_SHOWN])}{more}")
    return found.sources


def watch(events: Iterable[Event]) -> Summary:
    view = _View()
    with view.bars:
        for event in events:
            view.show(event)
    view.sum_up_bad_lines()
    return view.summary


@dataclass
class _Bar:
    task: TaskID
    started: float
    last_line_at: float


class _View:
    def __init__(self) -> None:
        self.summary = Summary()
        self.bars = progress_bars()
        self._bars: dict[str, _Bar] = {}
        self._unshown_reasons: Counter[str] = Counter()

    def show(self, event: Event) -> None:
        match event:
            case Progress():
                self._show_progress(event)
            case BadLines():
                self._show_bad_lines(event)
            case Finished():
                self.summary.finished.append(event)
            case Pruned():
                self.summary.pruned.append(event)
                if event.problem:
                    complain(f"{event.data_type.name}: not pruned: {printable(event.problem)}")
            case Due():
                self.summary.due.append(event)
            case Overdue():
                self.summary.overdue.append(event)
            case Redirected():
                self.summary.redirected = event
            case Notice(text):
                notify(text)
            case Behind(data_type, reason):
                self.summary.behind.append(event)
                complain(f"{data_type.name}: behind: {printable(reason)}")
            case Failed(failure) if str(failure) not in map(str, self.summary.failures):
                self.summary.failures.append(failure)
                complain(failure)

    def sum_up_bad_lines(self) -> None:
        for reason, count in self._unshown_reasons.most_common():
            complain(f"{count:,} more bad lines: {printable(reason)}")
        if self.summary.bad_lines:
            complain(f"Bad lines left out: {self.summary.bad_lines:,}")

    def _show_progress(self, progress: Progress) -> None:
        file, now = progress.file, time.monotonic()
        if file not in self._bars:
            task = self.bars.add_task(progress.type_name, total=progress.size, detail="")
            self._bars[file] = _Bar(task, started=now, last_line_at=now)
        bar = self._bars[file]
        elapsed = max(now - bar.started, 1e-3)
        detail = f"{counted(progress.records, 'records')}, {progress.records / elapsed:,.0f}/s"
        self.bars.update(bar.task, completed=progress.position, detail=detail)
        if self.bars.disable and (progress.is_done or now - bar.last_line_at >= _LINE_SECONDS):
            bar.last_line_at = now
            notify(f"{file}: {detail}, {'read' if progress.is_done else _outlook(progress, elapsed)}")

    def _show_bad_lines(self, event: BadLines) -> None:
        for line in event.lines:
            self.summary.bad_lines += 1
            if self.summary.bad_lines <= _MOST_LINES_SHOWN:
                whose = f" ({line.mbid})" if line.mbid else ""
                where = f", line {line.number}" if line.number else ""
                complain(f"{printable(event.file)}{where}{whose}: {printable(line.reason)}")
            else:
                is_listed = (
                    line.reason in self._unshown_reasons or len(self._unshown_reasons) < _MOST_REASONS_SHOWN
                )
                self._unshown_reasons[line.reason if is_listed else "other reasons"] += 1


def _outlook(progress: Progress, elapsed: float) -> str:
    if not (progress.size and progress.position):
        return f"{progress.position / 1e6:,.0f} MB read"
    share = progress.position / progress.size
    return f"{int(share * 100)} %, {duration_text(elapsed / share - elapsed)} left"
