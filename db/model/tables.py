"""The tables that all data types share."""

from dataclasses import dataclass

import msgspec

SCHEMA = "musicbrainz"
# Rows on their way to a table: a JSON array a line.
encode_rows = msgspec.json.Encoder().encode_lines


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: dict[str, str]  # those that we write, with their SQL types

    def __str__(self) -> str:
        return f"{SCHEMA}.{self.name}"


LINKS = Table(
    "external_links", {"mbid": "uuid", "entity_type": "text", "service_name": "text", "url": "text"}
)
RELATIONSHIP_KEY = {
    "source_mbid": "uuid",
    "target_mbid": "uuid",
    "source_entity_type": "text",
    "target_entity_type": "text",
    "relationship_type": "text",
    "begin_date": "text",
    "end_date": "text",
    "attributes": "jsonb",
}
RELATIONSHIPS = Table(
    "relationships",
    {**RELATIONSHIP_KEY, "source_listing": "smallint", "target_listing": "smallint", "ended": "boolean"},
)

CHANGES = f"{SCHEMA}.changes"
MIRROR_STATUS = f"{SCHEMA}.mirror_status"
TYPES = f"{SCHEMA}.ingest_types"
IMPORTS = f"{SCHEMA}.ingest_imports"
SIGHTINGS = f"{SCHEMA}.ingest_sightings"
HOURLY = f"{SCHEMA}.ingest_hourly"
HELD = f"{SCHEMA}.ingest_held"
DAMAGE = f"{SCHEMA}.ingest_damage"
RUNS = f"{SCHEMA}.ingest_runs"
BOOKKEEPING = (CHANGES, TYPES, IMPORTS, SIGHTINGS, HOURLY, HELD, DAMAGE, RUNS)
# These come with the catalogue.
COPY_RUNS = f"{SCHEMA}.ingest_copy_runs"
RIVALS = f"{SCHEMA}.ingest_rivals"
LOOSE = f"{SCHEMA}.ingest_loose"
EXTRAS = f"{SCHEMA}.ingest_extras"
REDIRECTS = Table("redirects", {"mbid": "uuid", "entity_type": "text", "new_mbid": "uuid"})
