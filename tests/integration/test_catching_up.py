"""`sync` after other ways in have had their turn: it fetches what is lacking, and no more."""

import os

import pytest

from tests.support.dump_server import TOKEN
from tests.support.dumps import archive, lines_of, write_dump
from tests.support.messages import encode, extraction_complete, file_complete, link, mbid, record, records
from tests.support.mirror import (
    FIRST,
    LABELS,
    SECOND,
    albums,
    areas,
    assert_up_to_date,
    release,
    release_hourly,
    release_types,
    sync,
    write_lines,
)
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def token(site):
    site.environment["METABRAINZ_TOKEN"] = TOKEN


def padded(entities, key):
    return [each | {key: os.urandom(100).hex()} for each in entities]


@pytest.mark.parametrize("is_first", [False, True])
def test_a_sample_in_a_dumps_folder_is_not_that_dump(site, server, is_first):
    if not is_first:
        release(server, FIRST, records(100, name="old"))
        sync(site, *LABELS)
    release(server, SECOND, records(100, name="new"), sequence=200)
    (folder := site.folder / SECOND).mkdir()
    (folder / "label.jsonl").write_bytes(lines_of("labels", records(3, name="new")))
    site.command("load", folder)
    sync(site, *LABELS)
    assert site.names("labels") == ["new"] * 100


def test_a_very_large_refused_record_costs_no_download_either(site, server):
    site.command("migrate")
    site.sql("ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_x CHECK (name <> 'x')")
    release(server, FIRST, [record(1), record(2, name="x", disambiguation="a" * 17 * 2**20)])
    sync(site, *LABELS, status=1)
    site.sql("ALTER TABLE musicbrainz.labels DROP CONSTRAINT no_x")
    server.downloads()
    assert (sync(site)["totals"]["inserted"], server.downloads()) == (1, [])


def test_an_archive_with_the_wrong_checksum_outdates_no_hourly_dump(site, server):
    release_types(server.full / FIRST, 100, labels=records(100), artists=records(1))
    sync(site, "--type", "labels,artists")
    release_types(server.full / SECOND, 200, labels=records(100), artists=records(1))
    other = archive("label", lines_of("labels", records(100)), sequence=200, block_size=9000)
    (server.full / SECOND / "label.tar.xz").write_bytes(other)
    sync(site, status=1)
    (server.full / "LATEST").write_text(FIRST)
    release_hourly(server, 101, [record(1, name="hourly")])
    sync(site, *LABELS)
    assert site.names("labels")[0] == "hourly"


def test_a_rewrite_that_was_cut_short_is_finished_by_the_next_sync(site, server):
    write_lines(
        server.full / FIRST,
        {"release": padded(albums(300), "annotation"), "area": areas(1)},
        100,
        block_size=5000,
    )
    sync(site, "--type", "releases,areas")
    site.sql("UPDATE musicbrainz.tracks SET name = 'damaged'")
    server.mishaps = {"release.tar.xz": ["break", "withdrawn"]}
    sync(site, "--rewrite", status=1)
    sync(site)
    assert site.names("tracks") == ["Song"] * 300
    assert_up_to_date(site, server)


def test_damage_costs_a_download_only_for_the_type_that_has_it(site, server):
    release_types(server.full / FIRST, 100, labels=records(3, external_links=[link("a")]), artists=records(3))
    sync(site, "--type", "labels,artists")
    site.sql("UPDATE musicbrainz.labels SET name = name")
    assert_up_to_date(site, server)
    site.sql(f"DELETE FROM musicbrainz.external_links WHERE mbid = '{mbid(1)}'")
    assert (list(sync(site)["records"]), site.count("external_links")) == (["labels"], 3)


def test_an_hourly_dump_that_was_stored_without_the_catalogue_is_applied_again(site, server):
    write_lines(server.full / FIRST, {"release": albums(3)}, 100)
    write_lines(server.hourly / "json-dump-101", {"release": [albums(1)[0] | {"title": "Hourly"}]}, 101)
    sync(site, "--type", "releases", "--core")
    site.command("load", server.hourly / "json-dump-101", "--core")
    assert (
        "METABRAINZ_TOKEN" in sync(site, "--catalogue", status=1, METABRAINZ_TOKEN="")["behind"]["releases"]
    )
    sync(site)
    assert (site.count("tracks"), site.names("releases")[0]) == (3, "Hourly")


def test_a_type_that_someone_has_locked_holds_up_no_others_hourly_dumps(site, server):
    def both(name):
        return dict.fromkeys(("artists", "labels"), records(2, name=name))

    release_types(server.full / FIRST, 100, **both("first"))
    sync(site, "--type", "artists,labels")
    release_types(server.full / SECOND, 200, **both("second"))
    release_types(server.hourly / "json-dump-201", 201, **both("hourly"))
    server.last_packet = 201
    with site.locked("labels"):
        syncing = site.launch("sync")
        eventually(lambda: site.names("artists") == ["hourly"] * 2)
    assert (syncing.wait(30), site.names("labels")) == (0, ["hourly"] * 2)


def test_after_going_back_all_hourly_dumps_since_then_are_applied(site, server):
    release(server, FIRST, records(3))
    release_hourly(server, 101, [record(1, name="101")])
    release(server, SECOND, [record(1, name="101"), *records(2, first=2)], sequence=102)
    release_hourly(server, 103, [record(2, name="103")])
    sync(site, *LABELS)
    (server.full / "LATEST").write_text(FIRST)
    assert "--allow-older" not in sync(site)["stderr"]
    sync(site, "--allow-older")
    assert site.names("labels") == ["101", "103", "Name 3"]


def test_hourly_dumps_in_a_newer_format_leave_the_type_behind_at_the_first(site, server):
    release(server, FIRST, records(3))
    sync(site, *LABELS)
    for packet in (101, 102, 103):
        write_dump(
            server.hourly / f"json-dump-{packet}", {"labels": records(1)}, sequence=packet, schema_number=2
        )
    server.last_packet = 103
    server.downloads()
    assert ("json-dump-101" in sync(site, status=1)["behind"]["labels"], len(server.downloads())) == (True, 1)


def test_hourly_dumps_follow_the_pipelines_dump_and_are_applied_again_after_it(site, server):
    service = site.start(DATA_TYPES="labels")
    release(server, FIRST, records(100))
    release_hourly(server, 101, [record(1, name="hourly")])
    for imports in (1, 2):
        site.publish("labels", [*records(100), file_complete(100), extraction_complete(FIRST, labels=100)])
        named = f"SELECT count(*) FROM musicbrainz.ingest_imports WHERE key IS NULL AND version = '{FIRST}'"
        eventually(lambda: site.value(f"{named} AND shortfall = 0") == imports)  # noqa: B023
        sync(site, *LABELS, "--core")
        assert site.names("labels")[0] == "hourly"
    assert service.stop() == 0


def test_an_old_dump_from_the_pipeline_spares_what_a_broken_download_has_added(site, server):
    site.declare()
    site.publish("labels", [*records(600), file_complete(600)])
    newer = [record(9999), *padded(records(600), "disambiguation")]
    release_types(server.full / SECOND, 200, labels=newer, artists=records(1))
    server.mishaps = {"label.tar.xz": ["break", "withdrawn"]}
    sync(site, "--type", "labels,artists", status=1)
    site.start(DATA_TYPES="labels").wait_until("labels", shortfall=0)
    assert f"may be older than {SECOND}" in site.command("prune", "labels", "--yes", status=1).stdout
    assert site.count("labels") == 601


def test_a_sample_of_the_releases_lets_no_recording_go(site, server):
    songs = [{"id": mbid(n), "title": "Song", "video": False} for n in range(100, 200)]
    album = {"id": mbid(10), "title": "Album", "media": [{"tracks": [{"recording": songs[0]}]}]}
    write_lines(server.full / FIRST, {"release": albums(10), "recording": songs}, 100)
    sync(site, "--type", "releases,recordings")
    write_lines(server.full / SECOND, {"release": [*albums(9), album], "recording": songs[1:]}, 200)
    (folder := site.folder / SECOND).mkdir()
    (folder / "release.jsonl").write_bytes(encode(albums(1)[0]))
    site.command("load", folder)
    sync(site)
    assert site.sql("SELECT 1 FROM musicbrainz.changes WHERE change = 'removed'") == []
    assert site.count("recordings") == 100
