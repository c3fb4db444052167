"""Each data type, described once. Decoders, SQL, queues, grants and counters follow from this."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta, Raw

from db.model import child_tables
from db.model.catalogue import (
    ALIASES,
    BY_ARTIST,
    BY_NAME,
    CREDIT,
    NOTES,
    RATING,
    TAGS,
    ChildTable,
    Columns,
    Index,
    IndexedText,
    Integer,
    Row,
    Shape,
    area_mbid,
    as_given,
    copied,
    date,
    nested,
    text_array,
    texts,
    year,
)
from db.model.envelopes import MBID_PATTERN
from db.model.tables import Table

# What a message may hold for a column of each SQL type.
JSON_TYPES: dict[str, Any] = {
    "text": str,
    "boolean": bool,
    "integer": Integer,
    "bigint": Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)],
    "uuid": Annotated[str, Meta(pattern=rf"\A{MBID_PATTERN}\Z")],
    "jsonb": list[Raw],
}


@dataclass(frozen=True)
class Field:
    """A field of a message."""

    name: str
    sql_type: str = "text"
    has_column: bool = True

    @property
    def column(self) -> str:
        return "type" if self.name == "mb_type" else self.name


class Part(StrEnum):
    """How much of a type is meant. The catalogue includes the core."""

    CORE = "core"
    CATALOGUE = "catalogue"


@dataclass(frozen=True)
class Embedding:
    """Where the lines of another type hold copies of a type's entities: see db/tables/copies.py."""

    host: DataType
    table: ChildTable  # the host's, with a row for each copy
    column: str  # of that table, with the copy's MBID
    entities: Callable[[Any], Iterable[Any]]  # from the host's decoded line


@dataclass(frozen=True)
class DataType:
    name: str
    entity: str
    fields: tuple[Field, ...]
    has_life_span: bool = False
    has_queue: bool = False  # the pipeline publishes it; the other types come only from dump files
    title_key: str = "name"  # where a dump's line has the name
    catalogue_columns: tuple[Columns, ...] = ()
    catalogue_indexes: tuple[Index, ...] = ()
    child_tables: tuple[ChildTable, ...] = ()
    embedding: Embedding | None = None

    @cached_property
    def embedded(self) -> DataType | None:
        """The type of which its lines hold copies."""
        return next(
            (each for each in ALL_TYPES.values() if each.embedding and each.embedding.host is self), None
        )

    @property
    def copied(self) -> DataType | None:
        """The type whose copies its lines make: the embedded one, or its own."""
        return self if self.embedding else self.embedded

    @cached_property
    def columns(self) -> dict[str, str]:
        """The columns that a message decides, with their SQL types, in the order of `Record.values`."""
        own = {field.column: field.sql_type for field in self.fields if field.has_column}
        life_span = {"begin_date": "text", "end_date": "text", "ended": "boolean"}
        return {"name": "text", **own, **(life_span if self.has_life_span else {})}

    @cached_property
    def table(self) -> Table:
        """As a message fills it."""
        own = {"digest": "bigint", "content_digest": "bigint", "mapping": "smallint", "data": "jsonb"}
        if self.embedding:  # there are too many to keep a message for each
            own = {}
        return Table(self.name.replace("-", "_"), {"mbid": "uuid", **self.columns, **own})

    @cached_property
    def table_with_catalogue(self) -> Table:
        """As a dump's line fills it."""
        catalogue = {name: kind for each in self.catalogue_columns for name, kind in each.sql_types.items()}
        own = {"catalogue_digest": "bigint", "catalogue_version": "smallint"}
        if self.embedded:
            own["copies_digest"] = "bigint"
        if self.embedding:
            own = dict.fromkeys(("links_digest", "relationships_digest", "digest"), "bigint")
        return Table(self.table.name, {**self.table.columns, **catalogue, **own})

    def tables(self, *, with_catalogue: bool) -> list[Table]:
        """Those that its records fill, but for the two that all types share."""
        if not with_catalogue:
            return [self.table]
        return [self.table, *self.child_tables, *([self.embedded.table] if self.embedded else [])]

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_any_type, (self.name,)  # its functions cannot travel to another process


class _TextRepresentation(Shape):
    language: str | None = None
    script: str | None = None


class _CoverArt(Shape):
    front: bool | None = None
    back: bool | None = None
    artwork: bool | None = None
    darkened: bool | None = None
    count: int | None = None


class _Coordinates(Shape):
    latitude: float | str | None = None
    longitude: float | str | None = None


def _iso_codes(line: Any) -> Row:
    return (text_array([code for key in _ISO_KEYS for code in getattr(line, key) or ()]),)


_ISO_KEYS = dict.fromkeys(("iso_3166_1_codes", "iso_3166_2_codes", "iso_3166_3_codes"), list[IndexedText])
_COVER_ART = {
    **dict.fromkeys(("has_front_cover", "has_back_cover", "has_artwork", "is_artwork_darkened"), "boolean"),
    "artwork_count": "integer",
}
_DISAMBIGUATION = Field("disambiguation")
_TYPE = Field("mb_type")
_ALIASES = Field("aliases", "jsonb")
_DESCRIBED = (_DISAMBIGUATION, _TYPE, _ALIASES)
_PARTY = (copied("country"), texts("isnis"), texts("ipis"), area_mbid("area"), NOTES, RATING)

ARTISTS = DataType(
    "artists",
    "artist",
    (
        _DISAMBIGUATION,
        Field("discogs_artist_id", "bigint"),
        Field("sort_name"),
        _TYPE,
        Field("gender"),
        Field("area"),
        Field("begin_area"),
        Field("end_area"),
        _ALIASES,
        Field("tags", "jsonb"),
    ),
    has_life_span=True,
    has_queue=True,
    catalogue_columns=(*_PARTY, area_mbid("begin_area"), area_mbid("end_area")),
)
LABELS = DataType(
    "labels",
    "label",
    (
        _DISAMBIGUATION,
        Field("discogs_label_id", "bigint"),
        _TYPE,
        Field("label_code", "integer"),
        Field("area"),
    ),
    has_life_span=True,
    has_queue=True,
    catalogue_columns=(*_PARTY, ALIASES, TAGS),
)
RELEASE_GROUPS = DataType(
    "release-groups",
    "release-group",
    (
        _DISAMBIGUATION,
        Field("discogs_master_id", "bigint"),
        _TYPE,
        Field("secondary_types", "jsonb"),
        Field("first_release_date"),
    ),
    has_queue=True,
    title_key="title",
    catalogue_columns=(CREDIT, year("first_release_date"), ALIASES, TAGS, NOTES, RATING),
    catalogue_indexes=(BY_NAME, BY_ARTIST),
)
RELEASES = DataType(
    "releases",
    "release",
    (
        Field("disambiguation", has_column=False),
        Field("discogs_release_id", "bigint"),
        Field("barcode"),
        Field("status"),
        Field("aliases", "jsonb", has_column=False),
        Field("tags", "jsonb", has_column=False),
        Field("release_group_mbid", "uuid"),
    ),
    has_queue=True,
    title_key="title",
    catalogue_columns=(
        *(CREDIT, ALIASES, TAGS, NOTES),
        copied("disambiguation"),
        date("date"),
        year("date"),
        copied("country"),
        copied("packaging"),
        nested("text_representation", _TextRepresentation, {"language": "text", "script": "text"}),
        copied("asin"),
        nested("cover_art_archive", _CoverArt, _COVER_ART),
    ),
    catalogue_indexes=(BY_NAME, BY_ARTIST, Index("barcode", "USING hash (barcode) WHERE barcode <> ''")),
    child_tables=(
        child_tables.MEDIA,
        child_tables.TRACKS,
        child_tables.RELEASE_LABELS,
        child_tables.RELEASE_EVENTS,
    ),
)
WORKS = DataType(
    "works",
    "work",
    _DESCRIBED,
    title_key="title",
    catalogue_columns=(
        texts("iswcs"),
        texts("languages"),
        copied("language"),
        as_given("attributes"),
        TAGS,
        NOTES,
        RATING,
    ),
    catalogue_indexes=(BY_NAME,),
)
AREAS = DataType(
    "areas",
    "area",
    _DESCRIBED,
    has_life_span=True,
    catalogue_columns=(Columns({"iso_codes": "text[]"}, _ISO_KEYS, _iso_codes), TAGS, NOTES),
)
PLACES = DataType(
    "places",
    "place",
    _DESCRIBED,
    has_life_span=True,
    catalogue_columns=(
        copied("address"),
        area_mbid("area"),
        nested("coordinates", _Coordinates, dict.fromkeys(("latitude", "longitude"), "double precision")),
        *(TAGS, NOTES),
    ),
)
EVENTS = DataType(
    "events",
    "event",
    _DESCRIBED,
    has_life_span=True,
    catalogue_columns=(
        copied("time"),
        copied("cancelled", "boolean"),
        copied("setlist"),
        TAGS,
        NOTES,
        RATING,
    ),
)
SERIES = DataType(
    "series",
    "series",
    _DESCRIBED,
    catalogue_columns=(TAGS, NOTES),
    catalogue_indexes=(BY_NAME,),
    child_tables=(child_tables.SERIES_ITEMS,),
)
INSTRUMENTS = DataType(
    "instruments", "instrument", _DESCRIBED, catalogue_columns=(copied("description"), TAGS, NOTES)
)
RECORDINGS = DataType(
    "recordings",
    "recording",
    (_DISAMBIGUATION,),
    title_key="title",
    embedding=Embedding(RELEASES, child_tables.TRACKS, "recording_mbid", child_tables.recordings_in),
    catalogue_columns=child_tables.RECORDING_COLUMNS,
    catalogue_indexes=(BY_ARTIST, Index("isrcs", "USING gin (isrcs)")),
)

ALL_TYPES = {
    data_type.name: data_type
    for data_type in (
        *(ARTISTS, LABELS, RELEASE_GROUPS, RELEASES),
        *(WORKS, AREAS, PLACES, EVENTS, SERIES, INSTRUMENTS, RECORDINGS),
    )
}
QUEUE_TYPES = {name: data_type for name, data_type in ALL_TYPES.items() if data_type.has_queue}
BY_ENTITY = {data_type.entity: data_type for data_type in ALL_TYPES.values()}


def possible_types(*, with_catalogue: bool) -> dict[str, DataType]:
    return ALL_TYPES if with_catalogue else QUEUE_TYPES


def find_any_type(text: str) -> DataType | None:
    """The type that `text` names, singular or plural, however it is typed."""
    name = text.strip().lower().replace("_", "-").replace(" ", "-")
    return ALL_TYPES.get(name) or BY_ENTITY.get(name)


def find_queue_type(text: str) -> DataType | None:
    data_type = find_any_type(text)
    return data_type if data_type and data_type.has_queue else None
