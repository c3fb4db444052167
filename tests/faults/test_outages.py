import pytest

from tests.support import brokers, original
from tests.support.messages import TYPES, record, records
from tests.support.waiting import eventually, throughout

RESUME_SECONDS = 5
DISCONNECT = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{}'"


def resumes(service):
    handled = service.handled()
    eventually(lambda: service.handled() > handled, RESUME_SECONDS)


def test_postgresql_killed_in_mid_import(site, servers, importing):
    service = importing()
    servers.postgres.stop(patience=0)
    try:
        service.wait_for_reason("releases", "PostgreSQL")
    finally:
        servers.postgres.start()
    resumes(service)
    site.assert_exact()
    assert service.wait_for("healthy")["consumers"]["releases"]["restarts"] == 0


def test_rabbitmq_killed_in_mid_import(site, servers, importing):
    service = importing(batch_seconds=0.12)
    brokers.crash(servers.rabbitmq)
    try:
        service.wait_for_reason("releases", "RabbitMQ")
        assert service.of("releases")["backlog"] is None
    finally:
        brokers.start(servers.rabbitmq)
    resumes(service)
    site.assert_exact()
    for kind in TYPES:
        assert len(service.wait_until(kind, complete=True, shortfall=0, restarts=0)["imports"]) == 1


def test_both_servers_absent_at_the_start(site, servers):
    site.declare()
    site.publish("labels", records(50))
    for server in (servers.rabbitmq, servers.postgres):
        server.stop()
    try:
        service = site.start(healthy=False)
        service.wait_for_reason("labels", "Connection refused")
    finally:
        brokers.start(servers.rabbitmq)
        try:
            service.wait_for_reason("labels", "PostgreSQL")
        finally:
            servers.postgres.start()
    service.wait_for("healthy", RESUME_SECONDS)
    site.assert_exact()


@pytest.mark.parametrize("variable", ["POSTGRES_PASSWORD", "RABBITMQ_PASSWORD"])
def test_a_wrong_password_is_named_and_not_shown(site, variable):
    service = site.start(healthy=False, **{variable: "not-the-password"})
    service.wait_for_reason("artists", variable)
    assert "not-the-password" not in service.log_file.read_text() + str(service.health())
    assert service.stop() == 0


def test_the_database_connection_black_holed(site, servers, importing, proxy_to):
    proxy = proxy_to(servers.postgres)
    service = importing(POSTGRES_HOST=f"127.0.0.1:{proxy.port}", BATCH_TIMEOUT=2)
    proxy.black_hole()
    service.wait_for("unhealthy")
    service.wait_for_reason("releases", "PostgreSQL")
    proxy.restore()
    site.assert_exact()
    assert service.progress()["totals"]["restarts"] == 0


def test_the_broker_connection_black_holed(site, servers, importing, proxy_to):
    proxy = proxy_to(servers.rabbitmq)
    service = importing(RABBITMQ_PORT=proxy.port)
    proxy.black_hole()
    service.wait_for_reason("releases", "RabbitMQ", seconds=45)
    proxy.restore()
    site.assert_exact()
    for kind in TYPES:
        service.wait_until(kind, complete=True, shortfall=0, restarts=0)


def test_the_database_turned_read_only_and_back(site, importing):
    service = importing()
    site.administer(f"ALTER DATABASE {site.name} SET default_transaction_read_only = on")
    site.administer(DISCONNECT.format(site.name))
    service.wait_for_reason("releases", "read-only")
    site.administer(f"ALTER DATABASE {site.name} RESET default_transaction_read_only")
    resumes(service)
    site.assert_exact()


def test_a_table_missing_for_a_while(site, importing):
    service = importing()
    site.sql("ALTER TABLE musicbrainz.external_links RENAME TO elsewhere")
    service.wait_for_reason("releases", "a table is missing")
    site.sql("ALTER TABLE musicbrainz.elsewhere RENAME TO external_links")
    site.assert_exact()


def test_a_table_locked_for_longer_than_the_brokers_heartbeat(site):
    service = site.start(DATA_TYPES="labels")
    with site.locked("labels"):
        site.publish("labels", [record(1), *records(12, first=2, padding="x" * 2**20)])
        service.wait_for_reason("labels", "holds a lock")
        # Far more than a consumer reads ahead, and one that the broker cannot send in one go.
        site.publish(
            "labels", [record(20, padding="x" * 30 * 2**20), *records(20, first=30, padding="x" * 2**20)]
        )
        throughout(lambda: service.health()["active_consumers"] == ["labels"], seconds=36)
    site.assert_exact()
    assert (len(service.events("Consuming")), service.of("labels")["restarts"]) == (1, 0)


def test_a_write_past_the_batch_timeout_is_cancelled_and_retried(site):
    service = site.start(DATA_TYPES="labels", BATCH_TIMEOUT=1)
    site.slow_down_writes(600)
    site.publish("labels", records(5))
    service.wait_for_reason("labels", "BATCH_TIMEOUT")
    site.sql("DROP FUNCTION dawdle CASCADE")
    site.assert_exact()
    assert (len(service.events("Consuming")), service.of("labels")["restarts"]) == (1, 0)


def test_a_database_outage_longer_than_the_brokers_consumer_timeout(site, servers, importing):
    def set_timeout(timeout, tick):
        settings = f"[{{rabbit, [{{consumer_timeout, {timeout}}}, {{channel_tick_interval, {tick}}}]}}]"
        brokers.rabbitmqctl(servers.rabbitmq, "eval", f"application:set_env({settings}).")

    set_timeout(2000, 200)
    try:
        service = importing()
        servers.postgres.stop()
        try:
            eventually(
                lambda: any(
                    "timed out" in event["reason"] for event in service.events("connection to the broker")
                )
            )
            throughout(lambda: site.look_at(site.queue("releases")).consumer_count == 0, seconds=4)
        finally:
            servers.postgres.start()
        site.assert_exact()
    finally:
        set_timeout(1_800_000, 60_000)


def test_the_pipelines_schema_job_in_mid_import(site, importing):
    service = importing(records=6000)
    with site.connect() as connection:
        for statement in original.SCHEMA_JOB:
            connection.execute(statement)
        assert service.handled() < 6000
        with connection.transaction():
            connection.execute("; ".join(original.SCHEMA_JOB))
    site.assert_exact()
    assert service.progress()["totals"]["restarts"] == 0
