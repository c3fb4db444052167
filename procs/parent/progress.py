"""How far a type's latest import has come."""

from typing import NamedTuple

from db.model.imports import FULL_STATES, Import, ImportState


class Outlook(NamedTuple):
    text: str  # for people
    share: float | None = None  # of a full dump
    seconds_left: float | None = None


def outlook(imports: list[Import] | None, backlog: int | None, rate: float) -> Outlook:
    if imports is None:
        return Outlook("unknown")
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
