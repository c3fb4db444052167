"""The sorted runs of a first load."""

import random

from db import filling
from db.model.data_types import ARTISTS
from db.model.tables import LINKS, RUNS, encode_rows
from db.tables import runs
from tests.support.messages import mbid
from tests.support.waiting import eventually


def test_a_bucket_of_any_size_comes_back_in_order_and_a_few_megabytes_at_a_time(storage):
    noise = random.Random(1).randbytes
    crowded = [b'["7f%b"]\n' % noise(500).hex().encode() for _ in range(16_000)]
    spread = [b'["%b"]\n' % noise(20).hex().encode() for _ in range(2000)]
    with storage.database.writing() as connection:
        for first in range(8):
            runs.add(connection, ARTISTS, LINKS, crowded[first::8] + spread[first::8])
        shares = runs.shares(connection, RUNS, ["artists"])
        stretches = [lines for share in shares for lines in runs.read(connection, share, ["artists"])]
    assert [line for lines in stretches for line in lines] == sorted(crowded + spread)
    assert max(sum(map(len, lines)) for lines in stretches) < 8 * 2**20


def test_a_few_lines_are_merged_into_a_full_table_without_reading_it(storage):
    storage.site.sql(
        "INSERT INTO musicbrainz.external_links (mbid, entity_type, service_name, url)"
        " SELECT md5(n::text)::uuid, 'artist', 'home', 'x' FROM generate_series(1, 5000) AS n"
    )
    stored = storage.site.value("SELECT md5('1')::uuid::text")
    rows = [(each, "artist", "home", "x") for each in (mbid(1), stored, "f" * 8 + mbid(1)[8:])]
    with storage.database.writing() as connection:
        runs.add(connection, ARTISTS, LINKS, encode_rows(rows).splitlines(keepends=True))
    filling.merge_own_runs(storage.database, storage.ingest("artists").lease)
    storage.pool.close()  # which sends its statistics
    query = """
        SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables
        WHERE relname = 'external_links' AND n_tup_ins = 5002
    """
    assert eventually(lambda: storage.site.sql(query))[0][0] < 20
