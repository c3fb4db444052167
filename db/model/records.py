"""From a message to the rows it stands for. The writer and `verify` share this mapping."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from operator import attrgetter
from sys import intern
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from db.model.data_types import DataType
from db.model.digests import digest
from db.model.envelopes import BadMessage, CatalogueEntry, is_mbid
from db.model.messages import (
    HEAD,
    LifeSpan,
    Link,
    Relation,
    decode,
    record_decoder,
    refuse_unstorable_text,
)
from db.model.tables import encode_rows

# Raise this when the mapping changes: each stored record is then rewritten when it next arrives.
MAPPING_VERSION = 2

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode_lines = msgspec.json.Decoder().decode_lines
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


class Listing(IntEnum):
    """What one end's record says of a relationship."""

    SILENT = 0  # it has never listed it; in a write, this end is left as it is
    DROPPED = 1
    CURRENT = 2
    ENDED = 3

    @classmethod
    def of(cls, has_ended: bool | None) -> Listing:
        """From a record's `Listings`; None if they lack the relationship."""
        return LISTING_BY_ENDED[has_ended]


LISTING_BY_ENDED = {None: Listing.DROPPED, False: Listing.CURRENT, True: Listing.ENDED}
_AS_SOURCE = {ended: (Listing.of(ended).value, Listing.SILENT.value) for ended in (False, True)}
_AS_TARGET = {ended: listings[::-1] for ended, listings in _AS_SOURCE.items()}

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
    digest: int = 0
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
                add_listings(record, entity, message.relations)
        except UnicodeDecodeError:
            raise BadMessage("not valid UTF-8") from None
        except RecursionError:
            raise BadMessage("nested too deeply") from None
        if data_type.has_life_span:
            values += _life_span(message)
        if message.external_links:
            add_links(record, message.external_links)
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


def add_links(record: Record, links: Iterable[Link]) -> None:
    for link in links:
        if not (link.service and link.url):
            record.skipped += 1
        elif not link.ended:
            record.links.add((link.service, link.url))


def add_listings(record: Record, entity: str, relations: list[Relation]) -> None:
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


def link_lines(records: Iterable[Record], entity: str) -> bytes:
    """Rows of `external_links`, from `encode_rows`."""
    return encode_rows([(each.mbid, entity, *link) for each in records for link in each.links])


def listing_lines(records: Iterable[Record]) -> bytes:
    """Each is a relationship's key, and then the listings of its source and its target. One is silent."""
    rows = []
    for record in records:
        for key, has_ended in record.as_source.items():
            rows.append(astuple(key) + _AS_SOURCE[has_ended])
        for key, has_ended in record.as_target.items():
            rows.append(astuple(key) + _AS_TARGET[has_ended])
    return encode_rows(rows)


def record_from_lines(mbid: str, links: bytes, listings: bytes) -> Record:
    """The reverse of those two."""
    record = Record(mbid)
    record.links = {(service, url) for _, _, service, url in _decode_lines(links)}
    for *key, of_source, of_target in _decode_lines(listings):
        if of_source:
            record.as_source[RelationshipKey(*key)] = of_source == Listing.ENDED
        if of_target:
            record.as_target[RelationshipKey(*key)] = of_target == Listing.ENDED
    return record


class Listed(NamedTuple):
    """Both kinds of lines, in one order: that of a dump can change, and is not stored."""

    links: bytes
    relationships: bytes
    digests: tuple[int | None, int | None]

    @classmethod
    def by(cls, record: Record, entity: str) -> Listed:
        links = _in_order(link_lines([record], entity)) if record.links else b""
        listings = _in_order(listing_lines([record]))
        return cls(
            links, listings, (digest(links) if links else None, digest(listings) if listings else None)
        )


def _in_order(lines: bytes) -> bytes:
    return b"".join(sorted(lines.splitlines(keepends=True)))
