"""From a message to the rows it stands for. The writer and `verify` share this mapping."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from sys import intern
from typing import Any

import msgspec
from msgspec import Struct

from db.model.data_types import DataType
from db.model.envelopes import BadMessage, CatalogueEntry
from db.model.messages import (
    HEAD,
    LifeSpan,
    Relation,
    decode,
    is_mbid,
    record_decoder,
    refuse_unstorable_text,
)

# Raise this when the mapping changes: each stored record is then rewritten when it next arrives.
MAPPING_VERSION = 2

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_NO_LIFE_SPAN = LifeSpan()


class RelationshipKey(Struct, frozen=True, gc=False):
    source_mbid: str
    target_mbid: str
    source_entity: str
    target_entity: str
    type: str
    begin_date: str | None
    end_date: str | None
    attributes: str | None  # as JSON; only rows that another program wrote have none


# The relationships that a record lists, each with whether it has ended.
Listings = dict[RelationshipKey, bool]


class Record(Struct, gc=False, eq=False):
    """With only an MBID, it stands for an entity that lists nothing."""

    mbid: str
    body: bytes = b""
    values: list[Any] = []  # one for each of `DataType.columns`
    links: set[tuple[str, str]] = set()  # service and URL
    as_source: Listings = {}
    as_target: Listings = {}
    skipped: int = 0
    content_digest: int | None = None
    catalogue: CatalogueEntry | None = None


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
        record = Record(mbid, body, values)
        try:
            for at in json_positions:
                values[at] = canonical_json(values[at])
            if message.relations:
                _add_listings(record, entity, message.relations)
        except UnicodeDecodeError:
            raise BadMessage("not valid UTF-8") from None
        except RecursionError:
            raise BadMessage("nested too deeply") from None
        if data_type.has_life_span:
            values += _life_span(message)
        for link in message.external_links or ():
            if not (link.service and link.url):
                record.skipped += 1
            elif not link.ended:
                record.links.add((link.service, link.url))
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


def _add_listings(record: Record, entity: str, relations: list[Relation]) -> None:
    """Empties `relations` as it goes, and shares repeated texts: one record can list half a million."""
    mbid = record.mbid
    while relations:
        relation = relations.pop()
        other, other_entity, kind = relation.target_mbid, relation.target_type, relation.type
        if not (other and other_entity and kind and is_mbid(other)):
            record.skipped += 1
            continue
        other = other.lower()
        other_entity = intern(other_entity.replace("_", "-"))
        details = (intern(kind), relation.begin_date, relation.end_date, canonical_json(relation.attributes))
        if relation.direction == "backward":
            key = RelationshipKey(other, mbid, other_entity, entity, *details)
            listings = record.as_target
        else:
            key = RelationshipKey(mbid, other, entity, other_entity, *details)
            listings = record.as_source
        listings[key] = relation.ended or listings.get(key, False)
