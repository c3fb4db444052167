"""The tables are a function of the latest record of each MBID."""

import random
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

from db.errors import retrying_contention
from tests.support.messages import TYPES, link, record, relation
from tests.support.model import Model, table_of

# Few values, so that the two ends of a relation often agree, and often nearly do.
NUMBERS = st.integers(1, 2)
RELATIONS = st.builds(
    relation,
    NUMBERS,
    st.sampled_from(["artist", "artist", "release", "release_group", "recording"]),
    st.sampled_from(["forward", "backward"]),
    attributes=st.sampled_from([None, [], ["guitar"]]),
    ended=st.sampled_from([None, False, True]),
)
RECORDS = st.builds(
    record,
    NUMBERS,
    name=st.sampled_from(["a", "\\N\t\"é'\n"]),
    relations=st.none() | st.lists(RELATIONS, max_size=6),
    external_links=st.lists(st.builds(link, st.sampled_from(["x", "y\\", ""])), max_size=3),
)
KINDS = st.sampled_from(["artists", "artists", "releases", "release-groups"])


@settings(max_examples=150)
@given(
    history=st.lists(st.tuples(KINDS, st.lists(RECORDS, min_size=1, max_size=4), st.booleans()), max_size=10)
)
def test_any_history_gives_the_models_tables_after_each_batch(storage, history):
    site = storage.site
    site.model = Model()
    with site.connect() as connection:
        tables = [*map(table_of, TYPES), "musicbrainz.relationships", "musicbrainz.external_links"]
        connection.execute("; ".join(f"DELETE FROM {table}" for table in tables))
        for kind, batch, comes_again in history:
            counts = storage.write(kind, batch)
            assert counts.stored == len(batch)
            if comes_again:
                assert storage.write(kind, batch, redelivered=True).unchanged == len(batch)
            assert not site.model.differences(connection)


def test_both_ends_written_at_the_same_time_agree_with_the_model(storage):
    rnd = random.Random(1)
    # Two writers of artists, as with POSTGRES_WRITERS, and one of releases.
    lanes = [("artists", [1, 2]), ("artists", [3, 4]), ("releases", [1, 2, 3])]
    writers = [storage.another_instance() for _ in lanes]

    def version(kind, number):
        ends = [("release", "forward"), ("artist", "forward"), ("artist", "backward")]
        relations = [
            relation(other, *end, ended=rnd.random() < 0.3)
            for other in range(1, 5)
            for end in (ends if kind == "artists" else [("artist", "backward")])
            if rnd.random() < 0.5
        ]
        return record(number, relations=relations)

    with ThreadPoolExecutor(len(lanes)) as threads, storage.site.connect() as connection:
        for _ in range(200):
            batches = [(kind, [version(kind, number) for number in numbers]) for kind, numbers in lanes]
            list(threads.map(lambda w, batch: retrying_contention(w.write, *batch), writers, batches))
            assert not storage.site.model.differences(connection)
