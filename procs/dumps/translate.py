"""From a line of a MusicBrainz JSON dump to a message. Only the fields that we keep are decoded."""

import re
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import GenericAlias
from typing import Any

import msgspec
from msgspec import Raw, Struct

from db.data_types import DataType
from db.errors import BadMessage
from db.messages import ANYTHING, LifeSpan, decode

_TARGETS = (
    *("area", "artist", "event", "genre", "instrument", "label", "place"),
    *("recording", "release", "release_group", "series", "work"),
)


class _Named(Struct, gc=False):
    name: str | None = None


class _Target(Struct, gc=False):
    id: str | None = None
    resource: str | None = None


def _struct(name: str, fields: dict[str, Any]) -> Any:
    """All fields optional, under the dump's own keys."""
    attributes = {f"_{key.replace('-', '__')}": key for key in fields}
    specs = [(attribute, fields[key] | None, None) for attribute, key in attributes.items()]
    return msgspec.defstruct(name, specs, rename=attributes, gc=False)


_Relation = _struct(
    "Relation",
    dict.fromkeys(("type", "target-type", "direction", "begin", "end"), str)
    | {"attributes": list[Raw], "ended": bool}
    | dict.fromkeys(("url", *_TARGETS), _Target),
)


def _as_is(value: Any) -> Any:
    return value


def _name_of(area: _Named | None) -> str | None:
    return area.name if area else None


# Each message field: the dump's keys for it, their type, and how to convert the value.
_Origin = tuple[tuple[str, ...], Any, Callable[[Any], Any]]
_ORIGINS: dict[str, _Origin] = {
    "mb_type": (("primary-type", "type"), str, _as_is),
    "area": (("area",), _Named, _name_of),
    "begin_area": (("begin-area", "begin_area"), _Named, _name_of),
    "end_area": (("end-area", "end_area"), _Named, _name_of),
    "label_code": (("label-code",), int, _as_is),
    "life_span": (("life-span",), LifeSpan, lambda span: span or LifeSpan()),
    "release_group_mbid": (("release-group",), _Target, lambda group: group and group.id),
    **{
        name: ((name.replace("_", "-"),), list[Raw], _as_is)
        for name in ("aliases", "tags", "secondary_types")
    },
}


@cache
def translator(data_type: DataType) -> Callable[[bytes], bytes]:
    """A function from a dump's line to its message; it raises BadMessage."""
    names = [field.name for field in data_type.fields] + ["life_span"] * data_type.has_life_span
    [discogs_field] = [name for name in names if name.startswith("discogs_")]
    discogs_url = re.compile(
        rf"(?:^|[/.])discogs\.com/{discogs_field.split('_')[1]}/([0-9]{{1,18}})(?:[-/?#]|$)", re.IGNORECASE
    )
    origins: dict[str, _Origin] = {"id": (("id",), str, _as_is)}
    origins["name"] = (("title" if data_type.entity.startswith("release") else "name",), str, _as_is)
    for name in names:
        if name != discogs_field:
            origins[name] = _ORIGINS.get(name) or ((name.replace("_", "-"),), str, _as_is)
    kept = {key: kind for keys, kind, _ in origins.values() for key in keys}
    decoder = msgspec.json.Decoder(_struct("Entity", kept | {"relations": GenericAlias(list, _Relation)}))
    getters = [
        (name, [attrgetter(f"_{key.replace('-', '__')}") for key in keys], convert)
        for name, (keys, _, convert) in origins.items()
    ]

    def translate(line: bytes) -> bytes:
        entity = decode(decoder, line)
        message: dict[str, Any] = {"type": "data", "id": None, "sha256": ""}
        for name, getter, convert in getters:
            value = getter[0](entity)
            message[name] = convert(getter[-1](entity) if value is None else value)
        relations, links, discogs_urls = _sort_relations(entity._relations or (), line)
        found = next(filter(None, map(discogs_url.search, discogs_urls)), None)
        message |= {discogs_field: found and int(found[1]), "relations": relations, "external_links": links}
        return msgspec.json.encode(message)

    return translate


def _sort_relations(listed: Any, line: bytes) -> tuple[list[Any], list[Any], list[str]]:
    relations, links, discogs_urls, whole = [], [], [], None
    for at, relation in enumerate(listed):
        target_type = relation._target__type
        if target_type == "url" or (target_type is None and relation._url):
            url = relation._url and relation._url.resource
            if relation._type == "discogs":
                discogs_urls.append(url or "")
            else:
                links.append({"service": relation._type, "url": url})
            continue
        if target_type in _TARGETS:
            target = getattr(relation, f"_{target_type}")
        else:  # rare enough to be worth decoding everything
            whole = whole or decode(ANYTHING, line)["relations"]
            target = _unusual_target(whole[at].get(target_type))
        relations.append(
            {
                "type": relation._type,
                "target_type": target_type,
                "target_mbid": target and target.id,
                "direction": relation._direction,
                "attributes": relation._attributes,
                "begin_date": relation._begin,
                "end_date": relation._end,
                "ended": relation._ended,
            }
        )
    return relations, links, discogs_urls


def _unusual_target(value: object) -> _Target | None:
    try:
        return msgspec.convert(value, _Target | None)
    except msgspec.ValidationError:
        raise BadMessage("expected an object with an id", "relations") from None
