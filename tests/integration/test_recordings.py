"""Recordings that move, merge and differ between the lines that hold them, and what `changes` says of it."""

import json
import os
import random
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from db.model.data_types import ALL_TYPES
from db.model.envelopes import Scope
from procs.dumps.events import BadLines, Failed
from procs.dumps.finding import Wanted, find_sources
from procs.dumps.loading.load import Loader
from procs.dumps.loading.reporting import Reporting
from procs.dumps.options import LoadOptions
from procs.runtime.forking import fork_server
from tests.support.catalogue_model import CatalogueModel
from tests.support.messages import mbid
from tests.support.mirror import FIRST, SECOND, THIRD, areas, write_lines
from tests.support.pages import pages, stale_since, take_changes

SONG, OTHER_SONG, SINGER = mbid(100), mbid(101), mbid(900)


def song(identifier=SONG, title="Song", *relations):
    return {"id": identifier, "title": title, "video": False, "relations": list(relations)}


def album(number, *songs):
    tracks = [{"title": "Track", "position": at, "recording": each} for at, each in enumerate(songs, 1)]
    return {"id": mbid(number), "title": "Album", "media": [{"tracks": tracks}]}


def related(kind, target, direction="backward", **details):
    return {"type": "vocal", "target-type": kind, kind: {"id": target}, "direction": direction, **details}


def linked(url):
    return {"type": "free streaming", "target-type": "url", "url": {"resource": url}}


def load(site, name, sequence, *arguments, status=0, **lines):
    return site.command("load", write_lines(site.folder / name, lines, sequence), *arguments, status=status)


class World:
    """MusicBrainz as it changes. Some releases have a copy of a recording that is not its latest."""

    def __init__(self, seed):
        self.rnd = rnd = random.Random(seed)
        self.songs = {mbid(n): self.new_version(mbid(n)) for n in range(100, 112)}
        self.albums = {n: rnd.sample(list(self.songs), 3) for n in range(1, 6)}
        self.stale = {}

    def new_version(self, identifier):
        rnd = self.rnd
        relations = [
            linked(f"https://example.org/{rnd.randrange(3)}"),
            related("artist", SINGER, ended=rnd.random() < 0.3),
            related("recording", mbid(rnd.randrange(112, 115)), "forward"),
        ]
        return song(identifier, f"Take {rnd.randrange(3)}", *rnd.sample(relations, rnd.randrange(4)))

    def change(self):
        rnd = self.rnd
        number, one, other = rnd.choice(list(self.albums)), *rnd.sample(list(self.songs), 2)
        match rnd.choice(
            ["edit", "edit", "differ", "differ", "agree", "add", "drop", "merge", "new", "delete"]
        ):
            case "edit":
                self.songs[one] = self.new_version(one)
            case "differ" if self.albums[number]:
                held = rnd.choice(self.albums[number])
                self.stale[number, held] = self.new_version(held)
            case "agree":
                self.stale.clear()
            case "add":
                self.albums[number].append(one)
            case "drop":
                del self.albums[number][:1]
            case "merge" if len(self.songs) > 6:
                del self.songs[one]
                self.albums = {n: [other if s == one else s for s in held] for n, held in self.albums.items()}
            case "new":
                self.albums[max(self.albums) + 1] = [one, other]
            case "delete" if len(self.albums) > 3:
                del self.albums[number]

    def lines(self, *, is_hourly=False):
        on_tracks = {each for held in self.albums.values() for each in held}
        lines = {
            "release": [
                album(n, *(self.stale.get((n, s), self.songs[s]) for s in held))
                for n, held in self.albums.items()
            ],
            "recording": [line for each, line in self.songs.items() if is_hourly or each not in on_tracks],
        }
        if is_hourly:
            return {kind: self.rnd.sample(all_lines, 2) for kind, all_lines in lines.items()}
        # These keep any loss within what may be pruned.
        lines["release"] += [album(n) for n in range(1000, 1300)]
        lines["recording"] += [song(mbid(n)) for n in range(2000, 2400)]
        return lines


@pytest.mark.parametrize("seed", range(int(os.getenv("EXAMPLES") or 3)))
def test_any_history_leaves_the_models_recordings_and_lists_all_that_it_has_changed(site, seed):
    world, model = World(seed), CatalogueModel()
    site.command("migrate", "--catalogue")

    def read(name, sequence, lines, *, prunes=False):
        folder = write_lines(site.folder / name, lines, sequence)
        sources = find_sources([str(folder)], Wanted(ALL_TYPES.values())).sources
        options = LoadOptions(prune=prunes, scope=Scope.UNSTATED)
        reporting = Reporting(ALL_TYPES.values(), print)
        with closing(Loader(site.settings, site.database(), reporting, options)) as loader:
            assert not [e for e in loader.load_named(sources, options) if isinstance(e, Failed | BadLines)]
        for kind, each in lines.items():
            model.read(kind, each, prunes=prunes, age=sequence)
        with site.connect() as connection:
            assert not model.differences(connection)

    def dump_name(step):
        return f"{datetime(2027, 1, 2) + timedelta(days=4 * step):%Y%m%d-%H%M%S}"

    with fork_server("procs.dumps.loading.workers"):
        for step in range(9):
            before = pages(site)
            for _ in range(world.rnd.randrange(1, 5)):
                world.change()
            if 0 < step < 8 and world.rnd.random() < 0.4:
                read(f"json-dump-{100 + step}", 100 + step, world.lines(is_hourly=True))
            else:
                read(dump_name(step), 100 + step, world.lines(), prunes=step == 8 or world.rnd.random() < 0.5)
            listed = take_changes(site)
            assert stale_since(site, before) <= listed.keys() if step else not listed
            assert not [each for each in listed.values() if {"added", "removed"} <= set(each)]

        versions = "SELECT ctid::text, xmin::text FROM musicbrainz.recordings ORDER BY 1"
        before = site.sql(versions)
        read(dump_name(9), 109, world.lines(), prunes=True)
        assert (site.sql(versions), take_changes(site)) == (before, {})
    site.command("verify")


@pytest.mark.parametrize("goes", [0, 1])
def test_a_copy_that_has_lost_wins_once_its_rival_is_gone_although_its_line_is_unchanged(site, goes):
    albums = [
        album(1, song(SONG, "One", linked("https://example.org/One"))),
        album(2, song(SONG, "Two", linked("https://example.org/Two"))),
    ]
    load(site, FIRST, 100, release=albums)
    del albums[goes]
    load(site, SECOND, 200, release=albums)
    title = ["Two", "One"][goes]
    assert site.names("recordings") == [title]
    assert site.sql("SELECT url FROM musicbrainz.external_links") == [(f"https://example.org/{title}",)]


@pytest.mark.parametrize(
    "hourly", [{"recording": [song(title="Newest")]}, {"release": [album(2, song(title="Newest"))]}]
)
def test_a_full_dump_that_comes_after_a_newer_hourly_one_does_not_take_a_recording_back(site, hourly):
    load(site, FIRST, 100, release=[album(1, song())])
    load(site, "json-dump-201", 201, **hourly)
    load(site, SECOND, 200, release=[album(1, song(title="Newer"))], recording=[song(OTHER_SONG, "Other")])
    assert site.names("recordings") == ["Newest", "Other"]
    load(site, THIRD, 300, release=[album(1, song(title="Newer"))])
    assert site.names("recordings") == ["Newer", "Other"]
    load(site, FIRST, 100, "--allow-older", release=[album(1, song())])
    assert site.names("recordings") == ["Song", "Other"]


def test_a_recording_that_leaves_its_track_waits_for_the_rest_of_the_dump(site):
    load(site, FIRST, 100, release=[album(1, song(), song(OTHER_SONG))], recording=[song(mbid(5))])
    lines = {"release": [album(1)], "recording": [song(mbid(5)), song()]}
    folder = write_lines(site.folder / SECOND, lines, 200)
    (folder / "recording.tar.xz").write_bytes((folder / "recording.tar.xz").read_bytes()[:-20])
    site.command("load", folder, status=1)
    assert site.count("recordings") == 3
    load(site, SECOND, 200, **lines)
    assert take_changes(site) == {mbid(1): ["changed"], OTHER_SONG: ["removed"]}


def test_a_relationship_that_comes_ends_or_goes_lists_both_of_its_ends(site):
    load(
        site,
        FIRST,
        100,
        release=[album(1, song())],
        artist=[{"id": SINGER, "name": "Singer", "gender": None}],
    )
    for packet, details in enumerate([[{}], [{"ended": True}], []], 101):
        relations = [related("recording", SONG, "forward", **each) for each in details]
        load(
            site,
            f"json-dump-{packet}",
            packet,
            artist=[{"id": SINGER, "name": "Singer", "gender": None, "relations": relations}],
        )
        assert take_changes(site) == {SINGER: ["changed"], SONG: ["changed"]}


def test_the_order_of_a_recordings_relations_is_no_change(site):
    relations = [linked("https://example.org/1"), linked("https://example.org/2"), related("artist", SINGER)]
    load(site, FIRST, 100, release=[album(1, song(SONG, "Song", *relations))])
    versions = (
        "SELECT xmin::text FROM musicbrainz.releases UNION ALL SELECT xmin::text FROM musicbrainz.recordings"
    )
    before = site.sql(versions)
    load(site, SECOND, 200, release=[album(1, song(SONG, "Song", *reversed(relations)))])
    assert site.sql(versions) == before


@pytest.mark.parametrize("rule", [None, "ADD CHECK (name <> 'x')", "ALTER video SET NOT NULL"])
def test_a_recording_that_cannot_be_stored_costs_only_its_release_even_in_a_first_load(site, rule):
    site.command("migrate", "--catalogue")
    unindexable = linked("https://example.org/" + random.Random(1).randbytes(3000).hex())
    bad = [
        song(mbid(102), "a\0b"),
        song(mbid(103), "Song", unindexable),
        song("no MBID"),
        song(mbid(104)) | {"length": 2**31},
        song(mbid(105)) | {"artist-credit": [{"name": "x", "artist": {"id": "x"}}]},
    ]
    if rule:
        site.sql(f"ALTER TABLE musicbrainz.recordings {rule}")
        bad = [song(mbid(106), "x") | {"video": None}]
    albums = [album(1, song()), *(album(n, each) for n, each in enumerate(bad, 2))]
    done = load(site, FIRST, 100, "--json", status=1, release=albums)
    assert json.loads(done.stdout)["bad_lines"] == len(bad)
    assert (site.count("releases"), site.count("tracks"), site.names("recordings")) == (1, 1, ["Song"])


def test_recordings_that_were_deleted_by_hand_are_found_and_come_back(site):
    folder = write_lines(
        site.folder / FIRST, {"release": [album(1, song(SONG, "Song", linked("https://a.example")))]}, 100
    )
    site.command("load", folder)
    for table in ("recordings", "external_links"):
        site.sql(f"DELETE FROM musicbrainz.{table}")
        assert (
            json.loads(site.command("verify", "--json", status=1).stdout)["types"]["recordings"]["damaged"]
            == 1
        )
        site.command("load", folder)
        assert site.count(table) == 1
    site.sql(f"INSERT INTO musicbrainz.recordings (mbid, name) VALUES ('{OTHER_SONG}', 'Stray')")
    site.command("verify", "--repair")
    assert site.names("recordings") == ["Song"]


def test_a_dump_that_breaks_off_settles_nothing(site):
    albums = [album(1, song(title="One")), album(2, song(title="Two"))]
    load(site, FIRST, 100, release=albums)
    [stored] = site.names("recordings")
    albums.sort(key=lambda each: stored in json.dumps(each))
    lines = [
        albums[0],
        *(album(n) | {"annotation": random.Random(n).randbytes(200).hex()} for n in range(3, 200)),
        albums[1],
    ]
    archive = (
        write_lines(site.folder / SECOND, {"release": lines, "area": areas(1)}, 200, block_size=3000)
        / "release.tar.xz"
    )
    archive.write_bytes(archive.read_bytes()[:30_000])
    site.command("load", archive.parent, status=1)
    assert (site.names("recordings"), site.count("releases") > 2) == ([stored], True)
