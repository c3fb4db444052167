from tests.support.messages import extraction_complete, file_complete, records


def summary(storage):
    return [(bool(each.completed_at), each.handled, each.shortfall) for each in storage.imports("artists")]


def test_fresh_records_after_the_marker_open_a_new_import_and_repeats_do_not(storage):
    storage.write("artists", records(3))
    storage.mark("artists", marker := file_complete(3))
    storage.write("artists", records(1), redelivered=True)
    storage.write("artists", records(1), headers={"x-replayed": True})
    storage.mark("artists", marker, redelivered=True)
    assert summary(storage) == [(True, 5, 0)]
    storage.write("artists", records(2))
    assert summary(storage) == [(False, 2, None), (True, 5, 0)]


def test_a_shortfall_is_reported_and_corrected_by_late_commits(storage):
    storage.write("artists", [*records(3), b"refused, but it arrived"])
    storage.mark("artists", file_complete(6))
    assert storage.imports("artists")[0].shortfall == 2
    storage.write("artists", records(2, first=3), redelivered=True)  # one is new
    assert storage.imports("artists")[0].shortfall == 1
    storage.another_instance().write("artists", records(1, first=5))
    assert summary(storage) == [(True, 7, 0)]


def test_extraction_complete_speaks_of_the_import_that_file_complete_closed(storage):
    storage.write("artists", records(3))
    storage.mark("artists", file_complete(3))
    storage.write("artists", records(1))
    storage.mark("artists", extraction_complete("v1", artists=4))
    assert summary(storage) == [(False, 1, None), (True, 3, 1)]
    assert storage.imports("artists")[1].version == "v1"


def test_extraction_complete_closes_an_import_whose_file_complete_was_lost(storage):
    storage.write("artists", records(3))
    storage.mark("artists", extraction_complete("v1", labels=5))
    assert summary(storage) == [(False, 3, None)]
    storage.mark("artists", extraction_complete("v2", artists=3))
    assert summary(storage) == [(True, 3, 0)]


def test_an_extraction_whose_messages_were_all_lost_is_a_shortfall(storage):
    storage.write("artists", records(3))
    for marker in (
        file_complete(3),
        extraction_complete("v1", artists=3),
        extraction_complete("v2", artists=4),
    ):
        storage.mark("artists", marker)
        storage.imports("artists")
    assert summary(storage) == [(True, 0, 4), (True, 3, 0)]


def test_a_new_import_that_starts_with_redeliveries_has_no_false_shortfall(storage):
    storage.write("artists", records(4))
    storage.mark("artists", file_complete(4))
    storage.imports("artists")
    storage.write("artists", records(2), redelivered=True)
    storage.write("artists", records(2, first=3))
    storage.mark("artists", file_complete(4))
    assert storage.imports("artists")[0].shortfall == 0


def test_the_seen_mbids_are_dropped_when_the_next_import_completes(storage):
    for _ in range(3):
        storage.write("artists", records(5))
        storage.mark("artists", file_complete(5))
    assert storage.site.value("SELECT sum(cardinality(mbids)) FROM musicbrainz.ingest_sightings") == 5
