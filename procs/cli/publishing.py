"""A publish as the user sees it: a bar a file on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from db.data_types import DataType
from procs.cli.output import complain, duration, notify, printable, progress_bars
from procs.dumps.extraction import publish_sources
from procs.dumps.feed import BadLine, Finished, Options, Progress
from procs.dumps.sources import Source, find_sources
from procs.logs import silence_libraries

LINE_SECONDS = 10


@dataclass
class Summary:
    finished: dict[str, Finished] = field(default_factory=dict)
    bad_lines: int = 0
    errors: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.bad_lines and not self.errors

    def figures(self) -> dict[str, Any]:
        records = {name: each.records for name, each in sorted(self.finished.items())}
        return {"records": records, "bad_lines": self.bad_lines, "errors": self.errors}


def find_and_announce(paths: Sequence[Path], only: DataType | None) -> list[Source]:
    sources, passed_over = find_sources(paths, only)
    if passed_over:
        notify(f"Passing over {', '.join(passed_over[:40])}{', …' * (len(passed_over) > 40)}")
    return sources


def publish_visibly(
    sources: Sequence[Source], options: Options, on_notice: Callable[[], None] = lambda: None
) -> Summary:
    silence_libraries()
    summary, started = Summary(), time.monotonic()
    last_line = dict.fromkeys(sources, started)
    with progress_bars() as bars:
        tasks = {s: bars.add_task(printable(s.path.name), total=s.size, detail="") for s in sources}
        for event in publish_sources(sources, options):
            match event:
                case Progress(source, position, records, done):
                    now = time.monotonic()
                    detail = f"{records:,} records, {records / (now - started):,.0f}/s"
                    bars.update(tasks[source], completed=position, detail=detail)
                    if bars.disable and (done or now - last_line[source] >= LINE_SECONDS):
                        last_line[source] = now
                        notify(f"{source}: {detail}, {'read' if done else _outlook(event, now - started)}")
                case BadLine(source, line, reason):
                    summary.bad_lines += 1
                    complain(f"{printable(source)}, line {line}: {printable(reason)}")
                case Finished(data_type):
                    summary.finished[data_type.name] = event
                case Exception() if str(event) not in summary.errors:
                    summary.errors.append(str(event))
                    complain(event)
                case str():
                    notify(event)
                    on_notice()
    if summary.bad_lines:
        complain(f"Bad lines left out: {summary.bad_lines:,}")
    return summary


def _outlook(progress: Progress, elapsed: float) -> str:
    if not (progress.source.size and progress.position):
        return f"{progress.position / 1e6:,.0f} MB read"
    share = progress.position / progress.source.size
    return f"{int(share * 100)} %, {duration(elapsed / share - elapsed)} left"
