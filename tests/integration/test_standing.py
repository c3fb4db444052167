"""A mirror never loses live data, and never says that it is current when it is not."""

import json
import os
import shutil

import pytest

from db.lease import SILENCE_SECONDS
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
    sync,
    write_lines,
)
from tests.support.needs import real_records
from tests.support.waiting import eventually, throughout


@pytest.mark.parametrize("is_large", [False, True])
def test_a_newer_format_writes_nothing_and_costs_no_large_download(site, server, is_large):
    padding = [{"id": mbid(999), "title": "Large", "annotation": os.urandom(5 * 2**20 * is_large).hex()}]
    write_lines(server.full / FIRST, {"release": albums(20), "area": areas(1)}, 100)
    sync(site, "--type", "releases")
    renamed = {"release": albums(20, "discs") + padding, "area": areas(1)}
    write_lines(server.full / SECOND, renamed, 200, schema_number=2)
    server.downloads()
    result = sync(site, status=1)
    assert ("JSON_DUMPS_SCHEMA_NUMBER is 2" in result["errors"][0], list(result["behind"])) == (
        True,
        ["releases"],
    )
    assert [each.path.rpartition("/")[2] for each in server.downloads()] == [
        "area.tar.xz" if is_large else "release.tar.xz"
    ]
    assert (site.count("tracks"), site.count("changes")) == (20, 0)


@pytest.mark.parametrize("block_size", [None, 1000])
def test_a_lone_archive_in_a_newer_format_writes_nothing_from_a_file_or_a_pipe(site, block_size):
    site.command("load", write_lines(site.folder / FIRST, {"release": albums(20)}, 100))
    newer = write_lines(
        site.folder / SECOND, {"release": albums(20, "discs")}, 200, schema_number=2, block_size=block_size
    )
    content = (newer / "release.tar.xz").read_bytes()
    for command in ("load", "publish"):
        for path in (newer, "-"):
            done = site.command(command, path, "--type", "release", stdin=content, status=1)
            assert "JSON_DUMPS_SCHEMA_NUMBER is 2" in done.stderr
    assert (site.count("tracks"), site.count("changes"), site.messages_in(site.queue("releases"))) == (
        20,
        0,
        [],
    )


@pytest.mark.parametrize("is_named", [False, True])
def test_an_old_dump_from_the_pipeline_prunes_nothing_and_the_newer_one_is_read_again(site, server, is_named):
    site.declare()
    site.publish("labels", [*records(99, name="older"), file_complete(99)])
    release(server, SECOND, records(100, name="newer"), sequence=200)
    sync(site, *LABELS)
    service = site.start(DATA_TYPES="labels", PRUNE_AFTER_IMPORT="true")
    service.wait_until("labels", updated=99, progress=1)
    eventually(lambda: service.of("labels")["behind"])
    if is_named:
        site.publish("labels", [extraction_complete(FIRST, labels=99)])
        service.wait_until("labels", dump=FIRST)
    assert (service.of("labels")["vanished"], SECOND in service.of("labels")["behind"]) == (None, True)
    assert f"older than {SECOND}" in site.command("prune", "labels", "--yes", "--force", status=1).stdout

    assert sync(site)["totals"]["updated"] == 100 - 1
    assert site.names("labels") == ["newer"] * 100
    assert site.sql("SELECT DISTINCT change FROM musicbrainz.changes") == [("changed",)]
    assert_up_to_date(site, server)


def test_the_pipelines_dump_prunes_once_it_is_known_to_be_the_newer(site, server):
    release(server, FIRST, records(100))
    sync(site, *LABELS, "--core")
    service = site.start(DATA_TYPES="labels", PRUNE_AFTER_IMPORT="true")
    site.publish("labels", [*records(99), file_complete(99)])
    service.wait_until("labels", acknowledged=99, shortfall=0)
    throughout(lambda: site.count("labels") == 100, seconds=0.5)
    site.publish("labels", [extraction_complete(SECOND, labels=99)])
    eventually(lambda: site.count("labels") == 99)
    release(server, SECOND, records(99), sequence=200)
    assert_up_to_date(site, server)


def test_a_load_waits_for_a_consumer_that_someones_index_holds_up(site):
    service = site.start(DATA_TYPES="labels", POSTGRES_BATCH_SIZE=50)
    dump = write_dump(site.folder / "dump", {"labels": records(450, name="loaded")})
    with site.connect() as connection, connection.transaction():
        connection.execute("CREATE INDEX ON musicbrainz.labels (area)")
        site.publish("labels", records(450, name="queued"))
        service.wait_for_reason("labels", "lock")
        loading = site.launch("load", dump, "--core")
        assert any("waiting for the service" in line for line in loading.stdout)
        holder = "SELECT holder_kind FROM musicbrainz.ingest_types"
        throughout(lambda: site.value(holder) == "consumer", seconds=2 * SILENCE_SECONDS)
    assert loading.wait(30) == 0
    service.wait_until("labels", state="idle", backlog=0)
    assert set(site.names("labels")) == {"loaded"}


@pytest.mark.parametrize("command", ["load", "sync"])
def test_a_recording_that_moves_onto_a_track_is_never_removed(site, server, command):
    songs = [{"id": mbid(n), "title": "Song", "video": False} for n in range(100, 200)]
    album = {"id": mbid(1), "title": "Album", "media": [{"tracks": [{"recording": songs[0]}]}]}

    def run(name, status=0):
        arguments = ("sync",) if command == "sync" else ("load", server.full / name, "--prune")
        return site.command(*arguments, "--type", "releases,recordings", status=status)

    write_lines(server.full / FIRST, {"release": albums(1), "recording": songs}, 100)
    run(FIRST)
    second = write_lines(server.full / SECOND, {"release": [album], "recording": songs[1:-1]}, 200)
    packed = (second / "release.tar.xz").read_bytes()
    (second / "release.tar.xz").write_bytes(packed[:-20])
    assert "may have moved into releases" in run(SECOND, status=1).stderr
    assert site.count("recordings") == 100

    (second / "release.tar.xz").write_bytes(packed)
    site.add_trigger("tracks", "PERFORM pg_sleep(1)", "BEFORE INSERT")
    run(SECOND)
    assert (site.count("recordings"), site.count("recordings WHERE has_line")) == (99, 98)
    assert site.sql("SELECT mbid::text FROM musicbrainz.changes WHERE change = 'removed'") == [(mbid(199),)]


def test_a_bad_line_is_booked_under_its_own_mbid_or_none(site):
    lines = [
        {"area": {"id": mbid(900)}, "id": mbid(n), "sort-name": "x", "name": "x", "type": "Person"}
        for n in range(1, 101)
    ]
    site.command("load", write_lines(site.folder / FIRST, {"artist": lines}, 100))

    cut_before_its_id = encode(lines[50])[:60]
    second = write_lines(site.folder / SECOND, {"artist": [*lines[:50], cut_before_its_id, *lines[51:]]}, 200)
    assert "line 51: not valid JSON" in site.command("load", second, "--prune", status=1).stderr
    assert site.count("artists") == 100

    bad_field = lines[50] | {"sort-name": 5}
    write_lines(second, {"artist": [*lines[:50], bad_field, *lines[51:-1]]}, 200)
    assert f"line 51 ({mbid(51)}): sort-name" in site.command("load", second, "--prune", status=1).stderr
    assert site.sql("SELECT mbid::text FROM musicbrainz.changes WHERE change = 'removed'") == [(mbid(100),)]


def test_each_real_artist_with_a_bad_field_is_named(site):
    artists = list(map(json.loads, (real_records() / "dump/artist.jsonl").read_bytes().splitlines()))
    lines = [each | {"sort-name": 5} for each in artists[:99]]
    (site.folder / "artist.jsonl").write_bytes(b"\n".join(map(encode, [artists[-1], *lines])))
    report = site.command("load", "artist.jsonl", "--dry-run", status=1).stderr
    assert [each["id"] for each in lines if f"({each['id']})" not in report] == []


@pytest.mark.parametrize("name", [FIRST, SECOND])
def test_an_archive_with_the_wrong_checksum_leaves_neither_its_rows_nor_its_version(site, server, name):
    def put(name, sequence):
        write_dump(server.full / name, {"labels": records(100), "artists": records(1)}, sequence=sequence)
        (server.full / "LATEST").write_text(name)

    put(FIRST, 100)
    sync(site, "--type", "labels,artists")
    put(SECOND, 200)
    wrong = archive("label", lines_of("labels", records(101, name="wrong")), sequence=999, block_size=5000)
    (server.full / SECOND / "label.tar.xz").write_bytes(wrong)
    result = sync(site, "--type", "labels,artists", status=1)
    assert ("checksum" in result["errors"][0], list(result["behind"])) == (True, ["labels"])
    assert "wrong" in site.names("labels")

    put(name, 100 if name == FIRST else 200)
    sync(site, *LABELS)
    assert site.names("labels") == [each["name"] for each in records(100)]
    assert_up_to_date(site, server)


def test_an_archive_that_stays_bad_is_not_downloaded_again_until_it_changes(site, server):
    release(server, FIRST, records(100))
    packed = server.full / FIRST / "label.tar.xz"
    good = packed.read_bytes()
    packed.write_bytes(good[:-50] + bytes(50))
    downloads = []
    for _ in range(3):
        assert "corrupt" in sync(site, *LABELS, status=1)["errors"][0]
        downloads.append(len(server.downloads()))
    assert downloads == [1, 1, 0]
    packed.write_bytes(good)
    assert sync(site)["totals"]["inserted"] == 100


@pytest.mark.parametrize(("refused", "downloads"), [(2, 0), (1100, 1)])
def test_refused_records_are_stored_once_their_constraint_has_gone(site, server, refused, downloads):
    site.command("migrate")
    site.sql("ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_x CHECK (name <> 'x')")
    release(server, FIRST, [record(5000), *records(refused, name="x")])
    sync(site, *LABELS, status=1)
    server.downloads()
    if not downloads:
        assert (
            f"{refused:,} of the records of {FIRST} were refused" in sync(site, status=1)["behind"]["labels"]
        )
    site.sql("ALTER TABLE musicbrainz.labels DROP CONSTRAINT no_x")
    sync(site)
    assert (site.count("labels"), len(server.downloads())) == (refused + 1, downloads)
    assert_up_to_date(site, server)


def test_a_line_that_cannot_be_read_is_reported_each_time_and_downloaded_once(site, server):
    write_lines(server.full / FIRST, {"area": [*areas(2), b"junk"]}, 100)
    sync(site, "--type", "areas", status=1)
    server.downloads()
    assert "1 of the lines" in sync(site, status=1)["behind"]["areas"]
    assert server.downloads() == []


@pytest.mark.parametrize(
    "damage",
    [
        "TRUNCATE musicbrainz.labels",
        "TRUNCATE musicbrainz.external_links",
        f"DELETE FROM musicbrainz.labels WHERE mbid < '{mbid(3)}'",
        "UPDATE musicbrainz.labels SET name = 'edited'",
    ],
)
def test_what_another_program_has_removed_or_overwritten_comes_back(site, server, damage):
    site.environment["METABRAINZ_TOKEN"] = TOKEN
    release(server, FIRST, records(3, external_links=[link("full")]))
    release_hourly(server, 101, [record(1, name="hourly", external_links=[link("hourly")])])
    sync(site, *LABELS)
    site.sql("ALTER TABLE musicbrainz.labels ADD own text; UPDATE musicbrainz.labels SET own = 'x'")
    assert_up_to_date(site, server)
    site.sql(damage)
    assert "another program" in sync(site)["stderr"]
    assert site.names("labels") == ["hourly", "Name 2", "Name 3"]
    assert site.sql("SELECT url FROM musicbrainz.external_links ORDER BY mbid") == [
        ("hourly",),
        ("full",),
        ("full",),
    ]
    assert_up_to_date(site, server)


def test_rewrite_mends_what_hourly_dumps_brought_too(site, server):
    site.environment["METABRAINZ_TOKEN"] = TOKEN
    write_lines(server.full / FIRST, {"release": albums(2)}, 100)
    write_lines(
        server.hourly / "json-dump-101", {"release": [albums(3)[0] | {"title": "Hourly"}, albums(3)[2]]}, 101
    )
    server.last_packet = 101
    sync(site, "--type", "releases")
    site.sql("UPDATE musicbrainz.tracks SET name = 'damaged'; DELETE FROM musicbrainz.changes")
    sync(site, "--rewrite")
    assert (site.names("tracks"), site.names("releases")) == (["Song"] * 3, ["Hourly", "Album", "Album"])
    assert site.count("changes") == 0
    assert_up_to_date(site, server)


@pytest.mark.parametrize("trouble", ["withdrawn midway", "missing"])
def test_one_types_failed_download_keeps_no_type_from_its_hourly_dumps(site, server, trouble):
    def dump(folder, sequence, artists, labels):
        write_dump(folder, {"artists": artists, "labels": labels}, sequence=sequence, block_size=2000)
        (folder.parent / "LATEST").write_text(folder.name)

    site.environment["METABRAINZ_TOKEN"] = TOKEN
    dump(server.full / FIRST, 100, records(2), records(300))
    sync(site, "--type", "artists,labels")
    dump(server.hourly / "json-dump-101", 101, records(1, name="101"), records(1, name="101"))
    dump(server.full / SECOND, 102, records(2, name="102"), records(300, name="102"))
    dump(server.hourly / "json-dump-103", 103, records(1, name="103"), records(1, name="103"))
    server.last_packet = 103
    packed = server.full / SECOND / "label.tar.xz"
    shutil.copy(packed, site.folder / "saved")
    if trouble == "missing":
        packed.unlink()
    else:
        server.mishaps = {f"{SECOND}/label.tar.xz": ["break", "withdrawn"]}
    result = sync(site, status=1)
    assert ("--allow-older" in result["stderr"], list(result["behind"])) == (False, ["labels"])
    assert (site.names("artists"), site.names("labels")[0]) == (["103", "102"], "103")

    shutil.copy(site.folder / "saved", packed)
    sync(site)
    assert site.names("labels") == ["103", *["102"] * 299]
