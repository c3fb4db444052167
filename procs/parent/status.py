"""One type's entry in `/progress`: a pure function of what the parent can see."""

from collections import defaultdict
from enum import StrEnum

from msgspec import Struct, structs

from db.model.imports import Import, last_complete, last_full
from procs.parent.condition import Note, Tone, condition_of, notes_on
from procs.parent.observation import Observation
from procs.parent.progress import outlook
from procs.parent.watched import Restart
from procs.runtime.board import Refusal, State

_AFTER_DECLARATION_FAILED = "Messages may be getting lost: `check` says what to mend."
_FIRST_STEP = (
    "Nothing has been imported yet. Start the pipeline's extractor, or run `brainztableinator load FOLDER`"
    " on a downloaded dump, or let `brainztableinator sync` fetch one."
)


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
    ended, full = last_complete(imports), last_full(imports)
    progress = outlook(tally.imports, backlog, rate)
    made_at = tally.dump and tally.dump.made_at
    return Status(
        state=condition.state,
        reason="; ".join(dict.fromkeys(filter(None, [condition.reason, *problems]))) or None,
        next_step=_AFTER_DECLARATION_FAILED if problems else condition.next_step,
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
        complete=tally.complete,
        shortfall=ended.shortfall if ended else None,
        vanished=full.vanished if full else None,
        dump=str(tally.dump) if tally.dump else None,
        dump_age_seconds=round(seen.epoch_now - made_at.timestamp()) if made_at else None,
        pid=seen.pid,
        restarts=seen.restarts,
        heartbeat_age=round(seen.heartbeat_age, 3) if seen.pid else None,
        memory_bytes=seen.memory_bytes if seen.pid else None,
        cpu_percent=seen.cpu_percent if seen.pid else None,
        recent_restarts=seen.recent_restarts,
        refusals=tally.refusals,
        imports=imports,
        imports_are_known=tally.imports is not None,
    )


def remarks(statuses: dict[str, Status]) -> list[Remark]:
    """All that there is to say, the worst first. What holds for several types is said once."""
    types_by_note: dict[Note, list[str]] = defaultdict(list)
    for name, status in statuses.items():
        reason = status.reason and f"{status.reason[0].upper()}{status.reason[1:].rstrip('.')}."
        if text := " ".join(filter(None, [reason, status.next_step])):
            types_by_note[Note(status.tone, text)].append(name)
        for note in status.notes:
            types_by_note[note].append(name)
    found = [Remark(note.tone, note.text, names) for note, names in types_by_note.items()]
    found.sort(key=lambda remark: -list(Tone).index(remark.tone))
    if all(map(_awaits_first_import, statuses.values())):
        found.append(Remark(Tone.QUIET, _FIRST_STEP, []))
    return found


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
