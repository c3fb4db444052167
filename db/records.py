"""From a message to the rows it stands for. The writer and `verify` share this mapping."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec

from db.data_types import DataType
from db.errors import BadMessage
from db.messages import HEAD, LifeSpan, decode, is_mbid, record_decoder, refuse_unstorable_text

# Raise this when the mapping changes: each stored record is then rewritten when it next arrives.
MAPPING_VERSION = 1

# source, target, their entity types, relationship type, begin date, end date, attributes as JSON
RelationshipKey = tuple[str, str, str, str, str, str | None, str | None, str]
# Whether each relationship has ended.
Listings = dict[RelationshipKey, bool]

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_NO_LIFE_SPAN = LifeSpan()


@dataclass(slots=True)
class Record:
    """With only an MBID, it stands for an entity that lists nothing."""

    mbid: str
    body: bytes = b""
    values: list[Any] = field(default_factory=list)  # one for each of `DataType.columns`
    links: set[tuple[str, str]] = field(default_factory=set)
    listings: Listings = field(default_factory=dict)
    skipped: int = 0


def canonical_json(items: list[Any] | None) -> str:
    return _encode_sorted(items).decode() if items else "[]"


@cache
def record_mapper(data_type: DataType) -> Callable[[str, bytes], Record]:
    """A function from an MBID and its message to the record; it raises BadMessage."""
    decoder = record_decoder(data_type)
    get_values = attrgetter("name", *(field.name for field in data_type.fields if field.has_column))
    json_positions = [at for at, sql_type in enumerate(data_type.columns.values()) if sql_type == "jsonb"]
    entity = data_type.entity

    def to_record(mbid: str, body: bytes) -> Record:
        message = decode(decoder, body)
        if b"\\u0000" in body:
            refuse_unstorable_text(body)
        values = list(get_values(message))
        try:
            for at in json_positions:
                values[at] = canonical_json(values[at])
            if data_type.has_life_span:
                values += _life_span(message)
            record = Record(mbid, body, values, set(), {})
            if message.relations:
                _add_listings(record, entity, message.relations)
        except UnicodeDecodeError:
            raise BadMessage("not valid UTF-8") from None
        except RecursionError:
            raise BadMessage("nested too deeply") from None
        for link in message.external_links or ():
            if link.service and link.url:
                record.links.add((link.service, link.url))
            else:
                record.skipped += 1
        return record

    return to_record


def stored_record(data_type: DataType, mbid: str, data: bytes | None) -> Record | None:
    """What a row's `data` says, or None if that is missing, unreadable or about another entity."""
    try:
        if data is not None and decode(HEAD, data).valid_mbid() == mbid:
            return record_mapper(data_type)(mbid, data)
    except BadMessage:
        pass
    return None


def _life_span(message: Any) -> tuple[str | None, str | None, bool]:
    span = message.life_span or _NO_LIFE_SPAN
    return (
        span.begin if message.begin_date is None else message.begin_date,
        span.end if message.end_date is None else message.end_date,
        bool(span.ended if message.ended is None else message.ended),
    )


def _add_listings(record: Record, entity: str, relations: list[Any]) -> None:
    mbid, listings = record.mbid, record.listings
    for relation in relations:
        other, other_type, kind = relation.target_mbid, relation.target_type, relation.type
        if not (other and other_type and kind and is_mbid(other)):
            record.skipped += 1
            continue
        other, other_type = other.lower(), other_type.replace("_", "-")
        begin, end, attributes = relation.begin_date, relation.end_date, canonical_json(relation.attributes)
        if relation.direction == "backward":
            key = (other, mbid, other_type, entity, kind, begin, end, attributes)
        else:
            key = (mbid, other, entity, other_type, kind, begin, end, attributes)
        listings[key] = relation.ended or listings.get(key, False)
