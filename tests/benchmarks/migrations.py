"""A round of adopting the original's full tables, which are locked meanwhile."""

from contextlib import closing

from db import schema
from tests.benchmarks.limits import plain_copy
from tests.benchmarks.messages import queue_loads
from tests.benchmarks.meter import timed
from tests.support.original import DISCOGS, FIVE, layout
from tests.support.site import Site

_BACK_TO_EARLY = [
    *(
        f"ALTER TABLE musicbrainz.{table} ALTER discogs_{word}_id TYPE integer"
        for table, word in DISCOGS.items()
    ),
    f"""DELETE FROM musicbrainz.relationships WHERE id = ANY (ARRAY(SELECT unnest((array_agg(id))[2:])
        FROM musicbrainz.relationships GROUP BY {FIVE} HAVING count(*) > 1))""",
    f"ALTER TABLE musicbrainz.relationships DROP CONSTRAINT relationships_natural_key, ADD UNIQUE ({FIVE})",
]


def _up_to_version_2():
    applied = "musicbrainz.ingest_migrations"
    statements = [f"CREATE TABLE {applied} (version integer PRIMARY KEY, name text, applied_at timestamptz)"]
    for number, migration in enumerate(schema.CORE.migrations[:2], 1):
        statements.append(migration.read_text(encoding="utf-8"))
        statements.append(f"INSERT INTO {applied} VALUES ({number}, '{migration.name}')")
    return statements


def migrations_round(servers, options):
    """Each case has a database of its own, so that no migration has to be undone."""
    cases = {"late layout": [], "early layout": _BACK_TO_EARLY, "schema version 2": _up_to_version_2()}
    figures = {}
    for case, statements in cases.items():
        with closing(Site(servers.environment)) as site:
            site.sql("; ".join(layout(early=False)))
            plain_copy(site, queue_loads(options)[0])
            for statement in statements:
                site.sql(statement)
            figures[case] = {"seconds": timed(site.command, "migrate")}
            if case == "schema version 2":
                figures["adding the catalogue"] = {"seconds": timed(site.command, "migrate", "--catalogue")}
    return figures
