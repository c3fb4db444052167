"""The catalogue's child tables in a first load, while they have no index."""

import pytest

from db import schema
from db.lease import Holder, HolderKind, Lease
from db.model.data_types import RELEASES
from db.model.envelopes import Batch, Mode, Origin, WriteOptions
from procs.dumps.translate import translator
from procs.ingest.ingest import Ingest, Job, Meter
from tests.support.messages import encode, mbid
from tests.support.waiting import eventually

ROWS_SCANNED = "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'tracks' AND n_tup_ins >= %s"


@pytest.fixture
def write(storage):
    schema.migrate(storage.database, schema.CATALOGUE)
    lease = Lease(RELEASES, HolderKind.LOAD)
    lease.claim(storage.database, Holder())
    ingest = storage.site.closing(Ingest(storage.pool, lease, WriteOptions(Mode.FILL, with_catalogue=True)))

    def write(numbers, song="Song", **how):
        lines = [{"id": mbid(n), "title": "Album", "media": [{"tracks": [{"title": song}]}]} for n in numbers]
        envelopes = [translator(RELEASES, with_catalogue=True)(encode(line)) for line in lines]
        ingest.write(Job(Batch(envelopes, Origin("first")), Meter(), **how))
        return envelopes

    return write


def rows_scanned(storage, inserted):
    storage.pool.close()  # which sends its statistics
    return eventually(lambda: storage.site.sql(ROWS_SCANNED, [inserted]))[0][0]


@pytest.mark.parametrize("was_committed", [False, True])
def test_a_batch_that_is_retried_after_an_outage_searches_no_table(storage, write, was_committed):
    if was_committed:
        write(range(300))
    write(range(300), may_be_written=True)
    assert rows_scanned(storage, 300) == 0
    assert (storage.site.count("releases"), storage.site.count("tracks")) == (300, 300)


def test_neither_does_a_refused_record_or_a_changed_one(storage, write):
    storage.site.sql("ALTER TABLE musicbrainz.tracks ADD CHECK (name <> 'x')")
    write(range(300))
    assert all(each.refusal for each in write(range(300, 305), song="x"))
    write(range(5), song="Edited")
    assert rows_scanned(storage, 300) < 100
