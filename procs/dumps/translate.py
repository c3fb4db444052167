"""From a line of a MusicBrainz JSON dump to an envelope. Only the fields that we keep are decoded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec

from db.model.catalogue import Area, Reads, Reference, Shape
from db.model.data_types import DataType
from db.model.digests import digest, encode_canonically, exact_number
from db.model.dump_relations import DumpRelation
from db.model.envelopes import BadMessage, CatalogueEntry, Envelope
from db.model.messages import ANYTHING, LifeSpan, decode, is_mbid
from db.model.tables import encode_rows

# Raise this when the catalogue's mapping changes: each line is then written again when it next comes.
CATALOGUE_VERSION = 1
# Dumps before 2024 spell two keys in this way as well.
_OLD_KEYS = {"old_begin_area": "begin_area", "old_end_area": "end_area"}
_KNOWN_TARGETS = frozenset(DumpRelation.__struct_fields__)
_pack = msgspec.msgpack.Encoder().encode


@dataclass(frozen=True)
class _FieldMapping:
    """Where a line has a field of the message."""

    reads: Reads
    value: Callable[[Any], Any]


def _as_is(key: str, kind: Any = str) -> _FieldMapping:
    return _FieldMapping({key: kind}, attrgetter(key))


def _name_of_area(key: str) -> _FieldMapping:
    keys = [key, f"old_{key}"] if f"old_{key}" in _OLD_KEYS else [key]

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


class _Translator:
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
        self._values = [(name, mapping.value) for name, mapping in mappings.items()]

        readers: list[Any] = [*mappings.values()]
        if with_catalogue:
            readers += [*data_type.catalogue_columns, *data_type.child_tables]
        reads: dict[str, Any] = {"relations": list[DumpRelation]}
        for reader in readers:
            reads |= reader.reads
        fields = [
            (name, kind | None, msgspec.field(default=None, name=_OLD_KEYS.get(name)))
            for name, kind in reads.items()
        ]
        self._decoder = msgspec.json.Decoder(
            msgspec.defstruct("Line", fields, bases=(Shape,)), float_hook=exact_number
        )

    def __call__(self, text: bytes) -> Envelope:
        line: Any = decode(self._decoder, text)
        if not (line.id and is_mbid(line.id)):
            raise BadMessage("no valid MBID", "id")
        mbid = line.id.lower()
        message = {name: value(line) for name, value in self._values}
        message["type"], message["sha256"] = "data", ""
        self._add_relations(message, line.relations or (), text)
        try:
            body = encode_canonically(message)
            catalogue = self._catalogue_entry(mbid, line) if self._with_catalogue else None
        except RecursionError:
            raise BadMessage("nested too deeply") from None
        except OverflowError:
            raise BadMessage("number out of range") from None
        return Envelope(body, mbid, catalogue=catalogue, is_canonical=True)

    def _add_relations(self, message: dict[str, Any], listed: Any, text: bytes) -> None:
        relations = message["relations"] = []
        links = message["external_links"] = []
        discogs_links: list[dict[str, Any]] = []
        whole_line = None
        for at, relation in enumerate(listed):
            target_type = relation.target_type
            if target_type == "url" or (target_type is None and relation.url):
                link = {"service": relation.type, "url": relation.url and relation.url.resource}
                if relation.ended:
                    link["ended"] = True
                (discogs_links if self._discogs_field and relation.type == "discogs" else links).append(link)
                continue
            if target_type in _KNOWN_TARGETS or target_type is None:
                target_mbid = relation.target_mbid()
            else:  # rare enough to be worth decoding everything
                whole_line = whole_line or decode(ANYTHING, text)
                target_mbid = _unusual_target(whole_line["relations"][at].get(target_type))
            relations.append(
                {
                    "attributes": relation.attributes,
                    "begin_date": relation.begin,
                    "direction": relation.direction,
                    "end_date": relation.end,
                    "ended": relation.ended,
                    "target_mbid": target_mbid,
                    "target_type": relation.target_entity(),
                    "type": relation.type,
                }
            )
        if self._discogs_field:
            message[self._discogs_field] = self._discogs_id(discogs_links) if discogs_links else None

    def _discogs_id(self, links: list[dict[str, Any]]) -> int | None:
        for link in sorted(links, key=lambda link: "ended" in link):
            if found := self._discogs_url.search(link["url"] or ""):
                return int(found[1])
        return None

    def _catalogue_entry(self, mbid: str, line: Any) -> CatalogueEntry:
        data_type = self._data_type
        values = [column.value(line) for column in data_type.catalogue_columns]
        child_rows = [encode_rows(table.rows(mbid, line)) for table in data_type.child_tables]
        return CatalogueEntry(digest(_pack((CATALOGUE_VERSION, values, child_rows))), values, child_rows)


@cache
def translator(data_type: DataType, *, with_catalogue: bool = False) -> Callable[[bytes], Envelope]:
    """A function that raises BadMessage. A line gives the same bytes in whatever order its keys are."""
    return _Translator(data_type, with_catalogue)


def _unusual_target(value: object) -> str | None:
    try:
        target = msgspec.convert(value, Reference | None)
    except msgspec.ValidationError:
        raise BadMessage("expected an object with an id", "relations") from None
    return target.id if target else None
