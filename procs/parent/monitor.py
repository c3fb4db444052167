"""Gathers the types' reports, and makes the documents that are served."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import psutil

from procs.parent.commands import Commands
from procs.parent.observation import Observation, Pace
from procs.parent.status import Status, describe, overall, remarks
from procs.runtime.board import Dependency, Mode, Report, State
from procs.runtime.settings import Settings
lazy from db.imports.standing import Standing
lazy from procs.parent.child import Child

_CONSUMER_FIELDS = ("state", "pid", "restarts", "heartbeat_age", "memory_bytes", "cpu_percent")
_SUMMED_FIELDS = (
    "inserted",
    "updated",
    "unchanged",
    "outdated",
    "dead_lettered",
    "skipped",
    "rate",
    "restarts",
)


@dataclass
class Probes:
    """What the parent has found by trying the servers itself."""

    failures: dict[Dependency, str] = field(default_factory=dict)  # of the last try, with the reason
    is_database_refusing: bool = False
    _tried: set[Dependency] = field(default_factory=set)

    def note(self, dependency: Dependency, failure: Exception | None) -> None:
        self._tried.add(dependency)
        if failure:
            self.failures[dependency] = str(failure)
        else:
            self.failures.pop(dependency, None)

    def is_up(self, dependency: Dependency) -> bool | None:
        return dependency not in self.failures if dependency in self._tried else None


class _Usage(NamedTuple):
    memory_bytes: int | None = None
    cpu_percent: float | None = None


class Look(NamedTuple):
    """What the parent itself has read of a type."""

    standing: Standing
    is_being_loaded: bool


class Monitor:
    def __init__(
        self,
        settings: Settings,
        mode: Mode,
        reports: Mapping[str, Callable[[], Report]],
        children: Mapping[str, Child],
    ) -> None:
        self._mode = mode
        self._commands = Commands.of(settings)
        self._looks: dict[str, Look] = {}
        self._looked_at = 0.0
        self._loaded: Counter[str] = Counter()  # the records that loads beside the service have handled
        self._reports = reports
        self._children = children
        self.probes = Probes()
        self._started_at = time.monotonic()
        self._paces = {
            name: Pace(self._started_at, read().tally.counts.handled) for name, read in reports.items()
        }
        self._usage: dict[str, _Usage] = {}
        self._parent = psutil.Process()

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._started_at

    async def sample_forever(self) -> None:
        while True:
            self._measure("parent", self._parent)
            for name, child in self._children.items():
                self._measure(name, child.process)
            for seen in [*self.observations(), *self._observations_of_others()]:
                handled = seen.report.tally.counts.handled + self._loaded[seen.name]
                seen.pace.add(seen.now, handled, work_waits=seen.work_waits)
            await asyncio.sleep(1)

    @property
    def sees_load(self) -> bool:
        return any(look.is_being_loaded for look in self._looks.values())

    def note_looks(self, looks: dict[str, Look]) -> None:
        for name, look in looks.items():
            earlier = self._looks.get(name)
            if earlier and (look.is_being_loaded or earlier.is_being_loaded):
                before = {each.id: each.handled for each in earlier.standing.recent}
                for entry in look.standing.recent[:1]:
                    self._loaded[name] += max(entry.handled - before.get(entry.id, 0), 0)
            self._paces.setdefault(name, Pace(time.monotonic()))
        if not looks:  # the database has not answered
            self._looks = {name: look._replace(is_being_loaded=False) for name, look in self._looks.items()}
        self._looks |= looks
        self._looked_at = time.monotonic() if looks else self._looked_at

    def statuses(self) -> dict[str, Status]:
        return {seen.name: describe(seen) for seen in self.observations()}

    def observations(self) -> list[Observation]:
        return [self._observe(name, read()) for name, read in self._reports.items()]

    def health(self) -> dict[str, Any]:
        statuses = self.statuses()
        busy = [name for name, status in statuses.items() if status.state in (State.WORKING, State.SLOW)]
        return {
            **self._heading(statuses),
            "current_task": f"Processing {', '.join(busy)}" if busy else None,
            "progress": _overall_progress(statuses.values()) or 0.0,
            "message_counts": {name: status.acknowledged for name, status in statuses.items()},
            "last_message_time": {name: status.last_message_time for name, status in statuses.items()},
            "active_consumers": [name for name, status in statuses.items() if status.active],
            "completed_files": [name for name, status in statuses.items() if status.complete],
            "consumers": {
                name: {field: getattr(status, field) for field in _CONSUMER_FIELDS}
                | ({"reason": status.reason} if status.reason else {})
                | ({"last_restart": status.recent_restarts[0]} if status.recent_restarts else {})
                for name, status in statuses.items()
            },
            "parent": {"pid": self._parent.pid, **self._usage.get("parent", _Usage())._asdict()},
        }

    def progress(self) -> dict[str, Any]:
        statuses = self.statuses()
        others = {seen.name: describe(seen) for seen in self._observations_of_others()}
        every = statuses.values()
        totals = {field: round(sum(getattr(s, field) for s in every), 1) for field in _SUMMED_FIELDS}
        letters = [s.dead_letter_backlog for s in every if s.dead_letter_backlog is not None]
        backlogs = [s.backlog for s in every if s.backlog is not None]
        etas = [s.eta_seconds for s in every if s.eta_seconds is not None]
        totals |= {
            "backlog": sum(backlogs) if len(backlogs) == len(every) else None,
            "dead_letter_backlog": sum(letters) if letters else None,
            "eta_seconds": max(etas) if len(etas) == len(every) else None,
            "progress": _overall_progress(every),
            "complete": all(s.complete for s in every),
            "memory_bytes": sum(s.memory_bytes or 0 for s in every) or None,
        }
        return {
            **self._heading(statuses),
            "mode": self._mode,
            "program": self._commands.program,
            "remarks": remarks(statuses, self._commands),
            "types": statuses,
            "other_types": others,
            "totals": totals,
        }

    def history(self) -> dict[str, list[tuple[float, float]]]:
        shown = [*self._reports, *(seen.name for seen in self._observations_of_others())]
        return {name: pace.history() for name, pace in self._paces.items() if name in shown}

    def _heading(self, statuses: dict[str, Status]) -> dict[str, Any]:
        return {
            "status": overall(list(statuses.values())),
            "service": "brainztableinator",
            "timestamp": datetime.now(UTC).isoformat(),
            "uptime_seconds": round(self.uptime, 1),
        }

    def _measure(self, name: str, process: psutil.Process | None) -> None:
        if process:
            with suppress(psutil.Error):
                self._usage[name] = _Usage(process.memory_info().rss, process.cpu_percent())

    def _observations_of_others(self) -> list[Observation]:
        """The types that the service does not consume, as far as a load has had them."""
        return [
            self._observe(name, Report(state=State.WORKING if look.is_being_loaded else State.IDLE))
            for name, look in self._looks.items()
            if name not in self._reports and look.standing.last_load
        ]

    def _observe(self, name: str, report: Report) -> Observation:
        usage, child = self._usage.get(name, _Usage()), self._children.get(name)
        # A consumer that is connected looks for itself, and a look from before it left would be older.
        is_away = Dependency.DATABASE not in report.connected_to or not (child and child.process)
        if name in self._looks and is_away and self._looked_at > report.queued_at:
            report.tally.show(self._looks[name].standing)
        return Observation(
            name=name,
            report=report,
            pace=self._paces[name],
            now=time.monotonic(),
            epoch_now=time.time(),
            consumer=child.observe(report) if child else None,
            probe_failures=self.probes.failures,
            memory_bytes=usage.memory_bytes,
            cpu_percent=usage.cpu_percent,
            is_database_refusing=self.probes.is_database_refusing,
            mode=self._mode,
            commands=self._commands,
        )


def _overall_progress(statuses: Iterable[Status]) -> float | None:
    shares = [status.progress for status in statuses]
    known = [share for share in shares if share is not None]
    return round(sum(known) / len(shares), 4) if known else None
