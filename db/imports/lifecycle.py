"""The verdict on an import that has ended. This alone says when pruning is allowed."""

from dataclasses import dataclass

from db.model.envelopes import Scope
from db.model.imports import ImportState


@dataclass(frozen=True)
class Evidence:
    announced: int | None
    distinct: int  # MBIDs that arrived, refused ones included
    stored_rows: int
    nameless: int = 0  # refused messages that named no MBID
    extra_copies: int = 0  # records that their publisher sent again; redeliveries do not count
    last_pass_is_exact: bool = False  # it started over, and then brought each announced record once
    is_labelled: bool = False
    is_hourly: bool = False
    is_partial: bool = False  # its publisher left records out
    why_partial: str | None = None
    scope: Scope = Scope.UNSTATED


@dataclass(frozen=True)
class Verdict:
    state: ImportState
    shortfall: int
    reason: str | None = None


def judge(evidence: Evidence) -> Verdict:
    shortfall = _shortfall(evidence)
    if reason := _why_update(evidence):
        return Verdict(ImportState.UPDATE, shortfall, reason)
    if shortfall:
        return Verdict(ImportState.SHORT, shortfall, f"it had a shortfall of {shortfall:,}")
    if reason := _why_doubtful(evidence):
        return Verdict(ImportState.DOUBTFUL, 0, reason)
    return Verdict(ImportState.WHOLE, 0)


def _shortfall(evidence: Evidence) -> int:
    arrived = evidence.distinct + evidence.nameless
    if evidence.is_labelled:
        arrived += evidence.extra_copies  # our publisher announces lines, and marks those that it resends
    return max((evidence.announced or 0) - arrived, 0)


def _why_update(evidence: Evidence) -> str | None:
    if evidence.scope is Scope.UPDATE:
        return "it was partial: it was sent with --partial or --limit"
    if evidence.is_partial:
        return evidence.why_partial or "it was partial: its publisher left records out"
    if evidence.scope is Scope.WHOLE:
        return None
    if evidence.is_hourly:
        return "it was an hourly dump"
    size = max(evidence.announced or 0, evidence.distinct)
    if size * 2 < evidence.stored_rows:
        return f"its {size:,} records were under half of the stored ones"
    return None


def _why_doubtful(evidence: Evidence) -> str | None:
    if evidence.announced is None:
        return "it did not announce its size"
    if evidence.last_pass_is_exact:
        return None
    if evidence.extra_copies:
        return "records came twice in it, so it may be two dumps, and that can hide a loss"
    if evidence.distinct > evidence.announced:
        return f"it brought {evidence.distinct:,} records and announced {evidence.announced:,}"
    if evidence.distinct < evidence.announced:
        return "it held refused messages that name no MBID, and any entity could be among those"
    return None
