"""The sorted runs of a first load."""

import random

from db.model.data_types import ARTISTS
from db.model.tables import LINKS, RUNS
from db.tables import runs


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
