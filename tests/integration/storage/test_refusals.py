import random

import pytest

from db.errors import DatabaseUnavailable
from tests.support.messages import encode, link, record, records, relation

INCOMPRESSIBLE = random.Random(1).randbytes(4000).hex()


def spliced(text):
    return encode(record(99))[:-1] + b"," + text + b"}"


BAD = {
    "not valid JSON": b'{"id": ',
    "not a JSON object": b"[1]",
    "type: unknown kind of message": encode(record(99, type="other")),
    "id: no valid MBID": encode(record(99, id="unknown")),
    "name: missing": encode({"id": record(99)["id"]}),
    "name: expected str, got null": encode(record(99, name=None)),
    "relations[].ended: expected bool | null, got str": encode(
        record(99, relations=[relation(1, ended="no")])
    ),
    "discogs_artist_id: number out of range": encode(record(99, discogs_artist_id=2**63)),
    "relations[].attributes[]: number out of range": spliced(b'"relations": [{"attributes": [1e999]}]'),
    "extra.deep[]: holds \\u0000": spliced(rb'"extra": {"deep": ["\u0000"]}'),
    "area: holds a lone surrogate": spliced(rb'"area": "\ud800"'),
    "extra: holds a lone surrogate": spliced(rb'"extra": "\udc00"'),
    "not valid UTF-8": spliced(b'"area": "\xff"'),
    "nested too deeply": spliced(b'"extra": ' + b"[" * 200_000 + b"]" * 200_000),
    "PostgreSQL refused it: invalid byte sequence": spliced(b'"extra": "\xff"'),
    "PostgreSQL refused it: value overflows numeric format": spliced(b'"extra": 1e999999'),
    "name: PostgreSQL refused it: index row": encode(record(99, name=INCOMPRESSIBLE)),
    "external_links[].url: PostgreSQL refused": encode(record(99, external_links=[link(INCOMPRESSIBLE)])),
    "relations[].type: PostgreSQL refused": encode(record(99, relations=[relation(1, type=INCOMPRESSIBLE)])),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_message_is_refused_alone_wherever_it_stands(storage, reason):
    for position, is_update in [(0, False), (3, False), (6, False), (3, True)]:
        if is_update:
            storage.write("artists", [record(99)])
        batch = records(6, first=100 + position * 10, relations=[relation(1)], area=str(is_update))
        batch.insert(position, BAD[reason])
        counts = storage.write("artists", batch)
        assert (counts.stored, counts.dead_lettered) == (6, 1)
        assert storage.batch[position].refusal.reason.startswith(reason)
        assert not storage.site.differences()


@pytest.mark.parametrize(
    "bad", [encode(record(1, name=5)), encode(record(1, name=INCOMPRESSIBLE))], ids=["us", "server"]
)
def test_a_bad_version_does_not_supersede_a_good_one_in_its_batch(storage, bad):
    assert storage.write("artists", [record(1), bad]).dead_lettered == 1
    assert not storage.site.differences()


def test_a_constraint_that_the_user_added_is_named(storage):
    storage.site.sql("ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_sevens CHECK (name NOT LIKE '%7')")
    batch = [encode(each) if each["name"].endswith("7") else each for each in records(100)]
    assert storage.write("labels", batch).dead_lettered == 10
    [reason] = {each.refusal.reason for each in storage.batch if each.refusal}
    assert "no_sevens" in reason
    assert not storage.site.differences()


@pytest.mark.parametrize(
    "state", ["disk_full", "out_of_memory", "read_only_sql_transaction", "undefined_table"]
)
def test_trouble_in_the_database_is_never_the_messages_fault(storage, state):
    storage.site.sql(
        f"""
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {state}; END';
        CREATE TRIGGER fail BEFORE INSERT ON musicbrainz.artists EXECUTE FUNCTION fail()
        """
    )
    with pytest.raises(DatabaseUnavailable):
        storage.write("artists", records(3))
    assert not any(each.refusal or each.committed for each in storage.batch)
