"""`sync` and downloads, against a stand-in for MusicBrainz's servers."""

import re
import shutil
import ssl

import psutil
import pytest

from tests.support.catalogue_model import CatalogueModel
from tests.support.certificates import make_certificates
from tests.support.dump_server import TOKEN, DumpServer
from tests.support.messages import mbid, record, records
from tests.support.mirror import FIRST, LABELS, SECOND, release, release_hourly, sync, write_lines
from tests.support.service import Client
from tests.support.site import ROOT
from tests.support.waiting import eventually


def test_a_mirror_follows_full_and_hourly_dumps_and_downloads_nothing_twice(site, server, editions):
    model = CatalogueModel()

    def publish_edition(number):
        shutil.copytree(editions[number], server.full / editions[number].name)
        (server.full / "LATEST").write_text(editions[number].name)

    def assert_exact():
        with site.connect() as connection:
            assert not model.differences(connection)

    publish_edition(0)
    assert re.search(r"has [\d.]+ [kM]B to download", sync(site, "--dry-run")["stderr"])
    assert (server.downloads(), site.value("SELECT to_regnamespace('musicbrainz')")) == ([], None)
    sync(site)
    model.read_edition(editions.content[0])
    assert_exact()
    assert {each.headers["User-Agent"].split("/")[0] for each in server.downloads()} == {"brainztableinator"}
    assert "up to date" in site.command("sync").stdout
    assert server.downloads() == []

    editions.content[1].write_hourly(server.hourly, editions.content[0], 190_002)
    server.last_packet = 190_003
    assert sync(site, METABRAINZ_TOKEN=TOKEN)["types"]["releases"]["dump"] == "json-dump-190002"
    model.read_edition(editions.content[1])
    assert_exact()
    server.downloads()

    publish_edition(2)
    sync(site, METABRAINZ_TOKEN=TOKEN)
    model.read_edition(editions.content[2], prunes=True)
    assert_exact()
    assert len(server.downloads()) == 11


def test_it_remembers_its_types_and_core_and_prunes_unless_told_not_to(site, server):
    release(server, FIRST, records(100))
    sync(site, *LABELS, "--core")
    release(server, SECOND, records(99), sequence=200)
    assert list(sync(site, "--no-prune")["records"]) == ["labels"]
    assert (site.count("labels"), site.value("SELECT to_regclass('musicbrainz.tracks')")) == (100, None)
    assert sync(site)["types"]["labels"]["removed"] == 1
    assert sync(site, "--catalogue")["totals"]["updated"] == 99


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_download_survives_breaks_stalls_redirects_and_a_busy_server(site, server, knows_ranges):
    release(server, FIRST, records(500))
    server.knows_ranges = knows_ranges
    server.mishaps = {"label.tar.xz": ["redirect", "break", "busy", "stall"], "LATEST": ["busy"]}
    assert sync(site, *LABELS)["checksums_compared"] == 1
    assert site.count("labels") == 500
    assert [bool(each.headers["Range"]) for each in server.downloads()] == [False, False, True, True, True]


@pytest.mark.parametrize(
    "trouble", ["no checksums yet", "not listed yet", "half uploaded", "withdrawn", "replaced"]
)
def test_a_dump_that_is_not_all_there_is_tried_again_and_never_taken_for_whole(site, server, trouble):
    release(server, FIRST, records(500))
    sync(site, *LABELS)
    release(server, SECOND, records(499), sequence=200)
    sums, packed = server.full / SECOND / "SHA256SUMS", server.full / SECOND / "label.tar.xz"
    match trouble:
        case "no checksums yet":
            sums.unlink()
        case "not listed yet":
            sums.write_text(sums.read_text().replace("label", "area"))
        case "half uploaded":
            packed.write_bytes(packed.read_bytes()[:2000])
        case "withdrawn":
            server.mishaps = {"label.tar.xz": ["break", "withdrawn"]}
        case "replaced":
            server.mishaps = {
                "label.tar.xz": ["break", lambda: release(server, SECOND, records(495, first=3), 200)]
            }
    assert "again" in sync(site, status=1)["errors"][0]
    assert site.count("labels") == 500
    release(server, SECOND, records(499), sequence=200)
    assert sync(site)["types"]["labels"]["removed"] == 1


def test_an_hourly_archive_that_appears_late_is_not_missed_and_undoes_nothing(site, server):
    (token_file := site.folder / "token").write_text(f"{TOKEN}\r\n")
    site.environment["METABRAINZ_TOKEN_FILE"] = str(token_file)
    release(server, FIRST, records(3))
    release_hourly(server, 103, [record(1, name="later")])
    sync(site, *LABELS)
    release_hourly(server, 102, records(2, name="late"))
    server.downloads()
    sync(site)
    assert site.names("labels") == ["later", "late", "Name 3"]
    assert [each.path for each in server.downloads()] == ["/api/json-dumps/json-dump-102/label.tar.xz"]

    release(server, SECOND, records(3, name="full"), sequence=102)
    sync(site)
    assert site.names("labels") == ["later", "full", "full"]
    server.requests.clear()
    sync(site)
    assert not [each for each in server.requests if "json-dump" in each.path]  # the gap at 101 is closed


def test_a_line_that_an_hourly_dump_gave_to_a_recording_on_a_track_is_no_removal(site, server):
    on_track, alone = ({"id": mbid(number), "title": "Song"} for number in (5, 6))
    lines = {
        "release": [{"id": mbid(1), "title": "Album", "media": [{"tracks": [{"recording": on_track}]}]}],
        "recording": [alone],
    }

    write_lines(server.full / FIRST, lines, 100)
    write_lines(server.hourly / "json-dump-101", {"recording": [on_track | {"title": "Renamed"}]}, 101)
    server.last_packet = 101
    sync(site, "--type", "releases,recordings", METABRAINZ_TOKEN=TOKEN)
    assert site.names("recordings") == ["Renamed", "Song"]
    write_lines(server.full / SECOND, lines, 200)
    sync(site)
    assert site.names("recordings") == ["Song", "Song"]
    assert site.sql("SELECT change FROM musicbrainz.changes") == [("changed",)] * 2


def test_a_wrong_token_is_named_and_no_token_is_shown(site, server):
    release(server, FIRST, records(3))
    result = sync(site, *LABELS, status=1, METABRAINZ_TOKEN="wrong-t0ken")
    assert ("METABRAINZ_TOKEN" in result["errors"][0], "wrong-t0ken" in str(result)) == (True, False)
    release_hourly(server, 101, records(3))
    (server.hourly / "json-dump-101/label.tar.xz").write_bytes(b"<html>")
    assert "json-dump-101/label.tar.xz is" in sync(site, status=1, METABRAINZ_TOKEN=TOKEN)["errors"][0]
    assert TOKEN not in site.command("check", "--settings", METABRAINZ_TOKEN=TOKEN).stdout


@pytest.mark.cold
def test_watch_keeps_up_and_says_how_it_is_doing(site, server):
    release(server, FIRST, records(3))
    watching = site.launch("sync", "--watch", *LABELS, SYNC_INTERVAL=0.2, METABRAINZ_TOKEN=TOKEN)
    page = Client(site.settings.health_port)
    assert page.wait_until("labels", dump=FIRST, healthy=True)["dump_age_seconds"] is not None
    release_hourly(server, 101, [record(1, name="hourly")])
    page.wait_until("labels", dump="json-dump-101")
    assert 'dump_info{dump="json-dump-101",type="labels"} 1' in page.request("/metrics")[1]
    assert "json-dump-101" in site.command("status").stdout
    (server.full / "LATEST").write_text("<html>")
    page.wait_for_reason("labels", "MUSICBRAINZ_DUMPS_URL")
    family = {each.pid for each in psutil.Process().children(recursive=True)}
    commands = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"]) if each.pid in family]
    shown = page.request("/progress")[1] + str(commands)
    release(server, SECOND, records(3), sequence=200)
    page.wait_until("labels", dump=SECOND, healthy=True)
    watching.terminate()
    assert TOKEN not in shown + watching.communicate(timeout=10)[0]
    assert watching.returncode == 0


def test_load_takes_an_address_verifies_its_certificate_and_uses_a_proxy(site, server, programs):
    make_certificates(programs / "bin/openssl", site.folder)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(site.folder / "server.pem", site.folder / "server.key")
    secure = site.closing(DumpServer(site.folder, tls))
    release(secure, FIRST, records(3))
    folder = f"{secure.url}/dumps/{FIRST}"
    assert "bad certificate" in site.command("load", f"{folder}/label.tar.xz", status=1).stderr
    for address in (f"{folder}/label.tar.xz", folder):
        assert (
            "checksum was right"
            in site.command("load", address, "--rewrite", SSL_CERT_FILE=site.folder / "ca.pem").stdout
        )
    site.command("load", f"http://127.0.0.1:1/dumps/{FIRST}/", "--rewrite", http_proxy=server.url)
    assert server.downloads()[0].target.startswith("http://127.0.0.1:1/")


def test_a_reader_that_polls_changes_as_documented_misses_none(site):
    [query] = re.findall(
        r"```sql\n([^`]*musicbrainz\.changes[^`]*)```", (ROOT / "docs/mirror.md").read_text(), re.DOTALL
    )
    seen, bookmark = [], "0"

    def poll():
        nonlocal bookmark
        rows = site.sql(query.replace(":bookmark", "%(bookmark)s"), {"bookmark": bookmark})
        seen.extend((entity_type, str(entity), change) for _, entity_type, entity, change in rows)
        bookmark = str(rows[-1][0]) if rows else bookmark
        return seen

    service = site.start()
    site.publish_dump({"labels": records(1), "artists": records(1)})
    site.assert_exact()
    site.sql(
        "INSERT INTO musicbrainz.changes VALUES (1, now() - interval '31 days', 'label', %s, 'added', '0')",
        [mbid(9)],
    )
    # The label's change is logged first, and committed last.
    site.add_trigger("labels", "PERFORM pg_advisory_xact_lock(7)", "AFTER INSERT OR UPDATE")
    with site.connect() as holding:
        holding.execute("SELECT pg_advisory_lock(7)")
        site.publish_dump({"labels": [record(1, name="edited")]})
        eventually(lambda: site.value("SELECT count(*) FROM pg_locks WHERE objid = 7 AND NOT granted"))
        site.publish("artists", [record(2)])
        service.wait_until("artists", inserted=2)
        assert poll() == []
    assert eventually(lambda: len(poll()) == 2 and seen) == [
        ("label", mbid(1), "changed"),
        ("artist", mbid(2), "added"),
    ]
    eventually(lambda: site.count("changes") == 2)
