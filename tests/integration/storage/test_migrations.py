import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from db import schema
from db.errors import IncompatibleDatabase
from tests.support import original
from tests.support.messages import link, mbid, record, relation

INDEXES = "SELECT indexname FROM pg_indexes WHERE schemaname = 'musicbrainz'"


@pytest.mark.parametrize("early", [True, False], ids=["early", "late"])
def test_the_originals_layouts_are_adopted_with_their_rows(unmigrated, early):
    site, message = unmigrated.site, record(1, external_links=[link("kept")])
    site.sql("; ".join(original.layout(early=early)))
    site.sql(
        "INSERT INTO musicbrainz.artists (mbid, name, data, updated_at)"
        " VALUES (%s, 'Name 1', %s, '2020-01-01')",
        [mbid(1), json.dumps(message)],
    )
    site.sql(
        f"""
        INSERT INTO musicbrainz.external_links (mbid, entity_type, service_name, url)
        VALUES ('{mbid(1)}', 'artist', 'wikidata', 'kept'), ('{mbid(1)}', 'artist', 'wikidata', 'stale');
        INSERT INTO musicbrainz.relationships
            (source_mbid, target_mbid, source_entity_type, target_entity_type, relationship_type)
        VALUES ('{mbid(1)}', '{mbid(2)}', 'artist', 'artist', 'stale')
        """
    )
    theirs = {name for (name,) in site.sql(INDEXES) if name.startswith("idx_")}

    schema.migrate(unmigrated.database)

    assert [site.count(table) for table in ("artists", "external_links", "relationships")] == [1, 2, 1]
    assert theirs <= {name for (name,) in site.sql(INDEXES)}
    stints = [relation(3, begin_date="1990"), relation(3, begin_date="2000")]
    counts = unmigrated.write("artists", [message, record(2, discogs_artist_id=2**40, relations=stints)])
    assert (counts.inserted, counts.unchanged) == (1, 1)
    assert not site.differences()
    assert site.value("SELECT min(updated_at) = '2020-01-01' FROM musicbrainz.artists")


def test_the_pipelines_schema_job_succeeds_on_our_tables_and_duplicates_no_index(storage):
    storage.site.command("migrate", "--catalogue")
    for statement in original.SCHEMA_JOB:
        storage.site.sql(statement)
    definitions = storage.site.sql(
        "SELECT split_part(indexdef, ' ON ', 2) FROM pg_indexes WHERE schemaname = 'musicbrainz'"
    )
    assert len(definitions) == len(set(definitions))


def test_instances_that_start_together_apply_each_migration_once(site):
    with ThreadPoolExecutor(6) as threads:
        databases = [site.database() for _ in range(6)]
        applied = list(
            threads.map(
                lambda database: schema.bring_up_to_date(database, print, with_catalogue=False), databases
            )
        )
    assert sorted(map(len, applied)) == [0] * 5 + [schema.CORE.latest_version]


def test_with_nothing_to_do_no_table_is_locked(storage):
    with storage.site.locked("artists, musicbrainz.relationships, musicbrainz.external_links"):
        assert schema.migrate(storage.database) == []


def test_a_newer_schema_is_refused(storage):
    storage.site.sql("INSERT INTO musicbrainz.ingest_migrations VALUES (99, 'future')")
    with pytest.raises(IncompatibleDatabase, match="version 99, newer"):
        schema.migrate(storage.database)
