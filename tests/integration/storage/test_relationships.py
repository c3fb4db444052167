"""Relationships, where one end is huge, unreadable, or was written by another program."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.messages import encode, record, records, relation
from tests.support.storage import Storage
from tests.support.waiting import eventually

FORGET_ENDS = "UPDATE musicbrainz.relationships SET source_listing = NULL, target_listing = NULL"
TO_HUB = [relation(1, direction="backward")]


@pytest.mark.parametrize("is_adopted", [False, True], ids=["ours", "adopted"])
def test_the_other_end_is_never_read_more_than_once(storage, is_adopted):
    site = storage.site
    storage.write("artists", [record(1, relations=[relation(n, "release") for n in range(1, 41)])])
    storage.write("releases", records(50, relations=TO_HUB))
    if is_adopted:
        site.sql(FORGET_ENDS)
        storage.write("releases", [record(1)])
    site.sql("ALTER TABLE musicbrainz.artists RENAME TO out_of_reach")
    for number in range(2, 51):
        storage.write("releases", [record(number, name="edited")])
    site.sql("ALTER TABLE musicbrainz.out_of_reach RENAME TO artists")
    assert site.count("relationships") == 40
    assert not site.differences()


@pytest.mark.parametrize("field", ["extra", "aliases"])
def test_an_end_that_postgresql_cannot_print_costs_the_other_end_nothing(storage, field):
    site, hub = storage.site, record(1, relations=[relation(1, "release")])
    huge = encode(hub)[:-1] + f',"{field}":[{",".join(["1e131000"] * 9000)}]}}'.encode()
    assert storage.write("artists", [huge]).inserted == 1
    storage.write("releases", [record(1, relations=TO_HUB)])
    site.sql(FORGET_ENDS)
    assert storage.write("releases", [record(1)]).updated == 1
    assert site.count("relationships") == 1
    found = json.loads(site.command("verify", "--json", status=None).stdout)["types"]
    assert (found["releases"]["relationships"], found["artists"]["unreadable"]) == (0, field == "aliases")


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize("is_adopted", [False, True], ids=["ours", "adopted"])
def test_both_ends_written_at_the_same_time_agree_with_the_model(storage, isolation, is_adopted):
    site, rnd = storage.site, random.Random(1)
    site.administer(f"ALTER DATABASE {site.name} SET default_transaction_isolation = '{isolation}'")
    site.administer(f"ALTER DATABASE {site.name} SET deadlock_timeout = 20")
    writers = {"artists": Storage(site), "releases": Storage(site)}

    def version(kind, number):
        ends = [("release", "forward"), ("artist", "forward"), ("artist", "backward")]
        relations = [
            relation(other, *end, ended=rnd.random() < 0.3)
            for other in range(1, 5)
            for end in (ends if kind == "artists" else [("artist", "backward")])
            if rnd.random() < 0.5
        ]
        return record(number, relations=relations)

    with ThreadPoolExecutor(2) as threads, site.connect() as connection:
        for _ in range(40):
            batches = {
                kind: [version(kind, number) for number in rnd.sample(range(1, 5), 3)] for kind in writers
            }
            list(threads.map(lambda kind, batch: writers[kind].write(kind, batch), batches, batches.values()))
            assert not site.model.differences(connection)
            if is_adopted:
                connection.execute(FORGET_ENDS)


def test_two_writers_of_one_type_share_relationships_exactly(storage):
    rnd, writer = random.Random(2), Storage(storage.site, writers=3)
    for _ in range(6):
        batch = [
            record(n, relations=[relation(rnd.randint(1, 30), direction=rnd.choice(["forward", "backward"]))])
            for n in range(1, 400)
        ]
        writer.write("artists", batch)
        assert not storage.site.differences()
    ours = (
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'brainztableinator' AND datname = %s"
    )
    eventually(lambda: storage.site.value(ours, [storage.site.name]) == 3 + 1)
