"""The original's two layouts, and the pipeline's schema job, from their descriptions."""

_COMMON = "mbid uuid PRIMARY KEY, name text NOT NULL, data jsonb,"
_COMMON += " created_at timestamptz DEFAULT now(), updated_at timestamptz DEFAULT now()"
_SPAN = "begin_date text, end_date text, ended boolean DEFAULT false"
_CHILD = "id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, created_at timestamptz DEFAULT now()"
FIVE = "source_mbid, target_mbid, source_entity_type, target_entity_type, relationship_type"
DISCOGS = {"artists": "artist", "labels": "label", "release_groups": "master", "releases": "release"}
_OWN = {
    "artists": f"sort_name text, type text, gender text, {_SPAN}, area text, begin_area text, end_area text,"
    " disambiguation text, aliases jsonb, tags jsonb",
    "labels": f"type text, label_code integer, {_SPAN}, area text, disambiguation text",
    "release_groups": "type text, secondary_types jsonb, first_release_date text, disambiguation text",
    "releases": "barcode text, status text, release_group_mbid uuid",
}
_INDEXES = {
    "artists_name": "artists (name)",
    "labels_name": "labels (name)",
    "rels_source": "relationships (source_mbid)",
    "rels_target": "relationships (target_mbid)",
    "rels_type": "relationships (relationship_type)",
    "links_mbid": "external_links (mbid)",
    "links_service": "external_links (service_name)",
} | {
    f"{table}_discogs_id": f"{table} (discogs_{word}_id) WHERE discogs_{word}_id IS NOT NULL"
    for table, word in DISCOGS.items()
}


def layout(*, early):
    eight = f"{FIVE}, begin_date, end_date, attributes"
    key = f"CONSTRAINT relationships_natural_key UNIQUE NULLS NOT DISTINCT ({eight})"
    tables = {
        table: f"{_COMMON}, {_OWN[table]}, discogs_{word}_id {'integer' if early else 'bigint'}"
        for table, word in DISCOGS.items()
    }
    tables["relationships"] = f"""{_CHILD}, source_mbid uuid NOT NULL, target_mbid uuid NOT NULL,
        source_entity_type text NOT NULL, target_entity_type text NOT NULL, relationship_type text NOT NULL,
        {_SPAN}, attributes jsonb, {f"UNIQUE ({FIVE})" if early else key}"""
    tables["external_links"] = f"""{_CHILD}, mbid uuid NOT NULL, entity_type text NOT NULL,
        service_name text NOT NULL, url text NOT NULL, UNIQUE (mbid, entity_type, service_name, url)"""
    return [
        "CREATE SCHEMA IF NOT EXISTS musicbrainz",
        *(f"CREATE TABLE IF NOT EXISTS musicbrainz.{name} ({columns})" for name, columns in tables.items()),
        *(f"CREATE INDEX IF NOT EXISTS idx_mb_{name} ON musicbrainz.{on}" for name, on in _INDEXES.items()),
    ]


SCHEMA_JOB = [
    *layout(early=False),
    *(
        f"ALTER TABLE musicbrainz.{t} ALTER COLUMN discogs_{word}_id TYPE BIGINT"
        for t, word in DISCOGS.items()
    ),
]
