from contextlib import closing

import pytest

from db.connection import Database, one_value
from db.data_types import LABELS
from db.errors import DatabaseUnavailable
from tests.support.waiting import eventually

COPIES = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'COPY%' AND datname = current_database()"


def test_a_copy_whose_client_fell_silent_is_ended_by_the_next_connection(storage):
    def ended_by_connecting():
        with closing(Database(parameters, 0.1)) as successor, successor.connected() as connection:
            return one_value(connection, COPIES) == 0

    parameters = storage.site.settings.database_parameters
    with (
        pytest.raises(DatabaseUnavailable),
        Database(parameters, 0.1).writing(LABELS) as connection,
        connection.cursor().copy("COPY musicbrainz.labels (mbid, name) FROM STDIN"),
    ):
        assert not ended_by_connecting()
        eventually(ended_by_connecting, seconds=10, interval=0.3)


def test_a_statement_timeout_of_the_role_does_not_end_a_long_count(storage):
    storage.site.administer(f"ALTER DATABASE {storage.site.name} SET statement_timeout = 200")
    with storage.site.database().reading() as connection:
        assert one_value(connection, "SELECT count(*) FROM pg_sleep(0.4)") == 1


def test_writes_are_durable_even_where_the_server_says_otherwise(storage):
    storage.site.administer(f"ALTER DATABASE {storage.site.name} SET synchronous_commit = off")
    with storage.site.database().writing(LABELS) as connection:
        assert one_value(connection, "SHOW synchronous_commit") == "on"
