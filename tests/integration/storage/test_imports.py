"""Which import a record belongs to, and what verdict an import gets."""

import pytest

from tests.support.messages import encode, extraction_complete, file_complete, record, records
from tests.support.storage import origin


def summary(storage):
    return [(each.state, each.handled, each.shortfall) for each in storage.imports("artists")]


def test_records_that_come_back_with_their_marker_open_no_import(storage):
    storage.write("artists", records(3))
    storage.mark("artists", marker := file_complete(3))
    storage.write("artists", records(2, first=2), redelivered=True)
    storage.mark("artists", marker, redelivered=True)
    storage.write("artists", records(1), headers={"x-replayed": True})
    assert summary(storage) == [("whole", 3, 0)]
    storage.write("artists", records(2))
    assert summary(storage) == [("running", 2, None), ("whole", 3, 0)]


def test_redelivered_records_of_the_next_import_are_booked_to_it(storage):
    storage.whole("artists", records(4))
    storage.write("artists", records(2), redelivered=True)
    storage.write("artists", records(2, first=3))
    storage.mark("artists", file_complete(4))
    assert summary(storage) == [("whole", 4, 0), ("whole", 4, 0)]


def test_a_refused_message_has_arrived_and_a_lost_one_is_a_shortfall(storage):
    storage.write("artists", [*records(3), b"refused, but it arrived"])
    storage.mark("artists", file_complete(6))
    assert summary(storage) == [("short", 4, 2)]


def test_a_stray_bad_message_opens_no_import(storage):
    storage.whole("artists", records(3))
    storage.write("artists", [b"stray"])
    assert summary(storage) == [("whole", 3, 0)]
    storage.whole("artists", records(3))
    assert [each.state for each in storage.imports("artists")] == ["whole", "whole"]


@pytest.mark.parametrize(("lost", "verdict"), [(0, ("whole", 0)), (3, ("short", 3))])
def test_duplicates_after_the_extractor_starts_over_hide_no_loss(storage, lost, verdict):
    storage.write("artists", records(50))
    storage.write("artists", records(100 - lost))
    storage.mark("artists", file_complete(100))
    [entry] = storage.imports("artists")
    assert (entry.state, entry.shortfall) == verdict


def test_two_publishers_at_once_make_two_whole_imports(storage):
    one, other = origin("one"), origin("other")
    for part in (records(5), records(5, first=6)):
        for headers in (one, other):
            storage.write("artists", part, headers=headers)
    for headers in (other, one):
        storage.mark("artists", file_complete(10), headers=headers)
    assert summary(storage) == [("whole", 10, 0), ("whole", 10, 0)]


def test_records_that_their_marker_overtook_make_up_for_the_shortfall(storage):
    storage.whole("artists", records(8), headers=origin("one"), total_processed=10)
    storage.write("artists", records(2, first=9), headers=origin("one"), redelivered=True)
    assert storage.prune("artists").problem is None
    assert summary(storage) == [("whole", 10, 0)]


def test_what_a_publisher_sends_again_after_an_outage_hides_no_loss(storage):
    storage.write("artists", records(8), headers=origin("one"))
    storage.write("artists", records(2), headers=origin("one") | {"x-resent": True})
    storage.mark("artists", file_complete(10), headers=origin("one"))
    assert summary(storage) == [("short", 10, 2)]


def test_extraction_complete_speaks_of_the_import_that_file_complete_closed(storage):
    storage.whole("artists", records(3))
    storage.write("artists", records(1))
    storage.mark("artists", extraction_complete("v1", artists=4))
    assert summary(storage) == [("running", 1, None), ("short", 3, 1)]
    assert storage.imports("artists")[1].version == "v1"


def test_extraction_complete_closes_an_import_whose_file_complete_was_lost(storage):
    storage.write("artists", records(3))
    storage.mark("artists", extraction_complete("v1", labels=5))
    assert summary(storage) == [("running", 3, None)]
    storage.mark("artists", extraction_complete("v2", artists=3))
    assert summary(storage) == [("whole", 3, 0)]


def test_an_extraction_whose_messages_were_all_lost_is_a_shortfall(storage):
    storage.whole("artists", records(3))
    storage.mark("artists", extraction_complete("v1", artists=3))
    storage.mark("artists", extraction_complete("v2", artists=4))
    assert summary(storage) == [("short", 0, 4), ("whole", 3, 0)]


def test_an_extraction_that_the_original_stored_is_no_shortfall(storage):
    storage.mark("artists", extraction_complete("v1", artists=3))
    assert summary(storage) == []
    storage.whole("artists", records(3))
    storage.mark("artists", extraction_complete("v2", artists=3))
    storage.site.sql("UPDATE musicbrainz.artists SET updated_at = now()")  # we went back to it for a while
    storage.mark("artists", extraction_complete("v3", artists=3))
    assert summary(storage) == [("whole", 3, 0)]


@pytest.mark.parametrize(
    ("version", "reason"), [("\0", "holds \\u0000"), ("v" * 70_000, "too long")], ids=["nul", "long"]
)
def test_a_marker_that_cannot_be_stored_is_refused(storage, version, reason):
    storage.write("artists", [encode(extraction_complete(version, artists=1))])
    assert storage.batch[0].refusal.reason == f"version: {reason}"


def test_the_seen_mbids_are_dropped_when_the_next_full_dump_ends(storage):
    storage.write("artists", [record(1)], headers=origin("never-ends"))
    for lost in (0, 1, 0):
        storage.whole("artists", records(5), total_processed=5 + lost)
    assert storage.site.value("SELECT sum(cardinality(mbids)) FROM musicbrainz.ingest_sightings") == 5
    assert storage.imports("artists")[-1].state == "abandoned"
