import pytest

from db import connection as connections
from db.connection import one_value
from db.errors import DatabaseUnavailable, Replaced
from tests.support.messages import record, records
from tests.support.storage import Storage

COPIES = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'COPY%' AND datname = current_database()"


def test_a_writer_that_has_been_replaced_cannot_commit(storage):
    storage.write("labels", [record(1)])
    Storage(storage.site).write("labels", [record(1, name="newer")])
    with pytest.raises(Replaced):
        storage.write("labels", [record(1, name="older")])
    assert storage.site.names("labels") == ["newer"]


def test_a_takeover_ends_the_open_write_of_a_frozen_writer_and_check_does_not(storage):
    site = storage.site
    with (
        pytest.raises(DatabaseUnavailable),
        storage.ingest("labels").lease.writing(storage.database) as connection,
        connection.cursor().copy("COPY musicbrainz.labels (mbid, name) FROM STDIN") as copy,
    ):
        copy.write_row((record(1)["id"], "frozen"))
        site.command("check", BATCH_TIMEOUT=0.1, status=None)
        assert site.value(COPIES) == 1
        Storage(site).write("labels", [record(1)])
    assert not site.differences()


def test_a_statement_timeout_of_the_role_does_not_end_a_long_count(storage):
    storage.site.administer(f"ALTER DATABASE {storage.site.name} SET statement_timeout = 200")
    with storage.site.database().reading() as connection:
        assert one_value(connection, "SELECT count(*) FROM pg_sleep(0.4)") == 1


def test_writes_are_durable_even_where_the_server_says_otherwise(storage):
    storage.site.administer(f"ALTER DATABASE {storage.site.name} SET synchronous_commit = off")
    with storage.site.database().writing() as connection:
        assert one_value(connection, "SHOW synchronous_commit") == "on"


def test_a_server_that_refuses_the_check_for_vanished_clients_is_used_without_it(storage, monkeypatch):
    # A server on Windows gives this SQLSTATE for any value but 0.
    monkeypatch.setattr(connections, "_CHECK_CLIENT", "SET LOCAL client_connection_check_interval = -1")
    assert Storage(storage.site).write("labels", records(3)).inserted == 3


@pytest.mark.parametrize(
    "default",
    [
        "default_transaction_isolation = 'serializable'",
        "standard_conforming_strings = off",
        "search_path = 'musicbrainz'",
        "DateStyle = 'German'",
        "IntervalStyle = 'sql_standard'",
        "TimeZone = 'Asia/Kathmandu'",
        "bytea_output = 'escape'",
        "transaction_timeout = 100",
        "extra_float_digits = -10",
    ],
)
def test_no_default_of_the_database_changes_the_result(site, default):
    site.administer(f"ALTER DATABASE {site.name} SET {default}")
    site.command("migrate")
    storage = Storage(site)
    site.slow_down_writes(0.15)
    storage.whole("labels", records(60, name="back\\slash"))
    storage.whole("labels", records(59))
    assert storage.prune("labels").removed == 1
    assert site.names("labels") == [f"Name {number}" for number in range(1, 60)]
    started_at = site.value("SELECT extract(epoch FROM max(started_at)) FROM musicbrainz.ingest_imports")
    seen_at = site.value("SELECT extract(epoch FROM max(seen_at)) FROM musicbrainz.ingest_sightings")
    assert (storage.imports("labels")[0].started_at, storage.position.time) == (
        float(started_at),
        float(seen_at),
    )
