"""The parts that the catalogue is described with: how a dump's line becomes columns and child rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct

from db.model.tables import Table

Row = tuple[Any, ...]
# An index may be built after its rows are stored, so what it could not hold is refused beforehand.
IndexedText = Annotated[str, Meta(max_length=600)]
# The keys of a line that something needs, with their types. A key's hyphens are written as underscores.
Reads = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    sql_type: str
    reads: Reads
    value: Callable[[Any], Any]  # from the decoded line


@dataclass(frozen=True)
class Index:
    """One that only readers need, so a first load builds it last."""

    name: str  # unique within its table
    definition: str  # what follows the table's name in CREATE INDEX


# A hash index takes a name of any length.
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


class Shape(Struct, gc=False, rename="kebab"):
    """A part of a line. It declares only what we store, so the rest is never decoded."""


class Reference(Shape):
    id: str | None = None


class Area(Shape):
    id: str | None = None
    name: str | None = None


class CreditedArtist(Shape):
    name: str | None = None
    joinphrase: str | None = None
    artist: Reference | None = None


class Genre(Shape):
    name: str
    count: int | None = None


Credit = list[CreditedArtist]


def text_array(texts: Iterable[str] | None) -> str:
    """A PostgreSQL array literal, which costs a fraction of psycopg's adapter for lists."""
    if not texts:
        return "{}"
    escaped = (text.replace("\\", "\\\\").replace('"', '\\"') for text in texts)
    return '{"' + '","'.join(escaped) + '"}'


def credit_values(credit: Credit | None) -> tuple[str | None, str]:
    """The credit as it is printed, and its artists' MBIDs as an array literal."""
    if not credit:
        return None, "{}"
    text = "".join([(part.name or "") + (part.joinphrase or "") for part in credit])
    mbids = ",".join([part.artist.id for part in credit if part.artist and part.artist.id])
    return text, f"{{{mbids}}}"


def copied(name: str, sql_type: str = "text", key: str = "") -> Column:
    python_type = {"text": str, "integer": int, "boolean": bool}[sql_type]
    return Column(name, sql_type, {key or name: python_type}, attrgetter(key or name))


def date(name: str) -> Column:
    """A dump spells an unknown date as an empty text."""
    return Column(name, "text", {name: str}, lambda line: getattr(line, name) or None)


def texts(name: str, *keys: str) -> Column:
    """The lists under these keys, one after another."""
    keys = keys or (name,)

    def value(line: Any) -> str:
        return text_array([text for key in keys for text in getattr(line, key) or ()])

    return Column(name, "text[]", dict.fromkeys(keys, list[IndexedText]), value)


def nested(name: str, sql_type: str, key: str, shape: type[Shape], inner: str = "") -> Column:
    """A field of the object under `key`."""

    def value(line: Any) -> Any:
        return getattr(getattr(line, key), inner or name, None)

    return Column(name, sql_type, {key: shape}, value)


def _genres(line: Any) -> str:
    ranked = sorted(line.genres or (), key=lambda genre: (-(genre.count or 0), genre.name))
    return text_array([genre.name for genre in ranked])


def _credit_columns() -> Iterator[Column]:
    reads = {"artist_credit": Credit}
    yield Column("artist_credit", "text", reads, lambda line: credit_values(line.artist_credit)[0])
    yield Column("artist_mbids", "uuid[]", reads, lambda line: credit_values(line.artist_credit)[1])


GENRES = Column("genres", "text[]", {"genres": list[Genre]}, _genres)
CREDIT = tuple(_credit_columns())
