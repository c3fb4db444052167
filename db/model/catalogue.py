"""The parts that the catalogue is described with: how a dump's line becomes columns and child rows."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from db.model.digests import encode_canonically
from db.model.envelopes import BadMessage, is_mbid
from db.model.tables import Table

# Raise this when the catalogue's mapping changes: `sync` then reads each dump again.
CATALOGUE_VERSION = 2

Row = tuple[Any, ...]
# A first load merges and indexes rows last, so what PostgreSQL would refuse then is refused beforehand.
IndexedText = Annotated[str, Meta(max_length=600)]
Integer = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
# The keys of a line that something needs, with their types. A key's hyphens are written as underscores.
Reads = Mapping[str, Any]

_YEAR = re.compile(r"-?[0-9]{1,9}(?![^-])")


@dataclass(frozen=True, eq=False)
class Columns:
    """One or more columns that are made from the same keys of a line."""

    sql_types: dict[str, str]  # by the columns' names
    reads: Reads
    values: Callable[[Any], Row]  # from the decoded line


@dataclass(frozen=True)
class Index:
    """One that a first load builds last."""

    name: str  # unique within its table
    definition: str  # what follows the table's name in CREATE INDEX


# A hash index takes a text of any length.
BY_NAME = Index("name", "USING hash (name)")
BY_ARTIST = Index("artists", "USING gin (artist_mbids)")


@dataclass(frozen=True, eq=False)
class ChildTable(Table):
    """Its first column is the MBID of the entity that the rows belong to."""

    reads: Reads
    rows: Callable[[str, Any], Iterable[Row]]  # from that MBID and the decoded line

    indexes: tuple[Index, ...] = ()  # beside the one on its first column

    @property
    def owner_column(self) -> str:
        return next(iter(self.columns))


class Shape(Struct, gc=False, rename="kebab", omit_defaults=True):
    """A part of a line. It declares only what we store, so the rest is never decoded."""


def shape_of(reads: Iterable[Reads], spellings: Mapping[str, str] | None = None) -> type[Shape]:
    """With all of these keys, each of which may be absent."""
    kinds = {name: kind for each in reads for name, kind in each.items()}
    fields = [
        (name, kind | None, msgspec.field(default=None, name=(spellings or {}).get(name)))
        for name, kind in kinds.items()
    ]
    shape = msgspec.defstruct("Line", fields, bases=(Shape,))
    assert issubclass(shape, Shape)
    return shape


class Reference(Struct, gc=False, frozen=True):
    id: str | None = None


class Area(Shape):
    id: str | None = None
    name: str | None = None


class CreditedArtist(Struct, gc=False, frozen=True):
    name: str | None = None
    joinphrase: str | None = None
    artist: Reference | None = None


class _Genre(Shape):
    name: str
    count: int | None = None


class _Rating(Shape):
    value: Annotated[float, Meta(ge=0, le=100)] | None = None
    votes_count: Integer | None = None


Credit = tuple[CreditedArtist, ...]


def text_array(texts: Iterable[str] | None) -> str:
    """A PostgreSQL array literal, which costs a fraction of psycopg's adapter for lists."""
    if not texts:
        return "{}"
    escaped = [text.replace("\\", "\\\\").replace('"', '\\"') for text in texts]
    return '{"' + '","'.join(escaped) + '"}'


def json_text(items: list[Any] | None) -> str:
    return encode_canonically(items).decode() if items else "[]"


def year_of(date: str | None) -> int | None:
    found = _YEAR.match(date or "")
    return int(found[0]) if found else None


@lru_cache(64)  # most tracks and recordings have the credit of the one before
def credit_values(credit: Credit | None) -> tuple[str | None, str, str | None]:
    """The credit as it is printed, its artists' MBIDs, and its parts unless it has only a plain one."""
    if not credit:
        return None, "{}", "[]"
    text = "".join([(part.name or "") + (part.joinphrase or "") for part in credit])
    mbids = [part.artist.id if part.artist else None for part in credit]
    known = [mbid for mbid in mbids if mbid]
    if not all(map(is_mbid, known)):
        raise BadMessage("not a valid MBID", "artist-credit")
    parts = None
    if len(credit) > 1 or credit[0].joinphrase:
        parts = json_text(
            [
                {"mbid": mbid and mbid.lower(), "name": part.name, "joinphrase": part.joinphrase or ""}
                for mbid, part in zip(mbids, credit, strict=True)
            ]
        )
    return text, "{" + ",".join(known) + "}", parts


def copied(name: str, sql_type: str = "text", key: str = "") -> Columns:
    key = key or name
    python_type = {"text": str, "integer": Integer, "boolean": bool}[sql_type]
    return Columns({name: sql_type}, {key: python_type}, lambda line: (getattr(line, key),))


def date(name: str) -> Columns:
    """A dump spells an unknown date as an empty text."""
    return Columns({name: "text"}, {name: str}, lambda line: (getattr(line, name) or None,))


def year(key: str) -> Columns:
    return Columns({"year": "integer"}, {key: str}, lambda line: (year_of(getattr(line, key)),))


def as_given(name: str) -> Columns:
    return Columns({name: "jsonb"}, {name: list[Any]}, lambda line: (json_text(getattr(line, name)),))


def texts(name: str) -> Columns:
    reads = {name: list[IndexedText]}
    return Columns({name: "text[]"}, reads, lambda line: (text_array(getattr(line, name)),))


def nested(key: str, shape: type[Shape], sql_types: dict[str, str]) -> Columns:
    """A column for each field of the object under `key`, in their order."""
    nothing = (None,) * len(sql_types)

    def values(line: Any) -> Row:
        inner = getattr(line, key)
        return msgspec.structs.astuple(inner) if inner else nothing

    return Columns(sql_types, {key: shape}, values)


def area_keys(key: str) -> list[str]:
    """Dumps before 2024 spell two keys with an underscore as well."""
    return [key, f"old_{key}"] if f"old_{key}" in OLD_SPELLINGS else [key]


def area_mbid(key: str) -> Columns:
    keys = area_keys(key)

    def values(line: Any) -> Row:
        area = getattr(line, keys[0]) or getattr(line, keys[-1])
        return (area and area.id,)

    return Columns({f"{key}_mbid": "uuid"}, dict.fromkeys(keys, Area), values)


def _notes(line: Any) -> Row:
    if not line.genres:
        return "{}", line.annotation
    ranked = sorted(line.genres, key=lambda genre: (-(genre.count or 0), genre.name))
    return text_array([genre.name for genre in ranked]), line.annotation


def _rating(line: Any) -> Row:
    rating = line.rating
    if rating is None:
        return None, None
    has_value = rating.value is not None and rating.votes_count != 0
    return round(rating.value, 9) if has_value else None, rating.votes_count


OLD_SPELLINGS = {"old_begin_area": "begin_area", "old_end_area": "end_area"}
ALIASES = as_given("aliases")
TAGS = as_given("tags")
NOTES = Columns(
    {"genres": "text[]", "annotation": "text"}, {"genres": list[_Genre], "annotation": str}, _notes
)
RATING = Columns({"rating": "real", "rating_votes": "integer"}, {"rating": _Rating}, _rating)
CREDIT = Columns(
    {"artist_credit": "text", "artist_mbids": "uuid[]", "artist_credit_parts": "jsonb"},
    {"artist_credit": Credit},
    lambda line: credit_values(line.artist_credit),
)
