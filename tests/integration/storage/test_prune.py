import json

import pytest

from db.imports import pruning
from db.model.data_types import ARTISTS
from db.model.envelopes import Scope
from tests.support.messages import encode, file_complete, link, mbid, record, records, relation
from tests.support.storage import origin


def test_vanished_entities_go_with_their_links_and_the_relationships_only_they_listed(storage):
    site, staying = (
        storage.site,
        [record(2, relations=[relation(1, direction="backward")]), *records(98, first=3)],
    )
    going = record(1, relations=[relation(2, ended=True), relation(3)], external_links=[link("x")])
    storage.whole("artists", [going, *staying])
    storage.whole("artists", staying)
    assert storage.imports("artists")[0].vanished == 1

    assert "no terminal" in site.command("prune", "artists", status=2).stderr
    assert mbid(1) in site.command("prune", "artists", "--dry-run").stdout
    assert site.count("artists") == 100
    assert json.loads(site.command("prune", "artists", "--yes", "--json").stdout)["artists"]["removed"] == 1

    del site.model.latest["artists"][mbid(1)]
    assert not site.differences()
    assert (site.count("relationships"), storage.imports("artists")[0].vanished) == (1, 0)


def test_records_that_were_dead_lettered_or_came_since_are_spared(storage):
    storage.whole("artists", records(200))
    storage.whole("artists", [encode(record(1, name=5)), *records(196, first=5)])
    storage.write("artists", [record(2)])
    plan = pruning.plan(storage.database, ARTISTS, force=False)
    assert plan.vanished == 2
    storage.write("artists", [record(3)])
    assert pruning.remove(storage.database, plan).removed == 1
    assert storage.site.count("artists") == 199


@pytest.mark.parametrize(
    ("marker", "repeats", "refusal"),
    [
        ({"total_processed": 100}, 0, "shortfall"),
        ({"total_processed": None}, 0, "did not announce"),
        ({}, 1, "shortfall of 1"),
    ],
)
def test_it_refuses_an_import_that_may_have_missed_records_even_when_forced(
    storage, marker, repeats, refusal
):
    storage.whole("artists", records(100))
    storage.whole("artists", records(99) + records(repeats), **marker)
    report = storage.site.command("prune", "artists", "--yes", "--force", status=1).stdout
    assert refusal in report and "import 2" in report
    assert storage.site.count("artists") == 100


def test_without_a_complete_import_only_a_table_with_rows_is_refused(storage):
    storage.site.command("prune")
    storage.write("artists", records(1))
    assert storage.site.command("prune", status=1).stdout.count("no import has completed") == 1


def test_more_than_two_percent_needs_force(storage):
    storage.whole("artists", records(100))
    storage.whole("artists", records(97))
    assert "--force" in storage.site.command("prune", "artists", "--yes", status=1).stdout
    assert storage.site.count("artists") == 100
    storage.site.command("prune", "artists", "--yes", "--force")
    assert storage.site.count("artists") == 97


@pytest.mark.parametrize("lost_ones_were_in_the_half", [False, True])
def test_half_a_dump_does_not_make_up_for_the_losses_of_the_next(storage, lost_ones_were_in_the_half):
    storage.whole("artists", records(2000))
    storage.write("artists", records(1000))
    deleted, lost = range(500, 520), range(900, 920) if lost_ones_were_in_the_half else range(1500, 1520)
    storage.write("artists", [record(n) for n in range(1, 2001) if n not in deleted and n not in lost])
    storage.mark("artists", file_complete(1980))
    assert "two dumps" in storage.prune("artists").refusal
    assert storage.site.count("artists") == 2000


def test_a_refused_message_that_names_no_mbid_could_be_any_entity(storage):
    storage.whole("artists", records(100))
    storage.whole("artists", [*records(99), b'{"name": "cut sho'])
    assert "name no MBID" in storage.prune("artists").refusal


def test_a_dump_that_was_cut_short_does_not_make_the_next_file_whole(storage):
    storage.whole("artists", records(1000), headers=origin("whole"))
    storage.write("artists", records(990), headers=origin("cut"))
    storage.whole("artists", records(3), headers=origin("three"))
    assert (storage.prune("artists").problem, storage.site.count("artists")) == (None, 1000)


@pytest.mark.parametrize(
    ("headers", "marker", "size", "reason"),
    [
        (None, {}, 3, "under half"),
        (origin("k"), {}, 3, "under half"),
        (origin("k", "json-dump-5"), {}, 90, "hourly"),
        (origin("k", scope=Scope.UPDATE), {}, 90, "--partial"),
        (None, {"partial": True}, 90, "left records out"),
    ],
)
def test_an_update_leaves_the_last_verdict_in_force_and_its_records_are_spared(
    storage, headers, marker, size, reason
):
    storage.whole("artists", records(100))
    storage.whole("artists", records(98, first=3))
    storage.whole("artists", records(size, first=2), headers=headers, **marker)
    update, whole, _ = storage.imports("artists")
    assert (update.state, reason in update.reason, whole.vanished) == ("update", True, 1)
    assert storage.prune("artists", force=False).removed == 1
    assert storage.site.names("artists")[0] == "Name 2"


def test_whole_says_that_a_small_import_is_all_there_is(storage):
    storage.whole("artists", records(100))
    storage.whole("artists", records(3), headers=origin("k", scope=Scope.WHOLE))
    assert storage.prune("artists").removed == 97


def test_an_entity_that_a_foreign_key_holds_keeps_no_other(storage):
    site = storage.site
    storage.whole("artists", records(1000))
    storage.whole("artists", records(985))
    site.sql(
        f"CREATE TABLE fans (artist uuid REFERENCES musicbrainz.artists);"
        f" INSERT INTO fans VALUES ('{mbid(990)}')"
    )
    listed = json.loads(site.command("prune", "artists", "--dry-run", "--json").stdout)["artists"]["entities"]
    assert listed == {mbid(number): f"Name {number}" for number in range(986, 1001)}
    result = json.loads(site.command("prune", "artists", "--yes", "--json", status=1).stdout)["artists"]
    assert (result["removed"], list(result["kept"])) == (14, [mbid(990)])
    assert "fans_artist_fkey" in result["kept"][mbid(990)]
