"""A round of adopting the original's full tables, which are locked meanwhile."""

from contextlib import closing

from db import schema
from db.model.tables import BOOKKEEPING
from tests.benchmarks.limits import plain_copy
from tests.benchmarks.messages import queue_loads
from tests.benchmarks.meter import timed
from tests.support.original import DISCOGS, FIVE, layout
from tests.support.site import Site

_BACK_TO_EARLY = [
    "DELETE FROM musicbrainz.ingest_migrations",
    f"DROP TABLE {', '.join(BOOKKEEPING)}",
    "DROP FUNCTION musicbrainz.ingest_distrust_row CASCADE",
    "DROP INDEX musicbrainz.idx_mb_releases_release_group",
    *(
        f"ALTER TABLE musicbrainz.{table} ALTER discogs_{word}_id TYPE integer"
        for table, word in DISCOGS.items()
    ),
    f"""DELETE FROM musicbrainz.relationships WHERE id = ANY (ARRAY(SELECT unnest((array_agg(id))[2:])
        FROM musicbrainz.relationships GROUP BY {FIVE} HAVING count(*) > 1))""",
    f"ALTER TABLE musicbrainz.relationships DROP CONSTRAINT relationships_natural_key, ADD UNIQUE ({FIVE})",
]


def migrations_round(servers, options):
    with closing(Site(servers.environment)) as site:
        site.sql("; ".join(layout(early=False)))
        plain_copy(site, queue_loads(options)[0])
        late = timed(site.command, "migrate")
        site.sql("; ".join(_BACK_TO_EARLY))
        early = timed(site.command, "migrate")
        site.sql("; ".join(_BACK_TO_EARLY[:3]))
        site.sql("; ".join(f"ALTER TABLE musicbrainz.{table} DROP content_digest" for table in DISCOGS))
        site.sql("ALTER TABLE musicbrainz.relationships DROP source_listing, DROP target_listing")
        for number, migration in enumerate(schema.CORE.migrations[:2], 1):
            site.sql(migration.read_text(encoding="utf-8"))
            site.sql("INSERT INTO musicbrainz.ingest_migrations VALUES (%s, %s)", [number, migration.name])
        times = {
            "late layout": late,
            "early layout": early,
            "schema version 2": timed(site.command, "migrate"),
            "adding the catalogue": timed(site.command, "migrate", "--catalogue"),
        }
        return {case: {"seconds": seconds} for case, seconds in times.items()}
