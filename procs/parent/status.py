"""What state a consumer is in and how far it has come: pure functions of what the parent can see."""

from dataclasses import dataclass, field

from msgspec import Struct, structs

from db.imports import Import, last_complete
from procs.board import Refusal, Report
from procs.broker.topology import Declared
from procs.parent.child import Restart
from procs.parent.pace import SLOW_RATE, SLOW_SECONDS, STALLED_SECONDS, Pace

HEALTHY_STATES = ("working", "idle", "slow", "disconnected", "stopped")
_FRESH_SECONDS = 5


@dataclass
class Observation:
    report: Report
    pace: Pace
    now: float
    heartbeat_timeout: float
    backlog_lifetime: float = 0.0  # how long a count by the topology refresh stays good
    wanted: bool = True
    pid: int | None = None
    refreshed: Declared | None = None
    restarts: int = 0
    recent_restarts: list[Restart] = field(default_factory=list)
    memory_bytes: int | None = None
    cpu_percent: float | None = None

    @property
    def declared(self) -> Declared | None:
        known = [each for each in (self.report.declared, self.refreshed) if each]
        return max(known, key=lambda each: each.at, default=None)

    @property
    def heartbeat_age(self) -> float:
        return max(self.now - self.report.heartbeat, 0)

    @property
    def backlog(self) -> int | None:
        """Messages in the queue or in hand; None if nobody has looked lately."""
        report, declared = self.report, self.declared
        in_flight = report.in_flight if self.pid else 0
        if self.pid and report.queued is not None and self.now - report.queued_at < _FRESH_SECONDS:
            return report.queued + in_flight
        if "broker" in report.waiting_for and self.pid:
            return None
        if declared and declared.queued is not None and declared.at > report.queued_at:
            fresh = self.now - declared.at < self.backlog_lifetime + _FRESH_SECONDS
            return declared.queued + in_flight if fresh else None
        return None


class Status(Struct):
    """One type's entry in `/progress`. None is unknown."""

    state: str
    reason: str | None
    healthy: bool
    active: bool
    inserted: int
    updated: int
    unchanged: int
    dead_lettered: int
    skipped: int
    acknowledged: int
    last_message_time: float
    backlog: int | None
    dead_letter_backlog: int | None
    rate: float
    eta_seconds: float | None
    progress: float | None
    complete: bool
    shortfall: int | None
    vanished: int | None
    pid: int | None
    restarts: int
    heartbeat_age: float | None
    memory_bytes: int | None
    cpu_percent: float | None
    recent_restarts: list[Restart]
    refusals: list[Refusal]
    imports: list[Import]


def stuck_reason(heartbeat_age: float, timeout: float) -> str | None:
    return f"no heartbeat for {heartbeat_age:.0f} s" if heartbeat_age > timeout else None


def describe(seen: Observation) -> Status:
    tally, declared, backlog, rate = seen.report.tally, seen.declared, seen.backlog, seen.pace.rate()
    state, reason = _state(seen)
    problems = declared.problems if declared else []
    finished = last_complete(tally.imports)
    progress, remaining = _progress(tally.imports, backlog)
    return Status(
        state=state,
        reason="; ".join(dict.fromkeys(filter(None, [reason, *problems]))) or None,
        healthy=state in HEALTHY_STATES and not problems,
        active=bool(seen.pid and seen.report.subscribed and declared and declared.bound),
        **structs.asdict(tally.counts),
        acknowledged=tally.acknowledged,
        last_message_time=tally.last_message_time,
        backlog=backlog,
        dead_letter_backlog=declared.dead_letters if declared else None,
        rate=round(rate, 1),
        eta_seconds=round(remaining / rate, 1) if remaining and rate else (0 if remaining == 0 else None),
        progress=progress,
        complete=tally.complete,
        shortfall=finished.shortfall if finished else None,
        vanished=finished.vanished if finished else None,
        pid=seen.pid,
        restarts=seen.restarts,
        heartbeat_age=round(seen.heartbeat_age, 3) if seen.pid else None,
        memory_bytes=seen.memory_bytes if seen.pid else None,
        cpu_percent=seen.cpu_percent if seen.pid else None,
        recent_restarts=seen.recent_restarts,
        refusals=tally.refusals,
        imports=tally.imports,
    )


def overall(statuses: list[Status]) -> str:
    unwell = [status for status in statuses if not status.healthy]
    if not unwell:
        return "healthy"
    starting = all(s.state == "migrating" or (s.state == "starting" and not s.reason) for s in unwell)
    return "starting" if starting else "unhealthy"


def _state(seen: Observation) -> tuple[str, str | None]:
    report = seen.report
    waiting_for = "; ".join(report.waiting_for.values()) or None
    if not seen.wanted:
        return "stopped", None
    if not seen.pid:
        return "restarting", seen.recent_restarts[0].reason if seen.recent_restarts else None
    if reason := stuck_reason(seen.heartbeat_age, seen.heartbeat_timeout):
        return "stuck", reason
    if report.state == "migrating":
        return "migrating", waiting_for
    if waiting_for:
        return "waiting", waiting_for
    if report.subscribed and seen.pace.stalled:
        return "stalled", f"messages are waiting and nothing was committed for {STALLED_SECONDS} s"
    if report.subscribed and seen.pace.slow:
        return "slow", f"under {SLOW_RATE} records a second for {SLOW_SECONDS} s while messages are waiting"
    return report.state, None


def _progress(imports: list[Import], backlog: int | None) -> tuple[float | None, int | None]:
    """The share of the import that is done, and how many records are left."""
    if not imports or imports[0].completed_at:
        return (1.0 if imports else None), backlog
    current = imports[0]
    # A dump is about as large as the one before it.
    total = next((each.expected for each in imports if each.expected and not each.partial), 0)
    remaining = max(total - current.handled, backlog or 0)
    if not remaining and not total:
        return None, backlog
    return min(round(current.handled / (current.handled + remaining), 4), 0.999), remaining
