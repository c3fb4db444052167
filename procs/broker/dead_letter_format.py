"""The headers of a dead letter, ours and the broker's, and of a replayed one."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from db.errors import BadMessage

REASON = "x-refusal-reason"
FIELD = "x-refusal-field"
REFUSED_AT = "x-refused-at-us"  # by the database's clock, to compare with `updated_at`
SUPERSEDED = "x-superseded"  # a later version in the same batch was stored
REPLAYED = "x-replayed"

Headers = Mapping[str, Any]


def refusal_headers(refusal: BadMessage, refused_at: float, superseded: bool) -> dict[str, Any]:
    headers = {
        REASON: refusal.reason[:1000],
        FIELD: refusal.field[:1000],
        REFUSED_AT: round(refused_at * 1e6),
    }
    return headers | ({SUPERSEDED: True} if superseded else {})


def replay_headers(refused_at: float | None) -> dict[str, Any]:
    return {REPLAYED: True} | ({REFUSED_AT: round(refused_at * 1e6)} if refused_at else {})


def whole_number(headers: Headers, name: str) -> int:
    """A header that anyone may have set to anything; 0 unless it is a sensible count."""
    value = headers.get(name)
    return int(value) if isinstance(value, int) and 0 < value < 2**53 else 0


def reason_of(headers: Headers) -> str:
    if isinstance(reason := headers.get(REASON), str):
        return reason
    match _last_death(headers).get("reason"):
        case "delivery_limit":
            return "the broker gave up after too many deliveries"
        case "rejected":
            return "rejected by a consumer, with no reason given"
        case str(other):
            return f"dead-lettered by the broker: {other}"
    return "no reason given"


def refused_at(headers: Headers) -> float | None:
    if microseconds := whole_number(headers, REFUSED_AT):
        return microseconds / 1e6
    if isinstance(died := _last_death(headers).get("time"), datetime):
        return died.replace(tzinfo=UTC).timestamp()
    return None


def _last_death(headers: Headers) -> Headers:
    match headers.get("x-death"):
        case [dict() as death, *_]:
            return death
    return {}
