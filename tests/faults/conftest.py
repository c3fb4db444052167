import pytest

from tests.support.proxy import Proxy
from tests.support.waiting import eventually
from tests.support.workload import generate


@pytest.fixture
def site(private_site):
    return private_site


@pytest.fixture
def proxy_to(site):
    return lambda server: site.closing(Proxy(server.port))


@pytest.fixture
def importing(site):
    """Starts the service on a backlog that takes some seconds, and returns once it is under way."""

    def start(records=4000, batch_seconds=0.04, **settings):
        site.command("migrate")
        site.slow_down_writes(batch_seconds)
        site.declare()
        site.publish_dump(generate(records, seed=1))
        service = site.start(POSTGRES_BATCH_SIZE=20, **settings)
        assert eventually(service.handled) < records
        return service

    return start
