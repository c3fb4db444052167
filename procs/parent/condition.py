"""Each type's condition and the operator's next step. The page, `status` and the log all show this."""

from enum import StrEnum

from msgspec import Struct

from db.model.imports import Import, ImportState, last_complete, last_full
from procs.parent.observation import Observation
from procs.parent.pace import SLOW_RATE, SLOW_SECONDS, STALLED_SECONDS
from procs.runtime.board import Dependency, State

_CRASH_LOOP_DEATHS = 2
_LONG_REQUEST_SECONDS = 10


class Tone(StrEnum):
    GOOD = "good"
    QUIET = "quiet"  # nothing is wrong, and nothing is being stored
    WARN = "warn"
    BAD = "bad"


class Condition(Struct):
    state: State
    reason: str | None = None
    next_step: str | None = None

    @property
    def tone(self) -> Tone:
        return _TONES.get(self.state, Tone.BAD)

    @property
    def is_healthy(self) -> bool:
        return self.tone is not Tone.BAD and self.state not in (State.STARTING, State.MIGRATING)


class Note(Struct, frozen=True):
    """Something about a type's data that the operator should know, with what to do about it."""

    tone: Tone
    text: str


_TONES = {
    State.WORKING: Tone.GOOD,
    State.IDLE: Tone.GOOD,
    State.STANDBY: Tone.QUIET,
    State.DISCONNECTED: Tone.QUIET,
    State.STARTING: Tone.WARN,
    State.MIGRATING: Tone.WARN,
    State.SLOW: Tone.WARN,
    State.STOPPED: Tone.WARN,
}
_LOOK_AT_DATABASE = "Look for locks and load in PostgreSQL's pg_stat_activity."
_AFTER_OUTAGE = "Nothing is lost, and work goes on by itself once that is mended."


def stuck_reason(heartbeat_age: float, timeout: float) -> str | None:
    return f"no heartbeat for {heartbeat_age:.0f} s" if heartbeat_age > timeout else None


def condition_of(seen: Observation) -> Condition:
    return _of_process(seen) or _of_servers(seen) or _of_pace(seen) or _as_reported(seen)


def _of_process(seen: Observation) -> Condition | None:
    last_exit = seen.recent_restarts[0].reason if seen.recent_restarts else None
    if not seen.wanted:
        return Condition(
            State.STOPPED, None, f"Messages wait until you run `supervisorctl start {seen.name}`."
        )
    if seen.fruitless_deaths >= _CRASH_LOOP_DEATHS:
        return Condition(
            State.CRASHING,
            f"it has died {seen.fruitless_deaths} times without storing anything; last: {last_exit}",
            "Read the log, and raise the memory limit if it was killed."
            " A message that causes this is set aside.",
        )
    if not seen.pid:
        return Condition(State.RESTARTING, last_exit)
    if reason := stuck_reason(seen.heartbeat_age, seen.heartbeat_timeout):
        return Condition(State.STUCK, reason, "The watchdog logs its stacks and replaces it.")
    return None


def _of_servers(seen: Observation) -> Condition | None:
    report = seen.report
    reasons = dict(report.waiting_for)
    if report.state is State.MIGRATING:
        return Condition(
            State.MIGRATING, "; ".join(reasons.values()) or None, "Wait for the migration to end."
        )
    if report.state is State.DISCONNECTED:
        reasons |= seen.probe_failures
    elif seen.database_busy_for > 1 and Dependency.DATABASE in seen.probe_failures:
        reasons.setdefault(Dependency.DATABASE, seen.probe_failures[Dependency.DATABASE])
    return Condition(State.WAITING, "; ".join(reasons.values()), _AFTER_OUTAGE) if reasons else None


def _of_pace(seen: Observation) -> Condition | None:
    if not seen.report.subscribed:
        return None
    if seen.pace.stalled:
        reason = f"messages are waiting and nothing was committed for {STALLED_SECONDS} s"
        return Condition(State.STALLED, reason, _LOOK_AT_DATABASE)
    if seen.report.in_flight and seen.database_busy_for > _LONG_REQUEST_SECONDS:
        reason = f"PostgreSQL has been at one request for more than {_LONG_REQUEST_SECONDS} s"
        return Condition(State.SLOW, reason, _LOOK_AT_DATABASE)
    if seen.pace.slow:
        reason = f"under {SLOW_RATE} records a second for {SLOW_SECONDS} s while messages are waiting"
        return Condition(State.SLOW, reason, _LOOK_AT_DATABASE)
    return None


def _as_reported(seen: Observation) -> Condition:
    report = seen.report
    if report.state is State.STANDBY:
        return Condition(State.STANDBY, report.standby_reason, "There is nothing to do.")
    if report.state is State.DISCONNECTED:
        explanation = "Its import is complete, so it has closed its connections until new messages come."
        return Condition(State.DISCONNECTED, None, explanation)
    return Condition(report.state)


def notes_on(seen: Observation) -> list[Note]:
    name, imports = seen.name, seen.report.tally.imports or []
    ended, full = last_complete(imports), last_full(imports)
    notes = []
    if count := seen.dead_letters:
        commands = (
            f"`dlq list {name}` says why; mend the cause, and `dlq replay {name}` or `dlq purge {name}`"
        )
        notes.append(Note(Tone.WARN, f"Dead letters waiting: {count:,}. {commands}."))
    if imports and imports[0].state is ImportState.OUTDATED:
        notes.append(Note(Tone.WARN, _outdated_text(imports[0])))
    if short := next((each for each in (ended, full) if each and each.shortfall), None):
        announced = f"the {short.expected or 0:,} records that {short.title} announced"
        loss = f"{short.shortfall:,} of {announced} never arrived"
        notes.append(Note(Tone.BAD, f"Shortfall: {loss}. Publish that dump again."))
    if full and full.vanished:
        notes.append(_vanished_note(seen, full))
    return notes


def _outdated_text(entry: Import) -> str:
    return f"Outdated: {entry.outdated:,} records of {entry.title} changed nothing, because {entry.reason}."


def _vanished_note(seen: Observation, whole: Import) -> Note:
    absence = f"{whole.vanished:,} stored entities were not in {whole.title}"
    text = f"Vanished: {absence}, so MusicBrainz has removed them."
    if problem := seen.report.prune_problem:
        return Note(Tone.WARN, f"{text} They were not pruned: {problem}.")
    return Note(Tone.QUIET, f"{text} `prune {seen.name}` removes them here too.")
