import random
from contextlib import suppress

import pytest

from db.errors import Contention, DatabaseUnavailable
from tests.support.messages import encode, link, mbid, record, records, relation
from tests.support.storage import Storage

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


REFUSE_SEVEN = f"IF NEW.mbid = '{mbid(7)}' THEN RAISE EXCEPTION 'no sevens'; END IF"


@pytest.mark.parametrize("table", ["labels", "external_links"])
@pytest.mark.parametrize(
    "when", ["BEFORE INSERT OR UPDATE", "AFTER INSERT OR UPDATE"], ids=["at once", "at commit"]
)
@pytest.mark.parametrize("size", [1, 12])
def test_a_record_that_a_users_trigger_refuses_costs_only_itself(storage, table, when, size):
    storage.site.add_trigger(table, REFUSE_SEVEN, when)
    batch = records(size, first=7, external_links=[link("x")])
    assert storage.write("labels", [encode(batch[0]), *batch[1:]]).dead_lettered == 1
    assert storage.batch[0].refusal.reason == "PostgreSQL refused it: no sevens"
    assert not storage.site.differences()


def test_an_array_that_jsonb_cannot_hold_costs_only_its_record(storage):
    zeros = spliced(b'"extra": [' + b"0," * 17_000_000 + b"0]")
    assert storage.write("artists", [record(1), zeros, record(2)]).dead_lettered == 1
    assert not storage.site.differences()


def test_a_rule_that_also_refuses_made_up_rows_still_singles_out_the_bad_records(storage):
    storage.site.sql("ALTER TABLE musicbrainz.labels ADD CHECK (name LIKE 'Name%')")
    assert storage.write("labels", [encode(record(1, name="x")), record(2)]).dead_lettered == 1
    assert storage.write("labels", [encode(record(3, name="x"))]).dead_lettered == 1
    assert not storage.site.differences()


def test_a_rule_against_deleting_does_not_keep_a_bad_record_from_being_refused(storage):
    storage.site.add_trigger("labels", "RAISE EXCEPTION 'labels are for good'", "BEFORE DELETE")
    assert storage.write("labels", [encode(record(1, name=INCOMPRESSIBLE))]).dead_lettered == 1


def raising(state, when="BEFORE INSERT OR UPDATE", table="artists"):
    return lambda site: site.add_trigger(table, f"RAISE {state}", when)


def not_null_column(table):
    statements = f"ALTER TABLE musicbrainz.{table} ADD extra int NOT NULL DEFAULT 1;"
    return lambda site: site.sql(f"{statements} ALTER TABLE musicbrainz.{table} ALTER extra DROP DEFAULT")


TROUBLE = {
    **{
        state: raising(state)
        for state in (
            *("disk_full", "out_of_memory", "read_only_sql_transaction", "undefined_table"),
            *("program_limit_exceeded", "internal_error", "raise_exception", "check_violation"),
        )
    },
    "at commit": raising("raise_exception", "AFTER INSERT OR UPDATE"),
    "only updates": raising("raise_exception", "BEFORE UPDATE"),
    "only deletions": raising("raise_exception", "BEFORE DELETE", "external_links"),
    "the ledger": raising("program_limit_exceeded", "BEFORE UPDATE", "ingest_imports"),
    **{
        f"a column in {table}": not_null_column(table)
        for table in ("artists", "external_links", "relationships")
    },
}


@pytest.mark.parametrize("trouble", TROUBLE)
def test_trouble_in_the_database_is_never_the_messages_fault(storage, trouble):
    site = storage.site
    storage.write("artists", records(5, external_links=[link("old")]))
    TROUBLE[trouble](site)
    messages = [*records(20, external_links=[link("new")], relations=[relation(99)]), *records(5, first=21)]
    job = storage.job(messages)
    for _ in range(2):
        with pytest.raises(DatabaseUnavailable):
            storage.ingest("artists").write(job)
    site.sql("DROP FUNCTION IF EXISTS meddle CASCADE")
    for table in ("artists", "external_links", "relationships"):
        site.sql(f"ALTER TABLE musicbrainz.{table} DROP IF EXISTS extra")
    storage.ingest("artists").write(job)
    site.model.receive("artists", messages)
    assert not any(each.refusal for each in storage.batch)
    assert (job.meter.counts.inserted, job.meter.counts.updated, site.differences()) == (20, 5, [])


def test_trouble_that_comes_and_goes_blames_no_record(storage):
    """As near the wraparound of transaction ids: every write fails for a while, and then none does."""
    storage.site.sql("CREATE SEQUENCE writes")
    storage.site.add_trigger(
        "artists", "IF nextval('writes') % 40 < 12 THEN RAISE program_limit_exceeded; END IF"
    )
    job = storage.job(messages := records(300))
    while job.admission is None or job.unwritten:
        with suppress(DatabaseUnavailable):
            storage.ingest("artists").write(job)
    storage.site.model.receive("artists", messages)
    assert not storage.site.differences()


def test_a_verdict_whose_transaction_does_not_commit_is_forgotten(storage):
    site = storage.site
    site.sql("ALTER TABLE musicbrainz.labels ADD CONSTRAINT no_x CHECK (name <> 'x')")
    site.add_trigger(
        "ingest_imports", "IF NEW.dead_lettered > 0 THEN RAISE disk_full; END IF", "AFTER UPDATE"
    )
    job = storage.job([record(1, name="x")])
    with pytest.raises(DatabaseUnavailable):
        storage.ingest("labels").write(job)
    site.sql("ALTER TABLE musicbrainz.labels DROP CONSTRAINT no_x")
    storage.ingest("labels").write(job)
    assert (storage.batch[0].refusal, site.names("labels")) == (None, ["x"])


@pytest.mark.parametrize("limit", ["BATCH_TIMEOUT", "statement_timeout"])
def test_a_batch_that_takes_too_long_gets_through_in_parts_but_for_its_one_huge_record(storage, limit):
    site = storage.site
    site.add_trigger("labels", "PERFORM pg_sleep(CASE NEW.name WHEN 'huge' THEN 60 ELSE 0.03 END)")
    if limit == "statement_timeout":
        site.administer(f"ALTER DATABASE {site.name} SET statement_timeout = 700")
    writer = Storage(site, batch_timeout=0.7 if limit == "BATCH_TIMEOUT" else 120)
    job, complaints = writer.job([*records(40), record(99, name="huge")]), []
    while job.admission is None or job.unwritten:
        try:
            writer.ingest("labels").write(job)
        except DatabaseUnavailable as failure:
            complaints.append(str(failure))
    assert complaints and all(limit in each for each in complaints)
    assert [limit in each.refusal.reason for each in writer.batch if each.refusal] == [True]
    assert site.count("labels") == 40


def test_a_locked_row_is_not_taken_for_a_slow_record(storage):
    site = storage.site
    storage.write("labels", [record(1)])
    site.administer(f"ALTER DATABASE {site.name} SET statement_timeout = 300")
    writer = Storage(site)
    with site.row_locked("labels", record(1)["id"]), pytest.raises(Contention):
        writer.ingest("labels").write(writer.job([record(1, name="edited")]))
