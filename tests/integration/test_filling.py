"""A first load is a state that survives anything, and any load goes on where it stopped."""

import json
import random
import re
import shutil
import signal
import tarfile

import pytest

from tests.support.catalogue_model import CatalogueModel
from tests.support.dumps import archive, lines_of, write_checksums
from tests.support.messages import encode, mbid, record, records
from tests.support.mirror import FIRST, albums, sync, write_lines
from tests.support.waiting import eventually

TRACK_INDEXES = "SELECT count(*) FROM pg_indexes WHERE indexname LIKE 'catalogue_tracks%'"
CHECKPOINT = "SELECT max((checkpoint ->> 'lines')::int) FROM musicbrainz.ingest_imports"
SIZE = 3000
# The smaller archive shows the dump's format, so that the labels' is written as it comes.
INSTRUMENT = {"id": mbid(1), "name": "Lute", "description": "", "type-id": None}
TOO_LARGE_TO_KEEP = {"block_size": 100_000, "padding": 1500}
TYPES = ("--type", "labels,instruments")


def assert_exact(site, *editions):
    model = CatalogueModel()
    for edition in editions:
        model.read_edition(edition)
    with site.connect() as connection:
        assert not model.differences(connection)
    assert (site.count("ingest_runs"), site.count("ingest_copy_runs"), site.count("ingest_held")) == (0, 0, 0)


def stopped_in_mid_load(site, folder):
    """With the artists read and some of the releases, and all their relationships still in runs."""
    site.command("migrate", "--catalogue")
    site.add_trigger("media", "PERFORM pg_sleep(0.03)", "BEFORE INSERT")
    loading = site.launch("load", folder)
    eventually(
        lambda: (
            site.count("tracks")
            and site.count("ingest_imports WHERE data_type = 'artists' AND state = 'whole'")
        )
    )
    loading.kill()
    loading.wait()
    site.sql("DROP FUNCTION meddle CASCADE")
    assert site.count("ingest_runs") and site.count("ingest_copy_runs")


def labels_in_blocks(folder, name="Name", block_size=3000, padding=0):
    folder.mkdir(parents=True, exist_ok=True)
    noise = random.Random(1).randbytes
    labels = [each | {"noise": noise(padding).hex()} for each in records(SIZE, name=name)]
    lines = lines_of("labels", labels).split(b"\n")
    lines[6], lines[-7] = lines[6][:-1], lines[-7][:-1]
    (folder / "label.tar.xz").write_bytes(
        archive("label", b"\n".join(lines), sequence=100, block_size=block_size)
    )
    (folder / "instrument.tar.xz").write_bytes(archive("instrument", encode(INSTRUMENT), sequence=100))
    write_checksums(folder)
    (folder.parent / "LATEST").write_text(folder.name)
    return folder


def test_after_a_trial_the_next_dump_is_still_filled_in_without_indexes_or_changes(site, editions):
    site.command("load", editions[0], "--limit", "100000")
    assert (site.count("changes"), site.value(TRACK_INDEXES)) == (0, 3)
    site.add_trigger("tracks", f"INSERT INTO public.seen {TRACK_INDEXES}", "BEFORE INSERT")
    site.sql("CREATE TABLE public.seen (indexes bigint)")
    site.command("load", editions[2])
    assert_exact(site, editions.content[0], editions.content[2])
    assert (site.value("SELECT min(indexes) FROM seen"), site.value(TRACK_INDEXES)) == (0, 3)
    assert site.count("changes WHERE change = 'added'") == 0


def test_a_newer_dump_after_a_kill_leaves_nothing_of_the_older_ones_runs(site, editions):
    stopped_in_mid_load(site, editions[0])
    assert "has not finished" in site.command("verify", status=1).stderr
    site.command("load", editions[1], "--prune")
    site.command("prune", "--force", "--yes")
    assert_exact(site, editions.content[1])


def test_the_service_merges_the_runs_of_a_killed_load_before_it_writes(site, editions):
    stopped_in_mid_load(site, editions[0])
    artist = next(each for each in editions.content[0].entities("artist") if len(each["relations"]) > 3)
    service = site.start(DATA_TYPES="artists")
    site.publish("artists", [{"id": artist["id"], "name": "Lists nothing"}])
    service.wait_until("artists", updated=1)
    site.command("load", editions[0], "--type", "releases")
    assert site.count(f"external_links WHERE mbid = '{artist['id']}'") == 0
    assert site.count("external_links WHERE entity_type = 'artist'") > 0
    site.command("load", editions[0])
    assert_exact(site, editions.content[0])


@pytest.mark.parametrize("table", ["recordings", "relationships"])
def test_a_kill_while_the_runs_are_merged_costs_no_reading(site, editions, table):
    site.command("migrate", "--catalogue")
    # One of our own names, because a user's trigger keeps rows from waiting in runs.
    site.add_trigger(
        table,
        "PERFORM pg_sleep(0.002) FROM musicbrainz.ingest_imports WHERE state = 'whole' HAVING count(*) = 11",
        "BEFORE INSERT",
    )
    site.sql(f"ALTER TRIGGER meddle ON musicbrainz.{table} RENAME TO ingest_meddle")
    loading = site.launch("load", editions[0])
    copying = f"""
        SELECT 1 FROM pg_stat_activity
        WHERE datname = current_database() AND query LIKE 'COPY musicbrainz.{table}%'
            AND wait_event = 'PgSleep'
    """
    eventually(lambda: site.sql(copying))
    loading.send_signal(signal.SIGINT)
    loading.wait(10)
    site.sql("DROP FUNCTION meddle CASCADE")
    types = json.loads(site.command("load", editions[0], "--json").stdout)["types"]
    assert all(each["was_loaded_before"] for each in types.values())
    assert_exact(site, editions.content[0])
    assert site.count("changes") == 0


@pytest.mark.parametrize("form", ["blocks", "a later load", "plain lines"])
def test_a_file_is_taken_up_at_its_checkpoint(site, form):
    site.command("migrate", "--catalogue")
    if form == "a later load":
        site.command(
            "load", labels_in_blocks(site.folder / "20261230-001001", "Earlier") / "label.tar.xz", status=1
        )
    path = labels_in_blocks(site.folder / FIRST) / "label.tar.xz"
    bad = [7, SIZE - 6]
    if form == "plain lines":
        path, bad = site.folder / "label.jsonl", []
        path.write_bytes(lines_of("labels", records(SIZE, name="Name", disambiguation="x" * 6000)))
    site.add_trigger(
        "labels",
        f"PERFORM pg_sleep(CASE WHEN NEW.mbid > '{mbid(2500)}' THEN 9 ELSE 0.001 END)",
        "BEFORE INSERT",
    )
    loading = site.launch("load", path)
    eventually(lambda: site.value(CHECKPOINT))
    loading.kill()
    loading.wait()
    site.sql("DROP FUNCTION meddle CASCADE")
    passed = site.value(CHECKPOINT)

    done = site.command("load", path, "--json", status=int(bool(bad)))
    result = json.loads(done.stdout)
    assert f"going on after line {passed:,}" in done.stderr
    assert re.findall(r"line (\d+) \(", done.stderr) == [str(each) for each in bad if each > passed]
    read_now = sum(result["totals"][name] for name in ("inserted", "updated", "unchanged"))
    assert read_now == SIZE - passed - sum(each > passed for each in bad)
    assert site.names("labels") == ["Name"] * (SIZE - len(bad))
    assert (result["types"]["labels"]["verdict"], result["totals"]["dead_lettered"]) == ("whole", len(bad))


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_download_that_was_given_up_goes_on_from_its_checkpoint(site, server, knows_ranges):
    size = (labels_in_blocks(server.full / FIRST, **TOO_LARGE_TO_KEEP) / "label.tar.xz").stat().st_size
    server.knows_ranges = knows_ranges
    server.mishaps["label.tar.xz"] = ["break", "withdrawn"]
    sync(site, *TYPES, status=1)
    server.downloads()

    assert "going on after line" in sync(site, status=1)["stderr"]  # for its two bad lines
    [asked] = [each.headers["Range"] for each in server.downloads() if each.headers["Range"]]
    assert size / 4 < int(re.search(r"\d+", asked)[0]) < size / 2
    assert (
        site.count("labels"),
        site.sql("SELECT state FROM musicbrainz.ingest_imports WHERE data_type = 'labels'"),
    ) == (
        SIZE - 2,
        [("whole",)],
    )


@pytest.mark.parametrize("size", [{}, TOO_LARGE_TO_KEEP])
def test_the_halves_of_two_archives_never_pass_for_one(site, server, size):
    folder = labels_in_blocks(server.full / FIRST, **size)
    shutil.copy(folder / "label.tar.xz", site.folder / "right")
    shutil.copy(labels_in_blocks(site.folder / "other" / FIRST, "Wrong", **size) / "label.tar.xz", folder)
    server.mishaps["label.tar.xz"] = ["break", "withdrawn"]
    sync(site, *TYPES, status=1)
    shutil.copy(site.folder / "right", folder / "label.tar.xz")
    assert re.search("corrupt|not what it was", sync(site, status=1)["stderr"])
    sync(site, status=1)
    assert set(site.names("labels")) == {"Name"}


def test_versions_of_a_record_in_a_first_load_leave_only_the_last_ones_links(site):
    def version(number):
        return record(1, external_links=[{"service": "home", "url": f"https://example.org/{number}"}])

    others = records(6000)[1:]
    lines = [version(1), *others[:3000], version(2), *others[3000:], version(1)]
    site.command(
        "load",
        "-",
        "--type",
        "labels",
        "--workers",
        "1",
        "--core",
        stdin=b"\n".join(json.dumps(each).encode() for each in lines),
    )
    assert site.sql("SELECT url FROM musicbrainz.external_links") == [("https://example.org/1",)]


def test_an_hourly_dump_in_the_same_command_does_not_list_the_first_load(site, editions):
    hourly = write_lines(site.folder / "json-dump-190001", {"release": albums(1)}, 190_001)
    site.command("load", editions[0], hourly)
    assert site.sql("SELECT mbid::text FROM musicbrainz.changes WHERE change = 'added'") == [(mbid(1),)]
    # The rest are the ends of relationships that only a type which was merged later lists.
    assert site.count("changes") < site.count("relationships") / 100


def test_a_trial_that_was_cleared_by_hand_leaves_no_track_twice(site, editions):
    site.command("load", editions[0], "--limit", "3")
    site.sql("TRUNCATE musicbrainz.releases")
    site.command("load", editions[0])
    assert_exact(site, editions.content[0])


def test_a_table_that_was_emptied_since_the_checkpoint_is_read_from_the_start(site, server):
    labels_in_blocks(server.full / FIRST)
    server.mishaps["label.tar.xz"] = ["break", "withdrawn"]
    sync(site, *TYPES, status=1)
    assert site.value(CHECKPOINT)
    site.sql("TRUNCATE musicbrainz.labels")
    sync(site, status=1)
    assert site.count("labels") == SIZE - 2


def test_a_load_that_cannot_fit_is_refused_before_it_writes(private_site):
    member = tarfile.TarInfo("mbdump/label")
    member.size = 10**16
    (private_site.folder / "label.tar").write_bytes(
        member.tobuf(tarfile.GNU_FORMAT) + lines_of("labels", records(9))
    )
    assert "make room" in private_site.command("load", "label.tar", status=1).stderr
    assert private_site.count("ingest_imports") == 0


def test_a_merge_that_outlasts_the_idle_limit_is_done_once(site, editions):
    site.command("migrate", "--catalogue")
    site.sql("CREATE SEQUENCE public.merges")
    site.sql(
        """
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM nextval(''public.merges''), pg_sleep(1.5); RETURN NULL; END';
        CREATE TRIGGER ingest_dawdle AFTER INSERT ON musicbrainz.external_links EXECUTE FUNCTION dawdle()
        """
    )
    site.sql(f"ALTER DATABASE {site.name} SET idle_session_timeout = '1s'")
    site.command("load", editions[0], "--type", "labels")
    assert site.value("SELECT last_value FROM merges") == 1


def test_with_a_foreign_key_to_recordings_the_tracks_are_indexed_from_the_start(site, editions):
    site.command("migrate", "--catalogue")
    site.sql(
        "CREATE TABLE likes (mbid uuid REFERENCES musicbrainz.recordings);"
        " CREATE TABLE public.seen (indexes bigint)"
    )
    site.add_trigger("media", f"INSERT INTO public.seen {TRACK_INDEXES}", "BEFORE INSERT")
    site.command("load", editions[0])
    assert_exact(site, editions.content[0])
    assert site.value("SELECT min(indexes) FROM seen") == 2
