"""Each data type, described once. Decoders, SQL, queues and counters follow from this."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Raw

SCHEMA = "musicbrainz"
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

    @property
    def table(self) -> str:
        return f"{SCHEMA}.{self.name.replace('-', '_')}"

    @property
    def columns(self) -> dict[str, str]:
        """The columns that a message decides, with their SQL types, in the order of `Record.values`."""
        own = {field.column: field.sql_type for field in self.fields if field.has_column}
        life_span = {"begin_date": "text", "end_date": "text", "ended": "boolean"}
        return {"name": "text", **own, **(life_span if self.has_life_span else {})}


ARTISTS = DataType(
    "artists",
    "artist",
    (
        Field("disambiguation"),
        Field("discogs_artist_id", "bigint"),
        Field("sort_name"),
        Field("mb_type"),
        Field("gender"),
        Field("area"),
        Field("begin_area"),
        Field("end_area"),
        Field("aliases", "jsonb"),
        Field("tags", "jsonb"),
    ),
    has_life_span=True,
)
LABELS = DataType(
    "labels",
    "label",
    (
        Field("disambiguation"),
        Field("discogs_label_id", "bigint"),
        Field("mb_type"),
        Field("label_code", "integer"),
        Field("area"),
    ),
    has_life_span=True,
)
RELEASE_GROUPS = DataType(
    "release-groups",
    "release-group",
    (
        Field("disambiguation"),
        Field("discogs_master_id", "bigint"),
        Field("mb_type"),
        Field("secondary_types", "jsonb"),
        Field("first_release_date"),
    ),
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
)

DATA_TYPES = {data_type.name: data_type for data_type in (ARTISTS, LABELS, RELEASE_GROUPS, RELEASES)}
BY_ENTITY = {data_type.entity: data_type for data_type in DATA_TYPES.values()}


def find_data_type(text: str) -> DataType | None:
    """The type that `text` names, singular or plural, however it is typed."""
    name = text.strip().lower().replace("_", "-").replace(" ", "-")
    return DATA_TYPES.get(name) or BY_ENTITY.get(name)
