"""Ingest without a broker: messages go straight to the consumer's own decoding and writing."""

from db.imports import pruning, standing, verdicts
from db.lease import HolderKind, Lease, holder_of
from db.model.data_types import QUEUE_TYPES
from db.model.envelopes import Batch, Counts, Origin, Scope, WriteOptions
from db.model.versions import DumpVersion
from db.retrying import retrying_contention
from procs.broker import headers as amqp_headers
from procs.consumer.storage import UNQUEUED_ENTITIES
from procs.consumer.subscription import DeliveryReader, identify
from procs.ingest.ingest import Ingest, Job, Meter
from procs.ingest.pool import Pool
from tests.support.messages import encode, file_complete


def origin(key, dump=None, sequence=None, scope=Scope.UNSTATED, allow_older=False):
    """The headers that `publish` would send. `dump` is a folder's name."""
    version = dump and DumpVersion.from_name(dump)
    if sequence:
        version = DumpVersion(sequence, version and version.started_at)
    return amqp_headers.origin_headers(Origin(key, version, scope, allow_older))


class Storage:
    def __init__(self, site, writers=1, **settings):
        self.site = site
        self.pool = Pool(lambda: site.database(**settings), writers)
        self.database = self.pool.first
        self._ingests = {}

    def ingest(self, kind):
        if kind not in self._ingests:
            self.take_over(kind)
        return self._ingests[kind]

    def take_over(self, kind):
        lease = Lease(QUEUE_TYPES[kind], HolderKind.CONSUMER)
        with self.database.reading() as connection:
            last = holder_of(connection, lease.data_type)
        lease.claim(self.database, last)
        options = WriteOptions(unwritten_entities=UNQUEUED_ENTITIES)
        self._ingests[kind] = self.site.closing(Ingest(self.pool, lease, options))

    def job(self, messages, *, redelivered=False, headers=None):
        self.batch = [_delivery(message, redelivered, headers) for message in messages]
        route = self.batch[0].route
        return Job(Batch(self.batch, route.origin, route.arrival), Meter())

    def write(self, kind, messages, *, wins=True, **how):
        """Unless `wins` is false, the messages enter the model."""
        job = self.job(messages, **how)
        retrying_contention(lambda: self.ingest(kind).write(job))
        self.position = job.admission.position
        if wins:
            self.site.model.receive(kind, messages)
        return job.meter.counts + Counts(
            dead_lettered=sum(bool(each.refusal) for each in job.batch.envelopes)
        )

    def mark(self, kind, message, *, redelivered=False, headers=None):
        self.ingest(kind).end_import(_delivery(message, redelivered, headers).as_ending())
        verdicts.give_verdicts(self.database, QUEUE_TYPES[kind])

    def whole(self, kind, messages, *, headers=None, wins=True, **marker):
        counts = self.write(kind, messages, headers=headers, wins=wins)
        self.mark(kind, file_complete(len(messages)) | marker, headers=headers)
        return counts

    def replay(self, kind, body, position):
        return self.write(kind, [body], headers=amqp_headers.replay_headers(position), wins=False)

    def imports(self, kind):
        with self.database.reading() as connection:
            return standing.read(connection, QUEUE_TYPES[kind]).recent

    def prune(self, kind, *, force=True):
        return pruning.remove(self.database, pruning.plan(self.database, QUEUE_TYPES[kind], force=force))


def _delivery(message, redelivered, headers):
    identify(delivery := DeliveryReader().read(0, redelivered, headers, encode(message)))
    return delivery
