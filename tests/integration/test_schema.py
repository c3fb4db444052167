"""Tables that any tool can use: their keys, their comments, and the documented poll of `changes`."""

import os
import re

import pytest
import sqlalchemy
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.orm import Session

from tests.support import schema_docs
from tests.support.dumps import write_dump
from tests.support.messages import mbid, records
from tests.support.queries import write_examples
from tests.support.site import ROOT
from tests.support.waiting import eventually


@pytest.fixture
def engine(site):
    def connect():
        connection = site.connect()
        connection.autocommit = False
        return connection

    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=connect)
    yield engine
    engine.dispose()


@pytest.mark.parametrize("arguments", [(), ("--catalogue",)])
def test_every_table_has_a_key_and_every_table_and_column_a_comment(site, arguments):
    site.command("migrate", *arguments)
    assert [row for row in site.sql(schema_docs.COLUMNS) if None in row] == []
    keyless = """
        SELECT relname FROM pg_class WHERE relnamespace = 'musicbrainz'::regnamespace AND relkind = 'r'
            AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = pg_class.oid AND contype = 'p')
    """
    assert site.sql(keyless) == []


def test_the_manual_repeats_the_comments(site):
    site.command("migrate", "--catalogue")
    page, expected = ROOT / "docs/schema.md", schema_docs.render(site.sql(schema_docs.COLUMNS))
    before, _, rest = page.read_text().partition(schema_docs.START)
    renewed = before + expected + rest.partition(schema_docs.END)[2]
    if os.getenv("RENEW_DOCS"):
        page.write_text(renewed)
    assert page.read_text() == renewed


@pytest.mark.filterwarnings("ignore:Did not recognize type .xid8")  # that one column comes as text
def test_automap_maps_every_table_and_reads_an_album(site, engine):
    site.command("load", write_examples(site.folder / "examples"))
    base = automap_base()
    base.prepare(autoload_with=engine, schema="musicbrainz")
    assert {*base.classes.keys(), "mirror_status"} == {row[0] for row in site.sql(schema_docs.COLUMNS)}
    release, track, recording = base.classes.releases, base.classes.tracks, base.classes.recordings
    with Session(engine) as session:
        rows = (
            session.query(track, recording)
            .join(release, release.mbid == track.release_mbid)
            .join(recording, recording.mbid == track.recording_mbid)
            .filter(release.name == "Mixtape")
            .order_by(track.position)
        )
        read = [(t.name, r.isrcs, [part["name"] for part in t.artist_credit_parts or ()]) for t, r in rows]
    assert read == [("Airbag", ["GBAYE9700001"], []), ("Duet", [], ["Thom Yorke", "Björk"])]


def test_entries_that_were_restored_from_a_server_further_ahead_never_come_as_new(site, engine):
    [query] = re.findall(
        r"```sql\n(SELECT transaction_id.*?)```", (ROOT / "docs/mirror.md").read_text(), re.DOTALL
    )

    def poll():
        with engine.connect() as connection:
            return [str(row.mbid) for row in connection.execute(sqlalchemy.text(query), {"bookmark": "0"})]

    def restore(ahead):
        site.sql(
            "INSERT INTO musicbrainz.changes (entity_type, mbid, change, transaction_id)"
            f" SELECT 'label', '{mbid(77)}', 'removed',"
            f" (pg_current_xact_id()::text::bigint + {ahead})::text::xid8"
        )

    site.command("load", write_dump(site.folder / "first", {"labels": records(3)}))
    restore(ahead=2)
    restore(ahead=1_000_000)
    for _ in range(3):
        site.sql("SELECT pg_current_xact_id()")
    site.command("load", write_dump(site.folder / "second", {"labels": records(4)}))
    assert eventually(poll) == [mbid(4)]
    assert site.count("changes") == 2  # the one far ahead is gone
