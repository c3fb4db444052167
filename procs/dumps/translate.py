"""From a line of a MusicBrainz JSON dump to an envelope. Only the fields that we keep are decoded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

import msgspec

from db.model.catalogue import (
    CATALOGUE_VERSION,
    OLD_SPELLINGS,
    Area,
    Reads,
    Reference,
    Row,
    area_keys,
    shape_of,
)
from db.model.data_types import DataType
from db.model.digests import digest, encode_canonically, exact_number
from db.model.dump_relations import DumpRelation
from db.model.envelopes import BadMessage, CatalogueEntry, Copy, Envelope, is_mbid
from db.model.messages import ANYTHING, LifeSpan, Link, Relation, decode
from db.model.records import Listed, Record, add_links, add_listings
from db.model.tables import encode_rows

_KNOWN_TARGETS = frozenset([None, *DumpRelation.__struct_fields__])
_MOST_DIGITS = 1000  # far within what jsonb holds
_WORTH_REMEMBERING, _MOST_REMEMBERED = 4, 40_000  # relations
_NOTHING_LISTED = Listed(b"", b"", (None, None))
_pack = msgspec.msgpack.Encoder().encode
_encode = msgspec.json.Encoder().encode
_pack_in_any_key_order = msgspec.msgpack.Encoder(order="deterministic").encode


class _ListedLink(Link, omit_defaults=True):
    """A message has `ended` only if it is true."""

    service: str | None
    url: str | None


@dataclass(frozen=True)
class _FieldMapping:
    """Where a line has a field of the message."""

    reads: Reads
    value: Callable[[Any], Any]


def _as_is(key: str, kind: Any = str) -> _FieldMapping:
    return _FieldMapping({key: kind}, attrgetter(key))


def _name_of_area(key: str) -> _FieldMapping:
    keys = area_keys(key)

    def value(line: Any) -> str | None:
        area = getattr(line, keys[0]) or getattr(line, keys[-1])
        return area.name if area else None

    return _FieldMapping(dict.fromkeys(keys, Area), value)


# Any other field is text, under its hyphenated name.
_FIELD_MAPPINGS = {
    "mb_type": _FieldMapping({"primary_type": str, "type": str}, lambda line: line.primary_type or line.type),
    "area": _name_of_area("area"),
    "begin_area": _name_of_area("begin_area"),
    "end_area": _name_of_area("end_area"),
    "label_code": _as_is("label_code", int),
    "life_span": _FieldMapping({"life_span": LifeSpan}, lambda line: line.life_span or LifeSpan()),
    "release_group_mbid": _FieldMapping(
        {"release_group": Reference}, lambda line: line.release_group and line.release_group.id
    ),
    "aliases": _as_is("aliases", list[Any]),
    "tags": _as_is("tags", list[Any]),
    "secondary_types": _as_is("secondary_types", list[Any]),
}


class Translator:
    """A line gives the same envelope in whatever order its keys are."""

    def __init__(self, data_type: DataType, with_catalogue: bool) -> None:
        self._data_type = data_type
        self._with_catalogue = with_catalogue
        names = [field.name for field in data_type.fields] + ["life_span"] * data_type.has_life_span
        self._discogs_field = next((name for name in names if name.startswith("discogs_")), None)
        discogs_kind = (self._discogs_field or "").removeprefix("discogs_").removesuffix("_id")
        self._discogs_url = re.compile(
            rf"(?:^|[/.])discogs\.com/{discogs_kind}/([0-9]{{1,18}})(?:[-/?#]|$)", re.IGNORECASE
        )
        mappings = {"id": _as_is("id"), "name": _as_is(data_type.title_key)}
        mappings |= {
            name: _FIELD_MAPPINGS.get(name) or _as_is(name) for name in names if name != self._discogs_field
        }
        self._fields = [(name, mapping.value) for name, mapping in mappings.items()]
        self._catalogue_values = [each.values for each in data_type.catalogue_columns]
        self._plain_values = attrgetter(data_type.title_key, *names)

        reads = [{"relations": list[DumpRelation]}, *(each.reads for each in mappings.values())]
        if with_catalogue:
            reads += [each.reads for each in data_type.catalogue_columns]
            reads += [each.reads for each in data_type.child_tables]
        self._decoder = msgspec.json.Decoder(shape_of(reads, OLD_SPELLINGS), float_hook=_storable_number)
        self._remembered: dict[int, Listed] = {}
        self._remembered_relations = 0
        self._digest_seed = CATALOGUE_VERSION if with_catalogue else 0

    def __call__(self, text: bytes) -> Envelope:
        """Raises BadMessage."""
        envelope = self.skim(text)
        envelope.complete()
        if envelope.refusal:
            raise envelope.refusal
        return envelope

    def skim(self, text: bytes | memoryview) -> Envelope:
        """Raises BadMessage. The envelope has no body until it is completed."""
        line: Any = decode(self._decoder, text)
        mbid = _valid_mbid(line.id, "id")
        unusual: dict[int, str | None] = {}
        if line.relations and not _KNOWN_TARGETS.issuperset([each.target_type for each in line.relations]):
            unusual = _unusual_targets(text)
        try:
            line_digest = digest(_pack_in_any_key_order((self._digest_seed, line, list(unusual.values()))))
        except RecursionError:
            raise BadMessage("nested too deeply") from None
        except OverflowError:  # which JSON has no limit for
            line_digest = digest(encode_canonically((self._digest_seed, line)))
        translate = partial(self._translate, mbid, line, unusual)
        return Envelope(
            b"", mbid, has_catalogue=self._with_catalogue, line_digest=line_digest, translate=translate
        )

    def copy_of(self, entity: Any, holder: str) -> Copy:
        """For a type that is embedded, and has only plain fields."""
        mbid = _valid_mbid(entity.id, f"{self._data_type.entity}.id")
        row = (mbid, *self._plain_values(entity), *self._catalogue_row(entity))
        listed = _NOTHING_LISTED
        if entity.relations:
            listed = self._recently_listed(mbid, entity.relations)
        start = _encode(row + listed.digests)
        copy_digest = digest(start)
        return Copy(
            mbid,
            holder,
            copy_digest,
            b"%b,%d]\n" % (start[:-1], copy_digest),
            listed.links,
            listed.relationships,
        )

    def _translate(
        self, mbid: str, line: Any, unusual: dict[int, str | None]
    ) -> tuple[bytes, CatalogueEntry | None]:
        message = {name: value(line) for name, value in self._fields}
        message["type"], message["sha256"] = "data", ""
        message["relations"], links = _relations_and_links(line.relations or (), unusual)
        if self._discogs_field:
            message[self._discogs_field] = self._discogs_id(
                [each for each in links if each.service == "discogs"]
            )
            links = [each for each in links if each.service != "discogs"]
        message["external_links"] = links
        try:
            body = encode_canonically(message)
            return body, self._catalogue_entry(mbid, line) if self._with_catalogue else None
        except RecursionError:
            raise BadMessage("nested too deeply") from None
        except OverflowError:
            raise BadMessage("number out of range") from None

    def _discogs_id(self, links: list[Link]) -> int | None:
        for link in sorted(links, key=lambda link: bool(link.ended)):
            if found := self._discogs_url.search(link.url or ""):
                return int(found[1])
        return None

    def _catalogue_row(self, line: Any) -> Row:
        row: Row = ()
        for values in self._catalogue_values:
            row += values(line)
        return row

    def _catalogue_entry(self, mbid: str, line: Any) -> CatalogueEntry:
        values = self._catalogue_row(line)
        child_rows = [encode_rows(table.rows(mbid, line)) for table in self._data_type.child_tables]
        copies = self._copies_in(mbid, line)
        own_digest = digest(_pack((CATALOGUE_VERSION, values, child_rows)))
        copies_digest = digest(_pack([each.digest for each in copies])) if self._data_type.embedded else None
        return CatalogueEntry(own_digest, values, child_rows, copies, copies_digest)

    def _copies_in(self, mbid: str, line: Any) -> list[Copy]:
        """One for each entity, even if the line holds it several times."""
        if self._data_type.embedding:
            return [self.copy_of(line, mbid)]
        if not (embedded := self._data_type.embedded):
            return []
        assert embedded.embedding
        copy_of = translator(embedded, with_catalogue=True).copy_of
        entities = {each.id.lower(): each for each in embedded.embedding.entities(line)}
        return [copy_of(each, mbid) for each in entities.values()]

    def _recently_listed(self, mbid: str, relations: Sequence[DumpRelation]) -> Listed:
        """The entities with the most relations are also those that come again and again."""
        if len(relations) < _WORTH_REMEMBERING:
            return self._listed(mbid, relations)
        key = digest(_encode(relations) + mbid.encode())
        if key not in self._remembered:
            self._remembered_relations += len(relations)
            if self._remembered_relations > _MOST_REMEMBERED:
                self._remembered, self._remembered_relations = {}, len(relations)
            self._remembered[key] = self._listed(mbid, relations)
        return self._remembered[key]

    def _listed(self, mbid: str, listed: Sequence[DumpRelation]) -> Listed:
        relations, links = _relations_and_links(listed, {})
        record, entity = Record(mbid), self._data_type.entity
        for relation in relations:
            if relation.attributes and not all(isinstance(each, str) for each in relation.attributes):
                relation.attributes = decode(ANYTHING, _encode(relation.attributes))  # as a message's numbers
        add_links(record, links)
        add_listings(record, entity, relations)
        return Listed.by(record, entity)


@cache
def translator(data_type: DataType, *, with_catalogue: bool = False) -> Translator:
    return Translator(data_type, with_catalogue)


def _valid_mbid(text: str | None, field: str) -> str:
    if not (text and is_mbid(text)):
        raise BadMessage("no valid MBID", field)
    return text.lower()


def _storable_number(text: str) -> msgspec.Raw:
    if len(text) > _MOST_DIGITS or len(text.lower().partition("e")[2].lstrip("+-0")) > 3:
        raise ValueError("out of range")
    return exact_number(text)


def _relations_and_links(
    listed: Sequence[DumpRelation], unusual: dict[int, str | None]
) -> tuple[list[Relation], list[Link]]:
    relations: list[Relation] = []
    links: list[Link] = []
    for at, each in enumerate(listed):
        if each.target_type == "url" or (each.target_type is None and each.url):
            links.append(_ListedLink(each.type, each.url.resource if each.url else None, each.ended or None))
        else:
            target = unusual.get(at) if unusual and at in unusual else each.target_mbid()
            relations.append(
                Relation(
                    each.type,
                    each.target_entity(),
                    target,
                    each.direction,
                    each.attributes,
                    each.begin,
                    each.end,
                    each.ended,
                )
            )
    return relations, links


def _unusual_targets(text: bytes | memoryview) -> dict[int, str | None]:
    """Those of a kind that we do not know, by their relations' places. That takes decoding everything."""
    return {
        at: _unusual_target(relation.get(relation["target-type"]))
        for at, relation in enumerate(decode(ANYTHING, text)["relations"])
        if relation.get("target-type") not in _KNOWN_TARGETS
    }


def _unusual_target(value: object) -> str | None:
    try:
        target = msgspec.convert(value, Reference | None)
    except msgspec.ValidationError:
        raise BadMessage("expected an object with an id", "relations") from None
    return target.id if target else None
