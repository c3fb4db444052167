import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.messages import encode, link, mbid, record, records, relation
from tests.support.workload import generate, next_dump


def versions(site):
    tables = ("artists", "labels", "release_groups", "releases", "relationships", "external_links")
    return [
        site.sql(f"SELECT ctid::text, xmin::text, t::text FROM musicbrainz.{t} t ORDER BY 1") for t in tables
    ]


def test_two_dumps_give_the_models_tables_and_a_repeat_writes_no_row(storage):
    first = generate(2000, seed=3)
    for dump in (first, second := next_dump(first, 0.2, seed=1)):
        for kind, messages in dump.items():
            storage.write(kind, messages)
        assert not storage.site.differences()
    before = versions(storage.site)
    for kind, messages in second.items():
        assert storage.write(kind, messages).unchanged == len(messages)
    assert versions(storage.site) == before


def test_the_same_record_spelled_differently_is_unchanged(storage):
    message = record(1, relations=[relation(2), relation(3, "work")], external_links=[link("x")], area="é")
    storage.write("artists", [message])
    before = versions(storage.site)
    counts = storage.write("artists", [json.dumps(message, indent=1, sort_keys=True).encode()])
    assert (counts.unchanged, versions(storage.site)) == (1, before)
    assert storage.site.value("SELECT xmax::text FROM musicbrainz.artists") == "0"  # not even locked


@settings(max_examples=30)
@given(
    texts=st.lists(
        st.text('\\"],[\n\r\t\x01\x7f.nulé\u2028') | st.sampled_from(["null", "\\.", "]\n["]), max_size=20
    )
)
def test_any_text_reaches_its_column_as_it_is(storage, texts):
    listed = [relation(2, "work", type=text, begin_date=text, attributes=[text]) for text in texts]
    storage.write(
        "labels", [record(1, relations=listed, external_links=[link(text, text) for text in texts])]
    )
    assert not storage.site.differences()


def test_a_first_import_that_repeats_its_records_writes_each_once(storage):
    assert storage.write("labels", records(300)).inserted == 300
    before = versions(storage.site)
    assert (storage.write("labels", records(300)).unchanged, versions(storage.site)) == (300, before)


def test_a_large_record_is_edited_beside_small_ones_and_is_unchanged_in_another_key_order(storage):
    for name in ("first", "edited"):
        counts = storage.write(
            "labels", [record(1, name=name), large := record(2, name=name, text="x" * 2**22)]
        )
    assert (counts.updated, storage.site.differences()) == (2, [])
    before = versions(storage.site)
    assert storage.write("labels", [dict(reversed(large.items()))]).unchanged == 1
    assert versions(storage.site) == before


def test_a_link_that_has_ended_is_not_stored(storage):
    storage.write("labels", [record(1, external_links=[link("old"), link("new")])])
    counts = storage.write("labels", [record(1, external_links=[link("old", ended=True), link("new")])])
    assert (storage.site.sql("SELECT url FROM musicbrainz.external_links"), counts.skipped) == ([("new",)], 0)


def test_an_edit_keeps_the_ids_of_the_rows_that_stay(storage):
    storage.write(
        "artists", [record(1, relations=[relation(2), relation(3)], external_links=[link("x"), link("y")])]
    )
    query = "SELECT id FROM musicbrainz.relationships UNION ALL SELECT -id FROM musicbrainz.external_links"
    before = set(storage.site.sql(query))
    counts = storage.write("artists", [record(1, relations=[relation(2)], external_links=[link("y")])])
    assert counts.updated == 1
    assert len(before & set(storage.site.sql(query))) == 2
    assert storage.site.value("SELECT updated_at > created_at FROM musicbrainz.artists")


def test_the_last_version_in_a_batch_wins_and_the_others_count_as_unchanged(storage):
    counts = storage.write(
        "labels", [record(1, name="old", external_links=[link("x")]), record(1, name="new")]
    )
    assert (counts.inserted, counts.unchanged) == (1, 1)
    assert storage.site.sql("SELECT name FROM musicbrainz.labels") == [("new",)]
    assert storage.site.count("external_links") == 0


def test_nulls_empty_text_and_other_publishers_fields(storage):
    span = {"begin": "1969", "end": "????-08-11", "ended": True}
    other = {"mbid": mbid(171).upper(), "name": "", "life_span": span, "begin_date": "1970", "ended": False}
    storage.write(
        "artists", [record(1, aliases=None, life_span=None, gender="", discogs_artist_id=2**40), other]
    )
    columns = "name, gender, begin_date, end_date, ended, aliases, tags, discogs_artist_id"
    assert storage.site.sql(f"SELECT {columns} FROM musicbrainz.artists ORDER BY mbid") == [
        ("Name 1", "", None, None, False, [], [], 2**40),
        ("", None, "1970", "????-08-11", False, [], [], None),
    ]


def test_unusable_relations_and_links_are_skipped_and_counted(storage):
    unusable = [
        relation(2) | change for change in ({"target_mbid": "?"}, {"target_type": None}, {"type": ""})
    ]
    counts = storage.write(
        "releases", [record(1, relations=[*unusable, relation(2)], external_links=[link("")])]
    )
    assert (counts.inserted, counts.skipped, storage.site.count("relationships")) == (1, 4, 1)


def test_two_stints_are_two_rows_and_a_relation_on_both_ends_is_one(storage):
    stints = [{"begin_date": "1990", "ended": True}, {"begin_date": "2000"}]
    storage.write("artists", [record(1, relations=[relation(2, **stint) for stint in stints])])
    storage.write("artists", [record(2, relations=[relation(1, direction="backward", begin_date="1990")])])
    query = "SELECT source_mbid::text, begin_date, ended FROM musicbrainz.relationships ORDER BY 2"
    assert storage.site.sql(query) == [(mbid(1), "1990", True), (mbid(1), "2000", False)]
    storage.write("artists", [record(1)])
    assert storage.site.sql(query) == [(mbid(1), "1990", False)]


def test_attributes_that_jsonb_holds_equal_are_one_relationship(storage):
    spellings = [[{"a": 1, "b": 1e300}], [{"b": 10**300, "a": 1.0}]]
    body = encode(record(1, relations=[relation(2, attributes=each) for each in spellings]))
    for message in (body, body.replace(b"Name", b"Edited")):
        assert storage.write("artists", [message]).dead_lettered == 0
        assert storage.site.count("relationships") == 1
    storage.site.command("verify")


@pytest.mark.parametrize("name", [None, 7, "a\0b", "".join(map(mbid, range(3000)))], ids=range(4))
def test_a_refused_update_leaves_the_stored_version_whole(storage, name):
    stored = record(1, relations=[relation(2)], external_links=[link("https://example.org/1")])
    storage.write("artists", [stored])
    before = versions(storage.site)
    assert storage.write("artists", [record(1, name=name)], wins=False).dead_lettered == 1
    assert versions(storage.site) == before
