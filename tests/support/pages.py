"""What the tables say about each MBID, as a cache would keep it, to hold `changes` against."""

from collections import defaultdict

from tests.support.catalogue_model import TABLES

_OURS = (
    "'{id,created_at,digest,content_digest,catalogue_digest,copies_digest,catalogue_version,mapping,has_line"
)
_OURS += ",links_digest,relationships_digest,source_listing,target_listing}'::text[]"
_ABOUT = {
    **dict.fromkeys((*TABLES.values(), "recordings", "external_links"), ("mbid",)),
    **dict.fromkeys(("media", "tracks", "release_labels", "release_events"), ("release_mbid",)),
    "series_items": ("series_mbid",),
    "relationships": ("source_mbid", "target_mbid"),
}


def pages(site):
    found = defaultdict(set)
    with site.connect() as connection:
        for table, columns in _ABOUT.items():
            for column in columns:
                query = (
                    f"SELECT {column}::text, (to_jsonb(row) - {_OURS})::text FROM musicbrainz.{table} AS row"
                )
                for mbid, text in connection.execute(query):
                    found[mbid].add((table, text))
    return found


def stale_since(site, earlier):
    now = pages(site)
    return {mbid for mbid in earlier.keys() | now.keys() if earlier[mbid] != now[mbid]}


def take_changes(site):
    """Each MBID's entries since the last call."""
    found = defaultdict(list)
    for _, mbid, change in sorted(
        site.sql("DELETE FROM musicbrainz.changes RETURNING id, mbid::text, change")
    ):
        found[mbid].append(change)
    return found
