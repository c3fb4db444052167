"""A round of adopting the original's full tables, which are locked meanwhile."""

from contextlib import closing

from tests.benchmarks.limits import plain_copy
from tests.benchmarks.meter import timed
from tests.support.original import DISCOGS, FIVE, layout
from tests.support.site import Site

_BACK_TO_EARLY = [
    "DELETE FROM musicbrainz.ingest_migrations",
    "DROP TABLE musicbrainz.ingest_imports, musicbrainz.ingest_sightings",
    "DROP INDEX musicbrainz.idx_mb_releases_release_group",
    *(
        f"ALTER TABLE musicbrainz.{table} ALTER discogs_{word}_id TYPE integer"
        for table, word in DISCOGS.items()
    ),
    f"""DELETE FROM musicbrainz.relationships WHERE id = ANY (ARRAY(SELECT unnest((array_agg(id))[2:])
        FROM musicbrainz.relationships GROUP BY {FIVE} HAVING count(*) > 1))""",
    f"ALTER TABLE musicbrainz.relationships DROP CONSTRAINT relationships_natural_key, ADD UNIQUE ({FIVE})",
]


def migrations_round(servers, loads, _options):
    with closing(Site(servers.environment)) as site:
        site.sql("; ".join(layout(early=False)))
        plain_copy(site, loads[0])
        late = timed(site.command, "migrate")
        site.sql("; ".join(_BACK_TO_EARLY))
        return {"late layout": {"seconds": late}, "early layout": {"seconds": timed(site.command, "migrate")}}
