import os
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from procs.local.install import installed_servers
from procs.local.servers import Servers
from procs.runtime.database import connection_parameters
from procs.runtime.settings import load_settings
from tests.support.site import Site
from tests.support.warm_starts import WarmStarter

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def programs():
    return installed_servers(print)


@pytest.fixture(scope="session")
def servers(programs):
    """Private servers, which a test may break if it mends them."""
    with TemporaryDirectory(prefix="servers-") as folder:
        private = Servers(programs, Path(folder))
        # The tests kill processes and never the machine, and they connect thousands of times.
        private.postgres.configuration |= {
            "fsync": "off",
            "io_method": "sync",
            "scram_iterations": "1",
            "shared_preload_libraries": "plpgsql",
            "wal_level": "logical",
        }
        with private:
            with psycopg.connect(**connection_parameters(load_settings(private.environment))) as connection:
                connection.execute(f"ALTER ROLE musicbrainz PASSWORD '{private.postgres.password}'")
            yield private


@pytest.fixture(scope="session")
def server_environment(request):
    """The servers that TEST_POSTGRES_HOST, TEST_RABBITMQ_HOST and so on name, or else private ones."""
    named = {
        name.removeprefix("TEST_"): value
        for name, value in os.environ.items()
        if name.startswith(("TEST_POSTGRES_", "TEST_RABBITMQ_"))
    }
    return named or request.getfixturevalue("servers").environment


@pytest.fixture(scope="session")
def warm_starter():
    with closing(WarmStarter()) as starter:
        yield starter


@pytest.fixture
def popen(request):
    is_cold = os.getenv("COLD") or any(map(request.node.get_closest_marker, ("cold", "extended")))
    return subprocess.Popen if is_cold else request.getfixturevalue("warm_starter").popen


@pytest.fixture
def site(server_environment, popen):
    yield from _site(server_environment, popen)


@pytest.fixture
def private_site(servers, popen):
    yield from _site(servers.environment, popen)


def _site(environment, popen):
    with closing(Site(environment, popen=popen)) as site:
        yield site
        for service in site.services:
            log = service.log_file.read_text()
            print(log[-6000:])  # pytest shows it if the test failed
            assert "Traceback" not in log
            assert not any(value in log for name, value in environment.items() if "PASSWORD" in name)
