"""What an earlier release really wrote opens whole: its database, queues, dead letters and `local` folder."""

import json
import shutil
import subprocess
import sys

import pytest

from procs.runtime.settings import load_settings
from tests.support.catalogue_model import TABLES, CatalogueModel
from tests.support.dump_server import TOKEN
from tests.support.dumps import write_dump
from tests.support.local import Local
from tests.support.messages import encode, extraction_complete, record, records
from tests.support.needs import need
from tests.support.pages import take_changes
from tests.support.service import supervisorctl
from tests.support.site import ROOT, Site
from tests.support.waiting import eventually
from tests.support.workload import generate, next_dump

SCHEMA_2, SCHEMA_3 = "7ec7e61", "4fb98fc"
ROWS = "SELECT mbid, created_at, updated_at FROM musicbrainz.releases ORDER BY 1"


def check_out(commit, folder):
    packed = subprocess.run(["git", "-C", ROOT, "archive", commit, "db", "procs"], capture_output=True)
    need(packed.returncode == 0, f"the commit {commit} in git's history")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    return {"program": [sys.executable, "-P", "-m", "procs.cli"], "PYTHONPATH": str(folder)}


def server_environment(local):
    exports = (local.folder / "settings.sh").read_text().splitlines()
    return dict(line.removeprefix("export ").split("=", 1) for line in exports)


def test_what_schema_version_2_left_opens_whole(tmp_path, programs):
    earlier, local = check_out(SCHEMA_2, tmp_path / "earlier"), Local(tmp_path / "data")
    first = generate(1000, seed=1)
    with local.running(**earlier) as process:
        local.wait_for_line(process, "Serving")
        site = Site(server_environment(local), is_own=False)
        site.declare()
        site.publish_dump(first | {"labels": (labels := [*first["labels"], *records(2)])})
        site.publish("labels", [extraction_complete("20261230-001001", labels=len(labels))])
        local.page.wait_until("labels", complete=True)
        site.sql("ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_x CHECK (name NOT LIKE 'x%')")
        letters = [record(1, name="x, and then overtaken"), record(2, name="x")]
        site.publish("labels", list(map(encode, letters)))
        local.page.wait_until("labels", dead_lettered=2)
        eventually(lambda: not site.differences())
        site.sql(
            "UPDATE musicbrainz.labels SET data = '{}', name = 'edited' WHERE mbid = %s", [labels[0]["id"]]
        )

        supervisorctl(
            "-c",
            ROOT / "supervisor.conf",
            "-s",
            f"unix://{local.environment['CONTROL_SOCKET']}",
            "stop",
            "all",
        )
        second = next_dump(first, 0.3, seed=1)
        site.publish_dump({kind: second[kind] for kind in ("artists", "release-groups")})
        site.publish("labels", [labels[0], record(1)])
        releases = site.sql(ROWS)
        assert site.value("SELECT max(version) FROM musicbrainz.ingest_migrations") == 2

    with local.running() as process:
        local.wait_for_line(process, "Serving")
        site.settings = load_settings(server_environment(local))
        eventually(lambda: not site.differences())
        assert local.page.wait_until("artists", shortfall=0, progress=1)["imports"][0]["state"] == "whole"
        assert "before the upgrade" in local.command("prune", "releases").stdout

        site.sql("ALTER TABLE musicbrainz.labels DROP CONSTRAINT no_x")
        local.page.wait_until("labels", unchanged=1)
        replayed = json.loads(local.command("dlq", "replay", "labels", "--json").stdout)["types"]["labels"]
        assert (replayed["replayed"], replayed["superseded"]) == (1, 1)
        site.model.receive("labels", letters[1:])

        site.publish_dump({"releases": first["releases"]})
        local.page.wait_until("releases", unchanged=len(first["releases"]))
        assert (site.differences(), site.sql(ROWS)) == ([], releases)
        assert local.command("verify").returncode == 0
        older = write_dump(tmp_path / "20261226-001001", {"labels": [record(1, name="older")]})
        assert "older than 20261230-001001" in local.command("load", older).stderr


@pytest.mark.parametrize("has_newer_dump", [False, True])
def test_a_mirror_that_schema_version_3_left_opens_whole_and_is_filled_in_quietly(
    site, server, editions, tmp_path, has_newer_dump
):
    earlier, model = check_out(SCHEMA_3, tmp_path / "earlier"), CatalogueModel()

    def release(number):
        shutil.copytree(editions[number], server.full / editions[number].name)
        (server.full / "LATEST").write_text(editions[number].name)

    def recordings():
        columns = "mbid, name, disambiguation, length_ms, video, artist_credit, artist_mbids, isrcs"
        columns += ", first_release_date"
        return site.sql(f"SELECT {columns} FROM musicbrainz.recordings ORDER BY 1")

    def moments():
        return {
            mbid: moment
            for table in TABLES.values()
            for mbid, moment in site.sql(f"SELECT mbid::text, updated_at FROM musicbrainz.{table}")
        }

    release(0)
    editions.content[1].write_hourly(server.hourly, editions.content[0], 190_001)
    server.last_packet = 190_001
    site.environment["METABRAINZ_TOKEN"] = TOKEN
    program, *arguments = earlier["program"]
    site.command(*arguments, "sync", program=program, PYTHONPATH=earlier["PYTHONPATH"])
    assert site.value("SELECT max(version) FROM musicbrainz.ingest_migrations") == 3
    site.sql(
        "GRANT SELECT ON musicbrainz.recordings TO PUBLIC; CREATE VIEW mine AS TABLE musicbrainz.recordings"
    )
    before, moments_before = recordings(), moments()
    site.sql("DELETE FROM musicbrainz.changes")

    assert "view mine depends" in site.command("migrate", status=1).stderr
    site.sql("DROP VIEW mine")
    site.command("migrate")
    assert recordings() == before
    assert site.value("SELECT has_table_privilege('public', 'musicbrainz.recordings', 'SELECT')")

    if has_newer_dump:
        release(2)
    assert "up to date" not in site.command("sync", "--no-prune").stdout
    for edition in editions.content[: 2 + has_newer_dump]:
        model.read_edition(edition)
    listed = take_changes(site).keys()
    moved = {mbid for mbid, moment in moments().items() if moments_before.get(mbid) != moment}
    if has_newer_dump:
        edited = _edited(*editions.content[1:])
        assert moved <= edited and moved <= listed
        assert _edited(*editions.content[1:], keys=("name", "title", "date", "asin", "isnis")) <= moved
        assert 0 < len(listed) < len(before) / 10
    else:
        assert (moved, set(listed)) == (set(), set())
        with site.connect() as connection:
            assert not model.differences(connection)
        site.command("verify")
    assert "up to date" in site.command("sync", "--no-prune").stdout


def _edited(before, after, keys=None):
    def lines(edition):
        return {
            line["id"]: {key: line.get(key) for key in keys or line}
            for kind in TABLES
            for line in edition.entities(kind)
        }

    earlier = lines(before)
    return {mbid for mbid, line in lines(after).items() if earlier.get(mbid) != line}
