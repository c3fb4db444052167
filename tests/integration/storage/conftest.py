import pytest

from db import schema
from tests.support.storage import Storage


@pytest.fixture
def unmigrated(site):
    return Storage(site)


@pytest.fixture
def storage(unmigrated):
    schema.migrate(unmigrated.database)
    return unmigrated
