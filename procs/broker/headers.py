"""The headers that we add to messages, and read from them. Anyone may have set any of them to anything."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec

from db.model.envelopes import BadMessage, Origin, Position

Headers = Mapping[str, Any]

# From `publish`.
ORIGIN = "x-import"
EXPECTED = "x-expected-records"
RESENT = "x-resent"  # after a lost connection, so the queue may have it twice
# On a dead letter.
REASON = "x-refusal-reason"
FIELD = "x-refusal-field"
REFUSED_AT = "x-refused-at-us"
REFUSED_AT_SIGHTING = "x-refused-at-sighting"
SUPERSEDED = "x-superseded"  # a later version in the same batch was stored
# From `dlq replay`.
REPLAYED = "x-replayed"
# From the broker.
RETURNS = "x-delivery-count"

_LONGEST_TEXT = 1000


def whole_number(headers: Headers, name: str) -> int:
    """0 unless it is a sensible count."""
    value = headers.get(name)
    return int(value) if isinstance(value, int) and 0 < value < 2**53 else 0


def origin_headers(origin: Origin) -> dict[str, Any]:
    return {ORIGIN: msgspec.json.encode(origin).decode()}


def origin_of(headers: Headers) -> Origin | None:
    text = headers.get(ORIGIN)
    return _decode_origin(text) if isinstance(text, str) and len(text) < _LONGEST_TEXT else None


@lru_cache(64)
def _decode_origin(text: str) -> Origin | None:
    try:
        return msgspec.json.decode(text, type=Origin)
    except ValueError:
        return None


def position_headers(position: Position) -> dict[str, Any]:
    headers = {REFUSED_AT: round(position.time * 1e6), REFUSED_AT_SIGHTING: position.sighting}
    return {name: value for name, value in headers.items() if value}


def position_of(headers: Headers) -> Position:
    time = whole_number(headers, REFUSED_AT) / 1e6
    if not time and isinstance(died := _last_death(headers).get("time"), datetime):
        time = died.replace(tzinfo=UTC).timestamp()
    return Position(whole_number(headers, REFUSED_AT_SIGHTING) or None, time)


def refusal_headers(refusal: BadMessage, position: Position, *, is_superseded: bool) -> dict[str, Any]:
    headers = {REASON: refusal.reason[:_LONGEST_TEXT], FIELD: refusal.field[:_LONGEST_TEXT]}
    return headers | position_headers(position) | ({SUPERSEDED: True} if is_superseded else {})


def replay_headers(position: Position) -> dict[str, Any]:
    return {REPLAYED: True} | position_headers(position)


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


def _last_death(headers: Headers) -> Headers:
    match headers.get("x-death"):
        case [dict() as death, *_]:
            return death
    return {}
