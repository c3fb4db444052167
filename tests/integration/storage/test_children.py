"""The catalogue's child tables in a first load, while they have no index."""

import pytest

from db import indexes, schema
from db.lease import Holder, HolderKind, Lease
from db.model.data_types import RELEASES
from db.model.envelopes import Batch, Origin
from db.writer import WriteOptions
from procs.dumps.translate import translator
from procs.ingest.ingest import Ingest, Job, Meter
from tests.support.messages import encode, mbid


def line(number):
    return encode({"id": mbid(number), "title": "Album", "media": [{"tracks": [{"title": "Song"}]}]})


@pytest.mark.parametrize("was_committed", [False, True])
def test_a_batch_that_is_retried_after_an_outage_searches_no_table(storage, was_committed):
    site = storage.site
    schema.migrate(storage.database, schema.CATALOGUE)
    lease = Lease(RELEASES, HolderKind.LOAD)
    lease.claim(storage.database, Holder())
    options = WriteOptions(children_began_empty=indexes.prepare_for_load(storage.database, RELEASES))
    ingest = site.closing(Ingest(storage.pool, lease, options))
    site.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
        " CREATE TRIGGER refuse BEFORE DELETE ON musicbrainz.tracks EXECUTE FUNCTION refuse()"
    )

    def write(*, may_be_written):
        envelopes = [translator(RELEASES, with_catalogue=True)(line(number)) for number in range(300)]
        ingest.write(Job(Batch(envelopes, Origin("first")), Meter(), may_be_written=may_be_written))

    if was_committed:
        write(may_be_written=False)
    write(may_be_written=True)
    assert (site.count("releases"), site.count("tracks")) == (300, 300)
