import pytest

from db import entities, imports, prune, schema
from db.data_types import DATA_TYPES
from db.imports import Origin
from db.writer import Outcome, Writer
from procs.consumer.inbox import identify, read_delivery
from tests.support.messages import encode


class Storage:
    """The write path without a broker."""

    def __init__(self, site, instance="one"):
        self.site = site
        self.database = site.database()
        self.origin = Origin(instance)

    def another_instance(self):
        return Storage(self.site, "other")

    def write(self, kind, messages, *, redelivered=False, headers=None):
        self.batch = [self._delivery(message, redelivered, headers) for message in messages]
        outcome = Outcome()
        Writer(self.database, DATA_TYPES[kind]).write(self.batch, self.origin, outcome)
        self.site.model.receive(kind, messages)
        return outcome.counts

    def mark(self, kind, message, *, redelivered=False):
        delivery = self._delivery(message, redelivered, None)
        with self.database.writing(DATA_TYPES[kind]) as connection:
            digest = entities.digest(delivery.body)
            imports.apply_marker(
                connection, DATA_TYPES[kind], delivery.marker, digest, redelivered, self.origin
            )

    def imports(self, kind):
        prune.count_import(self.database, DATA_TYPES[kind])
        with self.database.reading() as connection:
            return imports.recent(connection, DATA_TYPES[kind])

    def _delivery(self, message, redelivered, headers):
        identify(delivery := read_delivery(0, redelivered, headers, encode(message), 0))
        return delivery


@pytest.fixture
def unmigrated(site):
    return Storage(site)


@pytest.fixture
def storage(unmigrated):
    schema.migrate(unmigrated.database)
    return unmigrated
