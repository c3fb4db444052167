"""Which version of a record wins."""

import json

import pytest

from db.model.envelopes import Position
from tests.support.messages import encode, extraction_complete, link, mbid, record, records
from tests.support.storage import origin

OLDER, NEWER = "20261230-001001", "20270102-001001"


def test_an_older_dump_changes_nothing_and_brings_nothing_back(storage):
    storage.whole("labels", records(9, name="newer"), headers=origin("a", NEWER))
    counts = storage.whole("labels", records(10, first=2), headers=origin("b", OLDER), wins=False)
    assert (counts.outdated, counts.stored, storage.prune("labels").removed) == (10, 0, 0)
    assert not storage.site.differences()
    outdated = storage.imports("labels")[0]
    assert (outdated.state, NEWER in outdated.reason) == ("outdated", True)


def test_an_older_dump_stops_counting_when_a_newer_one_begins(storage):
    storage.write("labels", records(2), headers=origin("a", OLDER))
    storage.write("labels", records(4, name="newer"), headers=origin("b", NEWER))
    assert storage.write("labels", records(2, first=3), headers=origin("a", OLDER), wins=False).outdated == 2
    assert not storage.site.differences()


def test_the_pipelines_dump_is_known_by_its_extraction_complete(storage):
    storage.whole("labels", records(3))
    storage.mark("labels", extraction_complete(NEWER, labels=3))
    assert storage.whole("labels", records(4), headers=origin("a", OLDER), wins=False).outdated == 4


def test_allow_older_goes_back_and_the_newer_dump_can_then_come_again(storage):
    storage.whole("labels", records(3, name="newer"), headers=origin("a", NEWER))
    storage.whole("labels", records(3, name="older"), headers=origin("b", OLDER, allow_older=True))
    assert storage.site.names("labels") == ["older"] * 3
    storage.whole("labels", records(3, name="newer"), headers=origin("c", NEWER))
    assert storage.site.names("labels") == ["newer"] * 3


def test_a_full_dump_does_not_undo_a_newer_hourly_one(storage):
    storage.whole("labels", records(4, name="first"), headers=origin("a", sequence=100))
    hourly = [record(1, name="first"), record(2, name="hourly"), record(9, name="hourly")]
    storage.whole("labels", [record(3, name="stale hourly")], headers=origin("b", "json-dump-150"))
    storage.whole("labels", hourly, headers=origin("c", "json-dump-201"))
    assert storage.whole("labels", records(4, name="full"), headers=origin("d", sequence=200)).outdated == 2
    assert (storage.imports("labels")[0].state, storage.prune("labels").removed) == ("whole", 0)
    assert storage.site.names("labels") == ["first", "hourly", "full", "full", "hourly"]

    storage.whole("labels", records(4, name="next"), headers=origin("e", sequence=300))
    assert (storage.prune("labels").removed, storage.site.count("ingest_hourly")) == (1, 0)
    assert storage.whole("labels", hourly, headers=origin("f", "json-dump-201")).outdated == 3
    assert storage.site.names("labels") == ["next"] * 4


def test_a_late_hourly_dump_applies_only_where_no_later_one_has(storage):
    storage.whole("labels", [record(1, name="later")], headers=origin("a", "json-dump-8"))
    storage.whole("labels", records(2, name="late"), headers=origin("b", "json-dump-7"))
    assert storage.site.names("labels") == ["later", "late"]


@pytest.mark.parametrize("is_by_clock", [False, True], ids=["ours", "the broker's"])
@pytest.mark.parametrize(
    ("meanwhile", "applies"),
    [
        (lambda storage: storage.write("labels", [record(2)]), True),
        (lambda storage: storage.write("labels", [record(1, name="A")]), False),
        (lambda storage: storage.write("labels", [encode(record(1, area=5))]), False),
        (lambda storage: storage.site.sql("UPDATE musicbrainz.labels SET updated_at = now()"), False),
        (lambda storage: (storage.whole("labels", [record(2)]), storage.prune("labels")), False),
    ],
    ids=["another record", "the stored version", "a newer bad one", "the original", "removed"],
)
def test_a_replayed_letter_applies_only_if_nothing_newer_is_known(storage, meanwhile, applies, is_by_clock):
    storage.whole("labels", [record(1, name="A")])
    storage.site.sql("ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_b CHECK (name <> 'B')")
    assert storage.whole("labels", [letter := encode(record(1, name="B"))]).dead_lettered == 1
    position = Position(None, storage.position.time + 1e-4) if is_by_clock else storage.position
    meanwhile(storage)
    storage.site.sql("ALTER TABLE musicbrainz.labels DROP CONSTRAINT no_b")
    assert storage.replay("labels", letter, position).outdated == (not applies)
    assert ("B" in storage.site.names("labels")) == applies


def test_a_letter_of_unknown_age_replaces_nothing(storage):
    storage.write("labels", [record(1)])
    unknown = Position(None, 0)
    assert storage.replay("labels", record(1, name="?"), unknown).outdated == 1
    assert storage.replay("labels", record(2), unknown).inserted == 1


def test_a_letter_keeps_its_position_when_its_batch_is_retried(storage):
    storage.site.sql("CREATE SEQUENCE tries")
    storage.site.add_trigger("labels", "IF nextval('tries') = 3 THEN RAISE deadlock_detected; END IF")
    storage.write("labels", [encode(record(1, area=5)), *records(5, first=2)])
    assert storage.site.value("SELECT last_value FROM tries") > 5
    assert storage.position.sighting and storage.position.time


@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_row_that_another_program_rewrote_is_not_skipped(storage, is_repaired):
    site, message = storage.site, record(1, external_links=[link("ours")])
    storage.write("labels", [message])
    theirs = record(1, external_links=[link("theirs")])
    site.sql("UPDATE musicbrainz.labels SET data = %s WHERE mbid = %s", [json.dumps(theirs), mbid(1)])
    if is_repaired:
        site.command("verify", "--repair")
    assert storage.write("labels", [message]).updated == 1
    assert not site.differences()
