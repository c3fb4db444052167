"""Merged MBIDs, from MusicBrainz's PostgreSQL dump."""

import json

import pytest

from tests.support.dumps import lines_of
from tests.support.exports import export, write_export
from tests.support.messages import mbid, records
from tests.support.mirror import FIRST, LABELS, SECOND, THIRD, release, sync
from tests.support.site import BIN

ROWS = "SELECT entity_type, mbid::text, new_mbid::text FROM musicbrainz.redirects ORDER BY 2"
MERGES = {"release_group": {mbid(11): mbid(1), mbid(12): mbid(1)}, "track": {mbid(13): mbid(2)}, "work": {}}
STORED = [
    ("release-group", mbid(11), mbid(1)),
    ("release-group", mbid(12), mbid(1)),
    ("track", mbid(13), mbid(2)),
]
LATER = {"release_group": {mbid(11): mbid(3)}, "track": {mbid(13): mbid(2)}}


def test_each_export_leaves_exactly_its_redirects_and_an_older_one_changes_nothing(site):
    first, second = write_export(site.folder / FIRST, MERGES), write_export(site.folder / SECOND, LATER)
    assert "--redirects" in site.command("load", first, status=2).stderr
    assert "3 merged" in site.command("load", "--redirects", first, "--dry-run").stdout
    assert "3 stored" in site.command("load", "--redirects", first).stdout
    assert site.sql(ROWS) == STORED
    resolved = site.sql(
        "SELECT musicbrainz.resolve(%s)::text, musicbrainz.resolve(%s)::text", [mbid(12), mbid(5)]
    )
    assert resolved == [(mbid(1), mbid(5))]

    untouched = "SELECT xmin::text FROM musicbrainz.redirects WHERE entity_type = 'track'"
    before = site.sql(untouched)
    (second.parent / "label.jsonl").write_bytes(lines_of("labels", records(4)))
    result = json.loads(site.command("load", second.parent, "--redirects", "--json").stdout)["redirects"]
    assert site.count("labels") == 4
    assert result == {"export": SECOND, "rows": 2, "added": 1, "removed": 2}
    assert "newer export" in site.command("load", "--redirects", "-", stdin=first.read_bytes()).stderr
    assert (site.sql(ROWS), site.sql(untouched)) == (
        [("release-group", mbid(11), mbid(3)), STORED[2]],
        before,
    )
    site.command("load", "--redirects", first, "--allow-older")
    assert site.sql(ROWS) == STORED


def test_a_bad_export_changes_nothing(site):
    site.command("load", "--redirects", write_export(site.folder / FIRST, MERGES))
    path = write_export(site.folder / SECOND, LATER)
    good = path.read_bytes()
    path.write_bytes(export({"work": {mbid(20): mbid(21)}}))
    assert "another checksum" in site.command("load", "--redirects", path, status=1).stderr
    (path.parent / "SHA256SUMS").unlink()
    for content, cause in [
        (good[:-5], "truncated"),
        (good[:-3] + bytes(3), "Invalid data"),
        (b"Not found", "not packed with bzip2"),
        (export({}), "without merged MBIDs"),
        (export(LATER, track=b""), "track lacks the id"),
        (export(LATER, track=b"x\t1\n"), "other columns"),
        (export(LATER, track=None), "does not follow"),
    ]:
        path.write_bytes(content)
        assert cause in site.command("load", "--redirects", path, status=1).stderr
    assert site.sql(ROWS) == STORED


@pytest.fixture
def exports(site, server):
    site.environment["MUSICBRAINZ_EXPORT_URL"] = f"{server.url}/dumps/export"
    release(server, FIRST, records(5))
    return server.full / "export"


def downloads(server):
    requests, server.requests = server.requests, []
    return sum(each.method == "GET" and each.path.endswith(".bz2") for each in requests)


def test_sync_remembers_them_and_fetches_each_export_once(site, server, exports):
    write_export(exports / FIRST, MERGES)
    assert "more to download" in sync(site, *LABELS, "--redirects", "--dry-run")["stderr"]
    server.mishaps["mbdump.tar.bz2"] = ["break"]
    sync(site, *LABELS, "--redirects")
    assert (site.sql(ROWS), downloads(server)) == (STORED, 2)
    sync(site)
    assert downloads(server) == 0
    site.sql("TRUNCATE musicbrainz.redirects")
    sync(site)
    assert site.sql(ROWS) == STORED
    write_export(exports / SECOND, LATER)
    assert sync(site)["redirects"]["rows"] == 2
    write_export(exports / THIRD, MERGES)
    sync(site, "--no-redirects")
    sync(site)
    assert site.count("redirects") == 2


def test_their_failure_costs_the_mirror_nothing_and_a_bad_file_is_not_fetched_again(site, server, exports):
    write_export(exports / FIRST, MERGES).write_bytes(export(LATER))
    assert "left as they were" in sync(site, *LABELS, "--redirects", status=1)["stderr"]
    assert (site.count("labels"), site.count("redirects"), downloads(server)) == (5, 0, 1)
    release(server, SECOND, records(6), sequence=200)
    service = site.start(command=(BIN / "brainztableinator", "sync", "--watch"), healthy=False)
    service.wait_until("labels", state="idle", inserted=1)
    service.wait_for("healthy")
    assert "once a day" in sync(site, status=1)["stderr"]
    assert downloads(server) == 0
    service.stop()
    write_export(exports / FIRST, MERGES)
    sync(site)
    assert site.sql(ROWS) == STORED
