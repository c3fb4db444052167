"""TLS, PgBouncer, restricted roles, virtual hosts and several brokers."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from procs.local.daemon import free_port
from procs.local.servers import Servers
from tests.support import brokers
from tests.support.certificates import make_certificates
from tests.support.dumps import write_dump
from tests.support.messages import records
from tests.support.pgbouncer import pgbouncer
from tests.support.site import Site
from tests.support.workload import generate, next_dump


def imports_two_dumps(site):
    for dump in (first := generate(3000, seed=1), next_dump(first, 0.2, seed=1)):
        site.publish_dump(dump)
        site.assert_exact()


def test_tls_to_both_servers_verifies_their_certificates(programs):
    with TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        make_certificates(programs / "bin/openssl", folder)
        servers, port = Servers(programs, folder / "servers"), free_port()
        certificate, key = str(folder / "server.pem"), str(folder / "server.key")
        servers.postgres.configuration |= {"ssl": "on", "ssl_cert_file": certificate, "ssl_key_file": key}
        servers.rabbitmq.configuration |= {
            "listeners.ssl.1": f"127.0.0.1:{port}",
            "ssl_options.certfile": certificate,
            "ssl_options.keyfile": key,
        }
        with servers, closing(Site(servers.environment)) as site:

            def trusting(authority):
                return {"RABBITMQ_PORT": port, "RABBITMQ_CA_FILE": authority, "POSTGRES_CA_FILE": authority}

            site.start(**trusting(folder / "ca.pem"))
            site.publish("labels", records(20, padding="x" * 2**20))
            imports_two_dumps(site)
            ours = (
                "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'brainztableinator'"
            )
            assert site.value(f"SELECT bool_and(ssl) FROM {ours}")

            by_name = {"POSTGRES_HOST": f"localhost:{servers.postgres.port}", "RABBITMQ_HOST": "localhost"}
            for settings in (
                trusting(folder / "wrong.pem"),
                trusting(folder / "ca.pem") | by_name,
                {"RABBITMQ_PORT": port, "RABBITMQ_TLS": "true", "POSTGRES_TLS": "true"},
            ):
                report = site.command("check", status=1, **settings).stdout
                assert "POSTGRES_CA_FILE" in report
                assert "RABBITMQ_CA_FILE" in report


@pytest.mark.parametrize(("mode", "pool"), [("session", 12), ("transaction", 3)])
def test_through_pgbouncer(private_site, servers, mode, pool):
    site = private_site
    with pgbouncer(site, servers.postgres.port, mode, pool) as port:
        service = site.start(POSTGRES_HOST=f"127.0.0.1:{port}", POSTGRES_BATCH_SIZE=200)
        imports_two_dumps(site)
        assert service.events("Waiting") == []
        if mode == "transaction":
            standby = site.start_another(POSTGRES_HOST=f"127.0.0.1:{port}", DATA_TYPES="labels")
            service.kill()
            site.publish("labels", records(3))
            standby.wait_until("labels", inserted=3, seconds=10)
            dump = write_dump(site.folder / "dump", {"labels": records(4)})
            site.command("load", dump, POSTGRES_HOST=f"127.0.0.1:{port}")
        service.kill()
        for command in ("check", "verify", "prune"):
            site.command(command, POSTGRES_HOST=f"127.0.0.1:{port}")


def test_a_role_without_ddl_rights_is_told_what_it_needs_and_then_works(private_site):
    site, role = private_site, {"POSTGRES_USERNAME": private_site.name}
    site.sql(f"CREATE ROLE {site.name} LOGIN PASSWORD '{site.settings.postgres_password}'")
    site.sql(f"REVOKE TEMPORARY ON DATABASE {site.name} FROM PUBLIC")
    service = site.start(healthy=False, **role)
    service.wait_for_reason("artists", "run `brainztableinator migrate` as the tables' owner")
    assert "may not migrate" in site.command("check", status=1, **role).stdout

    site.command("migrate")
    assert "USAGE on the schema" in site.command("check", status=1, **role).stdout
    site.sql(f"GRANT USAGE ON SCHEMA musicbrainz TO {site.name}")
    site.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA musicbrainz TO {site.name}")
    service.wait_for_reason("artists", "INSERT, UPDATE")
    site.sql(site.command("check", status=1, **role).stdout.partition("run: ")[2].partition("\n")[0])

    service.wait_for("healthy")
    imports_two_dumps(site)
    site.command("verify", "--repair", **role)


def test_a_virtual_host_on_the_second_of_two_brokers(servers):
    brokers.rabbitmqctl(servers.rabbitmq, "add_vhost", "music")
    brokers.rabbitmqctl(servers.rabbitmq, "set_permissions", "-p", "music", "musicbrainz", ".*", ".*", ".*")
    with closing(Site(servers.environment | {"RABBITMQ_VHOST": "music"})) as site:
        site.start(RABBITMQ_HOST=f"127.0.0.1:{free_port()}, 127.0.0.1")
        site.publish("labels", records(5))
        site.assert_exact()
        assert site.count("labels") == 5
