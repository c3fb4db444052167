import pytest

from tests.support.dump_server import DumpServer
from tests.support.dump_workload import Edition


class Editions:
    """Three editions of a small synthetic dump, each written when it is first needed."""

    def __init__(self, folder):
        self._folder = folder
        self._written = {}
        self.content = [Edition(600, number=number) for number in range(3)]

    def __getitem__(self, number):
        if number not in self._written:
            self._written[number] = self.content[number].write(self._folder, level=0, block_size="300KiB")
        return self._written[number]


@pytest.fixture(scope="session")
def editions(tmp_path_factory):
    return Editions(tmp_path_factory.mktemp("editions"))


@pytest.fixture
def server(site):
    server = site.closing(DumpServer(site.folder))
    site.environment |= server.environment | {"DOWNLOAD_TIMEOUT": "0.5"}
    return server
