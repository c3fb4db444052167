"""Each type's entry in `/progress`, with the operator's next step: a pure function of an observation.

The page, `status`, the log and the metrics all show this.
"""

from collections import defaultdict
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, structs

from db.model.imports import FULL_STATES, Import, ImportState, last_complete
from procs.parent.commands import Commands
from procs.parent.observation import SLOW_RATE, SLOW_SECONDS, STALLED_SECONDS, Observation, Restart
from procs.runtime.board import Dependency, Mode, Progress, Refusal, State

_CRASH_LOOP_DEATHS = 2
_LONG_REQUEST_SECONDS = 10
_AFTER_DECLARATION_FAILED = "Messages may be getting lost: `check` says what to mend."
_FIRST_STEP = (
    "Nothing has been imported yet. Start the pipeline's extractor, or run `brainztableinator load FOLDER`"
    " on a downloaded dump, or let `brainztableinator sync` fetch one."
)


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
    State.FINISHING: Tone.GOOD,
    State.IDLE: Tone.GOOD,
    State.QUEUED: Tone.QUIET,
    State.STANDBY: Tone.QUIET,
    State.DISCONNECTED: Tone.QUIET,
    State.STARTING: Tone.WARN,
    State.MIGRATING: Tone.WARN,
    State.SLOW: Tone.WARN,
    State.STOPPED: Tone.WARN,
}
_UNDER_WAY = (State.QUEUED, State.WORKING, State.FINISHING)
_LOOK_AT_DATABASE = "Look for locks and load in PostgreSQL's pg_stat_activity."
_AFTER_OUTAGE = "Nothing is lost, and work goes on by itself once that is mended."


def condition_of(seen: Observation) -> Condition:
    return _of_process(seen) or _of_servers(seen) or _of_pace(seen) or _of_age(seen) or _as_reported(seen)


def _of_process(seen: Observation) -> Condition | None:
    if not (consumer := seen.consumer):
        return None
    last_exit = consumer.recent_restarts[0].reason if consumer.recent_restarts else None
    if not consumer.wanted:
        return Condition(
            State.STOPPED, None, f"Messages wait until you run `supervisorctl start {seen.name}`."
        )
    if consumer.fruitless_deaths >= _CRASH_LOOP_DEATHS:
        return Condition(
            State.CRASHING,
            f"it has died {consumer.fruitless_deaths} times without storing anything; last: {last_exit}",
            "Read the log, and raise the memory limit if it was killed."
            " A message that causes this is set aside.",
        )
    if not consumer.pid:
        return Condition(State.RESTARTING, last_exit)
    if consumer.why_stuck:
        return Condition(State.STUCK, consumer.why_stuck, "The watchdog logs its stacks and replaces it.")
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
    elif (
        seen.database_busy_for > 1 or seen.is_database_refusing
    ) and Dependency.DATABASE in seen.probe_failures:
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


def _of_age(seen: Observation) -> Condition | None:
    reason = seen.report.tally.why_overdue
    if not reason or seen.mode is not Mode.SYNC:
        return None
    if seen.report.state in _UNDER_WAY:
        return Condition(State.OVERDUE, reason, "It is catching up.")
    return Condition(
        State.OVERDUE, reason, None if seen.report.tally.why_behind else "Check MUSICBRAINZ_DUMPS_URL."
    )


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
    ended = last_complete(imports)
    full = next((each for each in imports if each.state in FULL_STATES), None)
    notes = []
    if count := seen.dead_letters:
        commands = (
            f"`dlq list {name}` says why; mend the cause, and `dlq replay {name}` or `dlq purge {name}`"
        )
        notes.append(Note(Tone.WARN, f"Dead letters waiting: {count:,}. {commands}."))
    if not seen.consumer and (
        flawed := next((each for each in (*imports[:1], full) if each and each.dead_lettered), None)
    ):
        cure = "The command's output gives the number and the reason of each"
        notes.append(
            Note(Tone.WARN, f"Bad lines: {flawed.dead_lettered:,} of {flawed.title} were left out. {cure}.")
        )
    if imports and imports[0].state is ImportState.OUTDATED:
        notes.append(Note(Tone.WARN, _outdated_text(imports[0])))
    if short := next((each for each in (ended, full) if each and each.shortfall), None):
        announced = f"the {short.expected or 0:,} records that {short.title} announced"
        loss = f"{short.shortfall:,} of {announced} never arrived"
        notes.append(Note(Tone.BAD, f"Shortfall: {loss}. Publish that dump again."))
    if (reason := _why_behind(seen)) and not (seen.mode is Mode.SYNC and seen.report.tally.why_overdue):
        notes.append(Note(Tone.WARN, f"Behind: {reason}."))
    if full and seen.report.tally.vanished:
        notes.append(_vanished_note(seen, full))
    return [Note(each.tone, seen.commands.spell_out(each.text)) for each in notes]


def _why_behind(seen: Observation) -> str | None:
    """That is no news while a load is seeing to it."""
    return None if not seen.consumer and seen.report.state in _UNDER_WAY else seen.report.tally.why_behind


def _outdated_text(entry: Import) -> str:
    return f"Outdated: {entry.outdated:,} records of {entry.title} changed nothing, because {entry.reason}."


def _vanished_note(seen: Observation, whole: Import) -> Note:
    absence = f"{whole.vanished:,} stored entities were not in {whole.title}"
    text = f"Vanished: {absence}, so MusicBrainz has removed them."
    if problem := seen.report.prune_problem:
        return Note(Tone.WARN, f"{text} They were not pruned: {problem}.")
    return Note(Tone.QUIET, f"{text} `prune {seen.name}` removes them here too.")


class Outlook(NamedTuple):
    """How far a type's latest import has come."""

    text: str  # for people
    share: float | None = None  # of a full dump
    seconds_left: float | None = None


def outlook(imports: list[Import] | None, backlog: int | None, rate: float) -> Outlook:
    if imports is None:
        return Outlook("unknown")
    if imports and imports[0].state is ImportState.FAILED and not backlog:
        return Outlook("failed")
    if imports and not imports[0].completed_at:
        return _of_running(imports, backlog, rate)
    if backlog:
        return Outlook("messages wait")
    if not imports:
        return Outlook("no import yet")
    ended = imports[0]
    if ended.shortfall and ended.expected:
        share = 1 - ended.shortfall / ended.expected
        return Outlook(f"{_percent(share)}, the rest lost", _rounded(share), 0)
    if ended.state in (ImportState.UPDATE, ImportState.OUTDATED) or ended.partial:
        return Outlook("outdated" if ended.state is ImportState.OUTDATED else "update done", None, 0)
    return Outlook("100 %", 1.0, 0)


def _of_load(seen: Observation) -> Outlook | None:
    """Where the latest import does not tell: it is the last dump's, or its tables are not finished."""
    if seen.consumer or seen.report.state not in _UNDER_WAY:
        return None
    if seen.report.state is State.FINISHING:
        return Outlook("read", 0.999)
    has_begun = (
        seen.report.state is State.WORKING and seen.report.tally.imports and not seen.report.tally.complete
    )
    return None if has_begun else Outlook("not begun", 0.0)


def _of_running(imports: list[Import], backlog: int | None, rate: float) -> Outlook:
    current = imports[0]
    is_arriving = rate > 0 or bool(backlog)
    total = current.expected
    if not total and backlog and not current.key:
        # The pipeline does not say, but a dump is about as large as the one before it.
        total = next((each.expected for each in imports if each.state in FULL_STATES), None)
    if not total:
        return Outlook("under way" if is_arriving else "not ended")
    remaining = max(total - current.handled, backlog or 0, 1)
    share = current.handled / (current.handled + remaining)
    text = _percent(share) if is_arriving else f"{_percent(share)}, not ended"
    return Outlook(text, _rounded(share), round(remaining / rate, 1) if rate else None)


def _rounded(share: float) -> float:
    return min(round(share, 4), 0.999)


def _percent(share: float) -> str:
    return f"{int(_rounded(share) * 100)} %"


class Health(StrEnum):
    HEALTHY = "healthy"
    STARTING = "starting"
    UNHEALTHY = "unhealthy"


class Remark(Struct):
    tone: Tone
    text: str
    types: list[str]


class Status(Struct):
    """None is unknown. The counts run from the start of the service; each import has its own."""

    state: State
    reason: str | None
    next_step: str | None
    tone: Tone
    notes: list[Note]
    healthy: bool
    active: bool
    inserted: int
    updated: int
    unchanged: int
    outdated: int
    dead_lettered: int
    skipped: int
    acknowledged: int
    last_message_time: float
    backlog: int | None
    dead_letter_backlog: int | None
    rate: float
    eta_seconds: float | None
    progress: float | None
    progress_text: str
    complete: bool
    shortfall: int | None
    vanished: int | None
    dump: str | None
    dump_age_seconds: float | None
    lag_seconds: float | None
    loading: str | None
    behind: str | None
    file: Progress | None
    pid: int | None
    restarts: int
    heartbeat_age: float | None
    memory_bytes: int | None
    cpu_percent: float | None
    recent_restarts: list[Restart]
    refusals: list[Refusal]
    imports: list[Import]
    imports_are_known: bool


def describe(seen: Observation) -> Status:
    tally, declared, backlog, rate = seen.report.tally, seen.declared, seen.backlog, seen.pace.rate()
    condition = condition_of(seen)
    problems = declared.problems if declared else []
    imports = tally.imports or []
    ended, consumer = last_complete(imports), seen.consumer
    progress = _of_load(seen) or outlook(tally.imports, backlog, rate)
    next_step = _AFTER_DECLARATION_FAILED if problems else condition.next_step
    made_at = tally.dump and tally.dump.made_at
    return Status(
        state=condition.state,
        reason="; ".join(dict.fromkeys(filter(None, [condition.reason, *problems]))) or None,
        next_step=next_step and seen.commands.spell_out(next_step),
        tone=Tone.BAD if problems else condition.tone,
        notes=notes_on(seen),
        healthy=condition.is_healthy and not problems,
        active=bool(seen.pid and seen.report.subscribed and declared and declared.bound),
        **structs.asdict(tally.counts),
        acknowledged=tally.acknowledged,
        last_message_time=tally.last_message_time,
        backlog=backlog,
        dead_letter_backlog=seen.dead_letters,
        rate=round(rate, 1),
        eta_seconds=progress.seconds_left,
        progress=progress.share,
        progress_text=progress.text,
        complete=tally.complete and not _of_load(seen),
        shortfall=ended.shortfall if ended else None,
        vanished=tally.vanished,
        dump=str(tally.dump) if tally.dump else None,
        dump_age_seconds=round(seen.epoch_now - made_at.timestamp()) if made_at else None,
        lag_seconds=round(seen.epoch_now - tally.as_of) if tally.as_of else None,
        loading=seen.report.loading,
        behind=_why_behind(seen),
        file=seen.report.progress,
        pid=seen.pid,
        restarts=consumer.restart_counts.total() if consumer else 0,
        heartbeat_age=round(consumer.heartbeat_age, 3) if consumer and consumer.pid else None,
        memory_bytes=seen.memory_bytes if seen.pid else None,
        cpu_percent=seen.cpu_percent if seen.pid else None,
        recent_restarts=consumer.recent_restarts if consumer else [],
        refusals=tally.refusals,
        imports=imports,
        imports_are_known=tally.imports is not None,
    )


def remarks(statuses: dict[str, Status], commands: Commands | None = None) -> list[Remark]:
    """All that there is to say, the worst first. What holds for several types is said once."""
    types_by_note: dict[Note, list[str]] = defaultdict(list)
    for name, status in statuses.items():
        reason = status.reason and _as_sentence(status.reason)
        if text := " ".join(filter(None, [reason, status.next_step])):
            types_by_note[Note(status.tone, text)].append(name)
        for note in status.notes:
            types_by_note[note].append(name)
    found = [Remark(note.tone, note.text, names) for note, names in types_by_note.items()]
    found.sort(key=lambda remark: -list(Tone).index(remark.tone))
    if all(map(_awaits_first_import, statuses.values())):
        found.append(Remark(Tone.QUIET, (commands or Commands()).spell_out(_FIRST_STEP), []))
    return found


def _as_sentence(text: str) -> str:
    """An address or a path keeps its spelling."""
    start = text[0].upper() if text.split()[0].isalpha() else text[0]
    return f"{start}{text[1:].rstrip('.')}."


def _awaits_first_import(status: Status) -> bool:
    return status.active and status.imports_are_known and not (status.imports or status.backlog)


def overall(statuses: list[Status]) -> Health:
    unwell = [status for status in statuses if not status.healthy]
    if not unwell:
        return Health.HEALTHY
    is_starting = all(
        status.state is State.MIGRATING or (status.state is State.STARTING and not status.reason)
        for status in unwell
    )
    return Health.STARTING if is_starting else Health.UNHEALTHY
