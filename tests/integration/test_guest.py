"""On a server that has other users, we never hang and never hold anyone up."""

import shutil
from contextlib import closing
from itertools import pairwise

import pytest
from psycopg.conninfo import make_conninfo

from procs.runtime.database import connection_parameters
from tests.support.catalogue_model import CatalogueModel
from tests.support.dump_server import TOKEN
from tests.support.dumps import archive, lines_of, write_dump
from tests.support.messages import mbid, record, records
from tests.support.mirror import FIRST, LABELS, SECOND, release, release_hourly, sync
from tests.support.pgbouncer import pgbouncer
from tests.support.service import Client
from tests.support.site import BIN, Site
from tests.support.waiting import eventually, throughout

OURS = "pg_stat_activity WHERE datname = current_database() AND application_name = 'brainztableinator'"


def add_role(site, options=""):
    """The documented one, which owns nothing. From then on the site's commands use it."""
    site.command("migrate", "--catalogue")
    site.sql(
        f"""
        CREATE ROLE {site.name} LOGIN PASSWORD '{site.settings.postgres_password}' {options};
        GRANT USAGE ON SCHEMA musicbrainz TO {site.name};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA musicbrainz TO {site.name}
        """
    )
    site.environment["POSTGRES_USERNAME"] = site.name


def assert_holds(site, edition):
    model = CatalogueModel()
    model.read_edition(edition)
    with site.connect() as connection:
        assert not model.differences(connection)


def test_a_sync_in_mid_download_holds_nothing_that_vacuum_full_waits_for(private_site, server):
    site = private_site
    site.environment |= server.environment
    write_dump(server.full / FIRST, {"labels": records(3000), "artists": records(1)}, block_size=5000)
    (server.full / "LATEST").write_text(FIRST)
    server.mishaps = {"label.tar.xz": ["stall"]}
    site.command("migrate")
    syncing = site.launch("sync", "--type", "labels,artists", DOWNLOAD_TIMEOUT=60)
    eventually(
        lambda: site.sql("SELECT 1 FROM musicbrainz.ingest_types WHERE data_type = 'labels' AND holder > ''")
    )
    with site.connect() as connection:
        connection.execute("SET statement_timeout = '20s'")
        connection.execute("VACUUM FULL")
    throughout(
        lambda: not site.sql(f"SELECT 1 FROM {OURS} AND xact_start < now() - interval '3 s'"), seconds=1
    )
    assert syncing.poll() is None


def test_a_subscriber_to_all_tables_ends_with_the_same_rows(private_site, servers, editions):
    site = private_site
    site.command("migrate", "--catalogue")
    site.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    site.sql(f"SELECT pg_create_logical_replication_slot('{site.name}', 'pgoutput')")
    listed = "SELECT tablename FROM pg_tables WHERE schemaname = 'musicbrainz' AND tablename !~ 'migrations'"
    tables = [name for (name,) in site.sql(listed)]

    def contents(place):
        digest = "SELECT count(*), sum(hashtext(each_row::text)) FROM musicbrainz.{} AS each_row"
        return {table: place.sql(digest.format(table)) for table in tables}

    with closing(Site(servers.environment)) as copy:
        copy.command("migrate", "--catalogue")
        copy.sql(
            f"CREATE SUBSCRIPTION copy CONNECTION '{make_conninfo(**connection_parameters(site.settings))}'"
            f" PUBLICATION everything WITH (create_slot = false, slot_name = {site.name}, copy_data = false)"
        )
        try:
            site.command("load", editions[0])
            site.command("load", editions[2], "--prune")
            service = site.start(DATA_TYPES="labels")
            site.publish_dump({"labels": records(3)})
            service.wait_until("labels", inserted=3, progress_text="update done")
            site.command("check")
            assert site.count("changes") and site.count("tracks")
            eventually(lambda: contents(copy) == contents(site))
        finally:
            copy.sql("DROP SUBSCRIPTION copy")

    site.sql("ALTER TABLE musicbrainz.tracks REPLICA IDENTITY NOTHING")
    assert "musicbrainz.tracks are published" in site.command("check", status=1).stdout
    assert (
        "replica identity"
        in site.command("load", editions[2], "--rewrite", "--type", "release", status=1).stderr
    )


def test_a_migration_that_waits_for_a_reader_names_it(site):
    site.command("migrate")
    with site.connect() as reader, reader.transaction():
        reader.execute("SELECT FROM musicbrainz.releases")
        loading = site.launch("load", write_dump(site.folder / "dump", {"labels": records(1)}))
        assert any(f"see pid {reader.info.backend_pid}" in line for line in loading.stdout)
    assert loading.wait(30) == 0


def test_a_role_that_owns_nothing_analyzes_and_is_told_of_a_missing_index(private_site, editions):
    site = private_site
    add_role(site)
    site.command("load", editions[0], "--type", "releases")
    assert site.value("SELECT count(*) FROM pg_stats WHERE tablename = 'tracks'")
    site.sql("DROP INDEX musicbrainz.catalogue_tracks_mbid")
    report = site.command("load", editions[2], "--type", "releases", status=1).stderr
    assert ("catalogue_tracks_mbid is missing" in report, site.count("changes")) == (True, 0)


@pytest.mark.parametrize(
    ("trouble", "cure"),
    [
        ("REVOKE INSERT ON musicbrainz.labels FROM {role}", "the role needs"),
        ("REVOKE ALL ON musicbrainz.ingest_types FROM {role}", "the role needs"),
        ("REVOKE UPDATE ON musicbrainz.ingest_imports FROM {role}", "the role needs"),
        ("ALTER TABLE musicbrainz.labels ADD CHECK (false)", "mend the database"),
        ("ALTER TABLE musicbrainz.labels RENAME TO gone", "a table is missing"),
        ("ALTER ROLE {role} SET default_transaction_read_only = on", "default_transaction_read_only"),
        ("ALTER ROLE {role} CONNECTION LIMIT 2", "CONNECTION LIMIT"),
    ],
)
def test_what_only_a_person_can_mend_ends_a_one_off_command(private_site, server, trouble, cure):
    site = private_site
    site.environment |= server.environment
    add_role(site)
    release(server, FIRST, records(3))
    site.sql(trouble.format(role=site.name))
    assert cure in site.command("load", server.full / FIRST, status=1).stderr
    assert cure in site.command("sync", *LABELS, status=1).stderr


def test_watch_holds_on_and_is_unhealthy_until_a_person_has_mended_it(private_site, server):
    site = private_site
    site.environment |= server.environment
    add_role(site)
    release(server, FIRST, records(3))
    site.sql(f"REVOKE INSERT ON musicbrainz.labels FROM {site.name}")
    site.launch("sync", "--watch", *LABELS)
    page = Client(site.settings.health_port)
    page.wait_for_reason("labels", "permission denied")
    site.sql(f"GRANT INSERT ON musicbrainz.labels TO {site.name}")
    page.wait_until("labels", dump=FIRST, healthy=True)


def test_an_index_that_cannot_be_built_costs_no_second_download(site, server, editions):
    shutil.copytree(editions[0], server.full / editions[0].name)
    (server.full / "LATEST").write_text(editions[0].name)
    site.sql(
        """
        CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            IF current_query() ~ 'catalogue_tracks_mbid' THEN
                RAISE configuration_limit_exceeded USING MESSAGE = 'past temp_file_limit';
            END IF;
        END $$;
        CREATE EVENT TRIGGER refuse ON ddl_command_start WHEN TAG IN ('CREATE INDEX')
            EXECUTE FUNCTION refuse()
        """
    )
    assert "raise that limit" in sync(site, "--type", "releases", status=1)["errors"][0]
    site.sql("DROP EVENT TRIGGER refuse")
    server.downloads()
    sync(site)
    assert (
        server.downloads(),
        site.value("SELECT to_regclass('musicbrainz.catalogue_tracks_mbid')::text IS NULL"),
    ) == ([], False)


@pytest.mark.parametrize(("limit", "taken"), [(3, 0), (12, 9)])
def test_three_connections_are_enough(private_site, server, editions, limit, taken):
    site = private_site
    site.environment |= server.environment
    add_role(site, f"CONNECTION LIMIT {limit}")
    for _ in range(taken):
        with site.database(postgres_username=site.name).connected():
            pass
    shutil.copytree(editions[0], server.full / editions[0].name)
    (server.full / "LATEST").write_text(editions[0].name)
    site.command("sync")
    assert_holds(site, editions.content[0])


def test_more_workers_than_a_session_pool_has_room_for(private_site, servers, editions):
    with pgbouncer(private_site, servers.postgres.port, "session", pool=3) as port:
        done = private_site.command("load", editions[0], "--workers", "6", POSTGRES_HOST=f"127.0.0.1:{port}")
    assert "only 3 connections" in done.stderr
    assert_holds(private_site, editions.content[0])


def test_a_session_pool_that_is_too_small_is_named(private_site, servers, editions):
    with pgbouncer(private_site, servers.postgres.port, "session", pool=2) as port:
        done = private_site.command("load", editions[0], status=1, POSTGRES_HOST=f"127.0.0.1:{port}")
    assert "only 2 could be had" in done.stderr


def test_check_names_only_a_published_table_that_has_lost_its_key(site):
    site.command("migrate", "--catalogue")
    site.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    site.command("check")
    site.sql("ALTER TABLE musicbrainz.ingest_rivals REPLICA IDENTITY NOTHING")
    assert "ingest_rivals" in site.command("check", status=1).stdout


def test_a_long_line_that_tmpdir_has_no_room_for_costs_only_itself(site):
    lines = lines_of("artists", [record(1), record(2, disambiguation="x" * 30_000_000), record(3)])
    (site.folder / "artist.tar.xz").write_bytes(archive("artist", lines, block_size="8MiB"))
    script = f'ulimit -f 16000; exec "{BIN}/brainztableinator" load artist.tar.xz'
    report = site.command("-c", script, program="bash", status=1).stderr
    assert ("line 2: too long to be kept in TMPDIR" in report, site.count("artists")) == (True, 2)


def test_a_server_that_refuses_a_download_for_a_day_is_asked_no_more(site, server):
    release(server, FIRST, records(3))
    for packet in range(101, 106):
        release_hourly(server, packet, [record(1, name=str(packet))])
    server.mishaps["json-dump-101/label.tar.xz"] = ["come back tomorrow"]
    sync(site, *LABELS, status=1, METABRAINZ_TOKEN=TOKEN)
    assert "json-dump-101" in server.requests[-1].path


def test_a_load_keeps_within_the_pool_size(site, editions):
    loading, most = site.launch("load", editions[0], POSTGRES_POOL_MAX_SIZE=4), 0
    with site.connect() as connection:
        while loading.poll() is None:
            most = max(
                most, *connection.execute(f"SELECT count(*) FROM {OURS} AND state IS NOT NULL").fetchone()
            )
    assert (loading.returncode, 3 <= most <= 4) == (0, True)


def patched(site, patch):
    """Settings with which that code runs at the start of each of a command's processes."""
    (site.folder / "sitecustomize.py").write_text(patch)
    return {"PYTHONPATH": site.folder}


@pytest.mark.parametrize("block_size", [None, 3000])
def test_a_line_that_kills_its_worker_costs_only_itself(site, server, block_size):
    deadly = patched(
        site,
        """
import os
from procs.dumps.translate import Translator
skim = Translator.skim
def skim_or_die(self, line):
    return os.kill(os.getpid(), 9) if b"deadly" in bytes(line) else skim(self, line)
Translator.skim = skim_or_die
""",
    )
    release(server, FIRST, records(300))
    sync(site, *LABELS)
    labels = [each | {"name": "deadly" if each["id"] == mbid(200) else "edited"} for each in records(299)]
    write_dump(server.full / SECOND, {"labels": labels}, sequence=200, block_size=block_size)
    (server.full / "LATEST").write_text(SECOND)
    assert f"line 200 ({mbid(200)}): its worker died" in sync(site, status=1, **deadly)["stderr"]
    assert site.names("labels") == [*["edited"] * 199, "Name 200", *["edited"] * 99]
    server.downloads()
    assert (list(sync(site, status=1, **deadly)["behind"]), server.downloads()) == (["labels"], [])


@pytest.mark.parametrize("megabytes", [250, 550])
def test_a_line_too_long_for_the_memory_costs_only_itself(site, megabytes):
    long_line = record(2, type=None, aliases=[{"name": "x" * 1000}] * 150_000)
    lines = lines_of("artists", [record(1), long_line, record(3)])
    (site.folder / "artist.tar.xz").write_bytes(archive("artist", lines, block_size="24MiB"))
    script = f'ulimit -d {megabytes * 1024}; exec "{BIN}/brainztableinator" load artist.tar.xz'
    report = site.command("-c", script, program="bash", status=1).stderr
    assert (f"line 2 ({mbid(2)})" in report, site.names("artists")) == (True, ["Name 1", "Name 3"])


def test_the_death_of_a_thread_ends_a_load(site):
    broken = patched(
        site,
        """
from procs.dumps.loading.leases import Leases
def run_out_of_memory(*_):
    raise MemoryError
Leases._tend = run_out_of_memory
""",
    )
    dump = write_dump(site.folder / "dump", {"labels": records(1)})
    assert "MemoryError ended the thread leases" in site.command("load", dump, status=1, **broken).stderr


def test_hourly_dumps_are_asked_for_gently_and_applied_as_they_are_found(site, server):
    release(server, FIRST, records(3))
    sync(site, *LABELS)
    for packet in (101, 104, 109):
        release_hourly(server, packet, [record(1, name=f"packet {packet}")])
    server.mishap_methods = ("HEAD",)
    server.mishaps = {
        "json-dump-105/label.tar.xz": ["busy"],
        "json-dump-108/label.tar.xz": ["come back tomorrow"],
    }
    server.requests.clear()
    sync(site, status=1, METABRAINZ_TOKEN=TOKEN, DOWNLOAD_TIMEOUT=5)
    assert site.names("labels")[0] == "packet 104"

    asked = [each for each in server.requests if each.path.startswith("/api")]
    assert "json-dump-108" in asked[-1].path
    assert min(later.time - earlier.time for earlier, later in zip(asked, asked[5:], strict=False)) > 1
    after_busy = [each.time for each in asked if "json-dump-105" in each.path or "json-dump-106" in each.path]
    assert [
        later - earlier > least
        for (earlier, later), least in zip(pairwise(after_busy), (0.9, 0.4), strict=True)
    ] == [True, True]
    sync(site, METABRAINZ_TOKEN=TOKEN)
    assert site.names("labels")[0] == "packet 109"
