import json

import pytest

from db import prune
from db.data_types import ARTISTS
from tests.support.messages import encode, file_complete, link, mbid, record, records, relation


def whole_import(storage, messages, **marker):
    storage.write("artists", messages)
    storage.mark("artists", file_complete(len(messages)) | marker)


def test_vanished_entities_go_with_their_links_and_the_relationships_only_they_listed(storage):
    site, staying = (
        storage.site,
        [record(2, relations=[relation(1, direction="backward")]), *records(98, first=3)],
    )
    going = record(1, relations=[relation(2, ended=True), relation(3)], external_links=[link("x")])
    whole_import(storage, [going, *staying])
    whole_import(storage, staying)
    assert storage.imports("artists")[0].vanished == 1

    assert "no terminal" in site.command("prune", "artists", status=2).stderr
    assert mbid(1) in site.command("prune", "artists", "--dry-run").stdout
    assert site.count("artists") == 100
    assert json.loads(site.command("prune", "artists", "--yes", "--json").stdout)["artists"]["removed"] == 1

    del site.model.latest["artists"][mbid(1)]
    assert not site.differences()
    assert (site.count("relationships"), storage.imports("artists")[0].vanished) == (1, 0)


def test_records_that_were_dead_lettered_or_came_since_are_spared(storage):
    whole_import(storage, records(200))
    whole_import(storage, [encode(record(1, name=5)), *records(196, first=5)])
    storage.write("artists", [record(2)])
    plan = prune.plan(storage.database, ARTISTS, force=False)
    assert plan.vanished == 2
    storage.write("artists", [record(3)])
    assert sum(prune.remove(storage.database, plan)) == 1
    assert storage.site.count("artists") == 199


@pytest.mark.parametrize(
    ("marker", "repeats", "refusal"),
    [
        ({"total_processed": 100}, 0, "shortfall"),
        ({"partial": True}, 0, "partial"),
        ({"total_processed": None}, 0, "did not announce"),
        ({}, 1, "came twice"),
    ],
)
def test_it_refuses_an_import_that_may_have_missed_records_even_when_forced(
    storage, marker, repeats, refusal
):
    whole_import(storage, records(100))
    whole_import(storage, records(99) + records(repeats), **marker)
    assert refusal in storage.site.command("prune", "artists", "--yes", "--force", status=1).stdout
    assert storage.site.count("artists") == 100


def test_without_a_complete_import_only_a_table_with_rows_is_refused(storage):
    storage.site.command("prune")
    storage.write("artists", records(1))
    assert storage.site.command("prune", status=1).stdout.count("no import has completed") == 1


def test_more_than_two_percent_needs_force(storage):
    whole_import(storage, records(100))
    whole_import(storage, records(97))
    assert "--force" in storage.site.command("prune", "artists", "--yes", status=1).stdout
    assert storage.site.count("artists") == 100
    storage.site.command("prune", "artists", "--yes", "--force")
    assert storage.site.count("artists") == 97
