"""What an earlier release really wrote opens whole: its database, queues, dead letters and `local` folder."""

import json
import shutil
import subprocess
import sys

from procs.runtime.settings import load_settings
from tests.support.catalogue_model import CatalogueModel
from tests.support.dump_server import TOKEN
from tests.support.dumps import write_dump
from tests.support.local import Local
from tests.support.messages import encode, extraction_complete, record, records
from tests.support.needs import need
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


def test_a_mirror_that_schema_version_3_left_opens_whole_and_only_what_it_lacks_is_fetched(
    site, server, editions, tmp_path
):
    earlier, model = check_out(SCHEMA_3, tmp_path / "earlier"), CatalogueModel()
    shutil.copytree(editions[0], server.full / editions[0].name)
    (server.full / "LATEST").write_text(editions[0].name)
    editions.content[1].write_hourly(server.hourly, editions.content[0], 190_001)
    server.last_packet = 190_001
    site.environment["METABRAINZ_TOKEN"] = TOKEN
    program, *arguments = earlier["program"]
    site.command(*arguments, "sync", program=program, PYTHONPATH=earlier["PYTHONPATH"])
    assert site.value("SELECT max(version) FROM musicbrainz.ingest_migrations") == 3
    site.sql("TRUNCATE musicbrainz.labels")
    releases = site.sql(ROWS)
    server.downloads()

    site.command("sync")
    assert {each.path.rpartition("/")[2] for each in server.downloads()} == {"label.tar.xz"}
    for edition in editions.content[:2]:
        model.read_edition(edition)
    with site.connect() as connection:
        assert (model.differences(connection), site.sql(ROWS)) == ([], releases)
    assert "up to date" in site.command("sync").stdout
