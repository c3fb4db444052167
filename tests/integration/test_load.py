"""`load`, from files to tables. No broker takes part, unless a test starts the service."""

import json
import os
import pty
import shutil
import signal
import subprocess

import pytest

from tests.support.catalogue_model import CHILDREN, KINDS, TABLES, CatalogueModel
from tests.support.dumps import archive, lines_of, write_dump
from tests.support.messages import encode, file_complete, mbid, record, records
from tests.support.needs import real_records
from tests.support.service import Client
from tests.support.site import BIN
from tests.support.waiting import eventually, throughout

ALL_TABLES = (*TABLES.values(), *CHILDREN, "recordings", "relationships", "external_links")
INDEXES = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'musicbrainz' ORDER BY 1"


def load(site, *arguments, status=0, **settings):
    done = site.command("load", "--json", *arguments, status=status, RABBITMQ_PORT=1, **settings)
    return json.loads(done.stdout)


def assert_exact(site, model):
    with site.connect() as connection:
        assert not model.differences(connection)


def model_of(*editions):
    model = CatalogueModel()
    for edition in editions:
        model.read_edition(edition)
    return model


def row_versions(site):
    return [
        site.sql(f"SELECT ctid::text, xmin::text FROM musicbrainz.{table} ORDER BY 1") for table in ALL_TABLES
    ]


@pytest.mark.cold
def test_the_real_lines_of_all_eleven_types_give_the_models_tables(site):
    model, folders = CatalogueModel(), [real_records() / "dump", real_records() / "other-types"]
    for file in (file for folder in folders for file in folder.iterdir()):
        model.read(file.stem, map(json.loads, file.read_bytes().splitlines()))
    assert len(load(site, *folders)["records"]) == len(KINDS)
    assert_exact(site, model)
    links = """
        SELECT count(*) FROM musicbrainz.external_links WHERE service_name LIKE '%streaming' AND mbid IN (
            SELECT recording_mbid FROM musicbrainz.tracks
            JOIN musicbrainz.releases AS r ON r.mbid = release_mbid WHERE r.name = 'Meteora'
        )
    """
    assert (site.count("tracks") > 500, site.value(links) > 150) == (True, True)
    site.command("verify")


def test_the_core_is_exactly_what_publish_leaves_and_a_message_leaves_the_catalogue_alone(site):
    service = site.start()
    site.command("publish", real_records() / "dump", "--wait")
    counts = [
        site.count(table)
        for table in ("artists", "labels", "release_groups", "releases", "relationships", "external_links")
    ]
    assert counts == [123, 218, 755, 214, 663, 545]
    assert load(site, real_records() / "dump", "--core")["totals"]["unchanged"] == 1310
    assert site.value("SELECT to_regclass('musicbrainz.tracks')") is None

    assert load(site, real_records() / "dump")["totals"]["updated"] == 1310
    query = "SELECT mbid, artist_credit, (SELECT count(*) FROM musicbrainz.tracks)"
    query += " FROM musicbrainz.releases ORDER BY 1"
    catalogue = site.sql(query)
    service.wait_until("releases", state="idle")
    site.publish("releases", [{"id": str(catalogue[0][0]), "name": "edited"}])
    service.wait_until("releases", updated=1)
    assert site.sql(query) == catalogue
    assert load(site, real_records() / "dump", "--type", "releases")["totals"]["updated"] == 1


def test_two_editions_are_exact_and_the_same_lines_again_write_nothing(site, editions, tmp_path):
    first = site.command("load", editions[0], RABBITMQ_PORT=1)
    assert "checksums of 11 files were right" in first.stdout
    assert "Expect the database to need" in first.stderr
    assert_exact(site, model := model_of(editions.content[0]))
    assert site.count("changes") == 0
    assert site.value("SELECT reltuples FROM pg_class WHERE oid = 'musicbrainz.tracks'::regclass") > 0

    result = load(site, editions[2], "--prune", "--type", "releases", "--type", "artist")
    for kind in ("release", "artist"):
        model.read(kind, editions.content[2].entities(kind), prunes=True)
    assert_exact(site, model)
    own = "FROM musicbrainz.changes WHERE entity_type IN ('release', 'artist')"
    changes = dict(site.sql(f"SELECT change, count(DISTINCT mbid) {own} GROUP BY 1"))
    totals, removed = result["totals"], sum(each["removed"] for each in result["types"].values())
    assert (changes["added"], changes["removed"]) == (totals["inserted"], removed)
    assert totals["updated"] <= changes["changed"] < 2 * totals["updated"]  # with relationships' other ends

    load(site, editions[2])
    model.read_edition(editions.content[2])
    assert_exact(site, model)
    before = row_versions(site)
    assert all(each["was_loaded_before"] for each in load(site, editions[2])["types"].values())
    same = editions.content[2].write(tmp_path, level=0, key_order=5)
    totals = load(site, same)["totals"]
    assert (totals["inserted"], totals["updated"], totals["unchanged"] > 700) == (0, 0, True)
    assert row_versions(site) == before
    site.command("verify")


def test_it_expects_to_need_disk_until_a_full_dump_with_the_catalogue_is_stored(site, editions):
    def expects_disk(*options):
        report = site.command("load", editions[0] / "release.tar.xz", *options).stderr
        return "Expect the database to need" in report

    site.command("load", editions[0], "--type", "releases", "--limit", "5")
    assert [expects_disk("--core"), expects_disk(), expects_disk()] == [True, True, False]


def test_an_older_dump_is_refused_before_anything_is_written(site, editions):
    load(site, editions[1], "--type", "labels")
    before = row_versions(site)
    assert "--allow-older" in site.command("load", editions[0], status=1).stderr
    content = (editions[0] / "label.tar.xz").read_bytes()
    assert "--allow-older" in site.command("load", "-", "--type", "label", stdin=content, status=1).stderr
    assert row_versions(site) == before
    assert load(site, editions[1], editions[0], "--type", "labels")["types"]["labels"]["was_loaded_before"]
    load(site, editions[0], "--allow-older")
    model = CatalogueModel()
    model.read("label", editions.content[1].entities("label"))
    model.read_edition(editions.content[0])
    assert_exact(site, model)


def test_a_bad_line_costs_only_itself_and_is_named_wherever_its_block_begins(site):
    load(site, write_dump(site.folder / "whole", {"labels": records(400)}))
    lines = lines_of("labels", records(400, name="edited")).split(b"\n")
    bad = dict.fromkeys(range(3, 400, 9), "not valid JSON") | {200: "PostgreSQL refused it"}
    for number, reason in bad.items():
        lines[number - 1] = (
            lines[number - 1][:-1] if "JSON" in reason else lines[number - 1].replace(b"edited", b"x")
        )
    (site.folder / "label.tar.xz").write_bytes(archive("label", b"\n".join(lines), block_size=700))
    site.sql("ALTER TABLE musicbrainz.labels ADD CHECK (name <> 'x')")
    report = site.command("load", "label.tar.xz", "--prune", status=1).stderr
    for number, reason in bad.items():
        assert f"label.tar.xz, line {number} ({mbid(number)}): {reason}" in report
    assert site.names("labels") == [f"Name {n}" if n in bad else "edited" for n in range(1, 401)]
    assert load(site, "label.tar.xz", "--dry-run", status=1, POSTGRES_HOST="")["bad_lines"] == len(bad) - 1


def test_only_the_first_bad_lines_are_printed_and_blank_ones_are_passed_over(site):
    lines = [encode(record(1)), b"\n" * 20_000_000, *[b"junk"] * 5000]
    (site.folder / "labels.jsonl").write_bytes(b"\n".join(lines))
    report = site.command("load", "labels.jsonl", status=1).stderr
    assert ("line 20000003: not valid JSON" in report, "4,900 more bad lines" in report) == (True, True)
    assert len(report.splitlines()) < 120


@pytest.mark.parametrize("block_size", [None, 2000])
def test_the_last_line_of_an_mbid_wins_in_an_archive_of_one_block_or_of_many(site, block_size):
    versions = [record(number, name=f"version {version}") for version in range(6) for number in range(1, 40)]
    packed = archive("label", lines_of("labels", versions), block_size=block_size)
    (site.folder / "label.tar.xz").write_bytes(packed)
    report = site.command("load", "label.tar.xz").stderr
    assert ("read again, in order" in report) == bool(block_size)
    assert set(site.names("labels")) == {"version 5"}


def test_a_damaged_archive_is_not_whole_and_keeps_no_other_from_loading(site, editions):
    folder = shutil.copytree(editions[0], site.folder / editions[0].name)
    packed = (folder / "release.tar.xz").read_bytes()
    (folder / "release.tar.xz").write_bytes(packed[:-5000] + b"oops" + packed[-4996:])
    result = load(site, folder, "--prune", status=1)
    assert ("release.tar.xz is corrupt" in result["errors"][0], len(result["records"])) == (True, 10)
    assert "no import has completed" in site.command("prune", "releases", status=1).stdout


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.cold
def test_after_a_kill_the_same_command_finishes_the_job(site, editions, number):
    site.command("migrate", "--catalogue")
    every_index = site.sql(INDEXES)
    site.add_trigger("tracks", "PERFORM pg_sleep(0.001)", "BEFORE INSERT")
    loading = site.launch("load", editions[0])
    eventually(lambda: site.count("tracks") and site.count("works"))
    loading.send_signal(number)
    assert loading.wait(10) != 0
    assert "Traceback" not in loading.stdout.read()
    site.sql("DROP FUNCTION meddle CASCADE")
    assert site.sql(INDEXES) != every_index

    types = load(site, editions[0])["types"]
    assert (types["artists"]["was_loaded_before"], types["releases"]["was_loaded_before"]) == (True, False)
    assert_exact(site, model_of(editions.content[0]))
    assert site.sql(INDEXES) == every_index


def test_it_waits_out_an_outage_and_serves_its_progress_meanwhile(private_site, servers, editions):
    site = private_site
    site.command("migrate", "--catalogue")
    site.add_trigger("tracks", "PERFORM pg_sleep(0.001)", "BEFORE INSERT")
    loading, page = site.launch("load", editions[0]), Client(site.settings.health_port)
    assert eventually(lambda: page.of("releases")["progress"]) < 1
    servers.postgres.stop(patience=0)
    try:
        page.wait_for_reason("releases", "PostgreSQL")
    finally:
        servers.postgres.start()
    assert "Waiting for the database" in loading.communicate(timeout=60)[0]
    assert loading.returncode == 0
    assert_exact(site, model_of(editions.content[0]))


def test_beside_the_service_it_waits_for_the_queue_and_hands_the_type_back(site):
    service = site.start(DATA_TYPES="labels", POSTGRES_BATCH_SIZE=10)
    site.slow_down_writes(0.2)
    site.publish("labels", [*records(150, name="queued"), file_complete(150)])
    load(site, write_dump(site.folder / "dump", {"labels": records(150, name="loaded")}))
    assert set(site.names("labels")) == {"loaded"}
    assert service.wait_until("labels", state="idle")["inserted"] == 150
    site.publish("labels", [record(1, name="after")])
    eventually(lambda: site.names("labels")[0] == "after")
    assert service.wait_for("healthy")["consumers"]["labels"]["restarts"] == 0


def test_two_loads_of_one_type_take_turns_and_the_service_stands_by(site):
    dumps = [
        write_dump(site.folder / name, {"labels": records(3, name=name)}) for name in ("first", "second")
    ]
    service = site.start(DATA_TYPES="labels")
    site.publish("labels", [record(1)])
    service.wait_until("labels", inserted=1)
    with site.row_locked("labels", mbid(1)):
        first = site.launch("load", dumps[0], "--core")
        assert "a load" in service.wait_until("labels", state="standby", healthy=True)["reason"]
        second = site.launch("load", dumps[1], "--core")
        assert any("waiting for another load" in line for line in second.stdout)
        throughout(lambda: site.count("ingest_imports") == 2, seconds=0.3)
    assert (first.wait(30), second.wait(30), site.names("labels")) == (0, 0, ["second"] * 3)


def test_verify_finds_what_belongs_to_nothing_and_rewrite_mends_the_catalogue(site, editions):
    load(site, editions[0])
    moments = "SELECT max(updated_at) FROM musicbrainz.releases"
    before = site.value(moments)
    site.sql(
        f"""
        INSERT INTO musicbrainz.tracks (release_mbid) VALUES ('{mbid(1)}');
        DELETE FROM musicbrainz.external_links WHERE entity_type = 'work';
        DELETE FROM musicbrainz.relationships WHERE relationship_type = 'performance';
        DELETE FROM musicbrainz.tracks WHERE position = 2;
        UPDATE musicbrainz.releases SET genres = '{{wrong}}'
        """
    )
    found = json.loads(site.command("verify", "--json", status=1).stdout)
    assert found["orphans"]["tracks"] == 1
    assert found["types"]["works"]["links"] and found["types"]["works"]["relationships"]
    assert found["types"]["recordings"]["damaged"]
    assert "from their lines" in site.command("verify", "--repair", status=1).stdout
    load(site, editions[0], "--rewrite", "--type", "release")
    site.command("verify")
    assert_exact(site, model_of(editions.content[0]))
    assert site.value(moments) == before


def test_someone_elses_table_stops_a_load_and_not_the_service(site, editions):
    site.sql("CREATE SCHEMA musicbrainz; CREATE TABLE musicbrainz.series (id integer)")
    assert "musicbrainz.series" in site.command("load", editions[0], status=1).stderr
    site.start()
    site.publish_dump({"labels": records(3)})
    site.assert_exact()
    site.command("verify")


def test_the_database_may_be_given_as_libpq_takes_it(site):
    server, folder = site.settings.postgres_host[0], write_dump(site.folder / "dump", {"labels": records(3)})
    (passwords := site.folder / ".pgpass").write_text(f"*:*:*:*:{site.settings.postgres_password}\n")
    passwords.chmod(0o600)
    libpq = {
        "HOME": site.folder,
        "PGHOST": server.host,
        "PGPORT": server.port,
        "PGUSER": site.settings.postgres_username,
    }
    for form in (f"postgresql:///{site.name}", f"dbname={site.name}", site.name):
        assert load(site, folder, "--database", form, POSTGRES_HOST="", POSTGRES_PASSWORD="", **libpq)["ok"]
    assert "--database" in site.command("load", folder, status=2, POSTGRES_HOST="").stderr
    assert (
        "hunter2"
        not in site.command("load", folder, "--database", "postgresql://u:hunter2@[x", status=2).stderr
    )


def test_on_a_terminal_it_shows_a_bar_a_type(site, editions):
    screen, terminal = pty.openpty()
    command = [BIN / "brainztableinator", "load", editions[0], "--type", "labels", "--limit", "5"]
    subprocess.run(command, env=site.environment | {"TERM": "xterm"}, stderr=terminal, check=True)
    shown = os.read(screen, 2**16).decode()
    os.close(screen), os.close(terminal)
    assert ("━" in shown, "5 records" in shown, site.count("labels")) == (True, True, 5)


def test_lines_that_are_longer_than_a_block_arrive_whole(site):
    labels = [
        record(n, disambiguation=str(n) * size) for n, size in enumerate([1, 30_000_000, 9, 9_000_000, 1], 1)
    ]
    (site.folder / "label.tar.xz").write_bytes(
        archive("label", lines_of("labels", labels), block_size="12MiB")
    )
    load(site, "label.tar.xz")
    stored = site.sql("SELECT disambiguation FROM musicbrainz.labels ORDER BY mbid")
    assert stored == [(each["disambiguation"],) for each in labels]
