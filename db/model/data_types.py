"""Each data type, described once. Decoders, SQL, queues, grants and counters follow from this."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from db.model import child_tables
from db.model.catalogue import (
    BY_ARTIST,
    BY_NAME,
    CREDIT,
    GENRES,
    Area,
    ChildTable,
    Column,
    Index,
    Shape,
    copied,
    date,
    nested,
    texts,
)
from db.model.tables import Table

MBID_PATTERN = "[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[0-9a-fA-F]{4}-[0-9a-fA-F]{4}-[0-9a-fA-F]{12}"

# What a message may hold for a column of each SQL type.
JSON_TYPES: dict[str, Any] = {
    "text": str,
    "boolean": bool,
    "integer": Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)],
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


@dataclass(frozen=True)
class DataType:
    name: str
    entity: str
    fields: tuple[Field, ...]
    has_life_span: bool = False
    has_queue: bool = False  # the pipeline publishes it; the other types come only from dump files
    title_key: str = "name"  # where a dump's line has the name
    table_name: str = ""  # if it is not the type's name
    catalogue_columns: tuple[Column, ...] = ()
    catalogue_indexes: tuple[Index, ...] = ()
    child_tables: tuple[ChildTable, ...] = ()
    embedded_in: "DataType | None" = None  # one that is inside such an entity has no line of its own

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
        return Table(self.table_name or self.name.replace("-", "_"), {"mbid": "uuid", **self.columns, **own})

    @cached_property
    def table_with_catalogue(self) -> Table:
        """As a dump's line fills it."""
        catalogue = {column.name: column.sql_type for column in self.catalogue_columns}
        return Table(self.table.name, {**self.table.columns, **catalogue, "catalogue_digest": "bigint"})

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_any_type, (self.name,)  # its functions cannot travel to another process


class _TextRepresentation(Shape):
    language: str | None = None
    script: str | None = None


class _CoverArt(Shape):
    front: bool | None = None


class _Coordinates(Shape):
    latitude: float | str | None = None
    longitude: float | str | None = None


def _aliases_as_json(line: Any) -> str:
    return msgspec.json.encode(line.aliases or [], order="sorted").decode()


_DISAMBIGUATION = Field("disambiguation")
_TYPE = Field("mb_type")
_ALIASES = Field("aliases", "jsonb")
_DESCRIBED = (_DISAMBIGUATION, _TYPE, _ALIASES)
_PARTY = (copied("country"), GENRES, texts("isnis"), texts("ipis"))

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
    catalogue_columns=_PARTY,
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
    catalogue_columns=(*_PARTY, Column("aliases", "jsonb", {"aliases": list[Any]}, _aliases_as_json)),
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
    catalogue_columns=(*CREDIT, GENRES),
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
        *CREDIT,
        GENRES,
        copied("disambiguation"),
        date("date"),
        copied("country"),
        copied("packaging"),
        nested("language", "text", "text_representation", _TextRepresentation),
        nested("script", "text", "text_representation", _TextRepresentation),
        copied("asin"),
        nested("has_front_cover", "boolean", "cover_art_archive", _CoverArt, "front"),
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
    catalogue_columns=(texts("iswcs"), texts("languages")),
    catalogue_indexes=(BY_NAME,),
)
AREAS = DataType(
    "areas",
    "area",
    _DESCRIBED,
    has_life_span=True,
    catalogue_columns=(texts("iso_codes", "iso_3166_1_codes", "iso_3166_2_codes", "iso_3166_3_codes"),),
)
PLACES = DataType(
    "places",
    "place",
    _DESCRIBED,
    has_life_span=True,
    catalogue_columns=(
        copied("address"),
        nested("area_mbid", "uuid", "area", Area, "id"),
        nested("latitude", "double precision", "coordinates", _Coordinates),
        nested("longitude", "double precision", "coordinates", _Coordinates),
    ),
)
EVENTS = DataType(
    "events",
    "event",
    _DESCRIBED,
    has_life_span=True,
    catalogue_columns=(copied("time"), copied("cancelled", "boolean"), copied("setlist")),
)
SERIES = DataType(
    "series", "series", _DESCRIBED, catalogue_indexes=(BY_NAME,), child_tables=(child_tables.SERIES_ITEMS,)
)
INSTRUMENTS = DataType("instruments", "instrument", _DESCRIBED, catalogue_columns=(copied("description"),))
# Those with a line of their own. The view `recordings` adds the ones that are on tracks.
RECORDINGS = DataType(
    "recordings",
    "recording",
    (_DISAMBIGUATION,),
    title_key="title",
    table_name="recording_lines",
    embedded_in=RELEASES,
    catalogue_columns=(
        copied("length_ms", "integer", "length"),
        copied("video", "boolean"),
        *CREDIT,
        texts("isrcs"),
        date("first_release_date"),
    ),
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
