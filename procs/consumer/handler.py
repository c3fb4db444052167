"""Takes batches of deliveries through ingest, until each may be acknowledged."""

import time
from collections.abc import Sequence
from functools import partial

from db.errors import TimedOut
from db.model.envelopes import Batch
from db.model.imports import ImportState
from db.writer import WriteOptions
from procs.consumer.aftermath import Aftermath
from procs.consumer.dead_letters import DeadLetters
from procs.consumer.storage import UNQUEUED_ENTITIES, OnFailure, Storage
from procs.consumer.subscription import Delivery
from procs.ingest.ingest import Ingest, Job
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter

_MBIDS_A_LINE = 80


class Handler:
    def __init__(
        self, storage: Storage, dead_letters: DeadLetters, aftermath: Aftermath, reporter: Reporter
    ) -> None:
        self._storage = storage
        self._dead_letters = dead_letters
        self._aftermath = aftermath
        self._reporter = reporter
        self._ingest = Ingest(storage.pool, storage.lease, WriteOptions(unwritten_entities=UNQUEUED_ENTITIES))
        self._last_import_id: int | None = None

    async def handle(self, deliveries: Sequence[Delivery], on_outage: OnFailure = None) -> int:
        """Returns how many records were not refused. `on_outage` is called after each failed try."""
        first = deliveries[0]
        if first.marker:
            await self._storage.persist(partial(self._ingest.end_import, first.as_ending()), on_outage)
            self._aftermath.is_due = True
            return 0

        expected = max(delivery.expected for delivery in deliveries) or None
        job = Job(Batch(list(deliveries), first.route.origin, first.route.arrival, expected), self._reporter)
        started = time.monotonic()
        await self._storage.persist(partial(self._write, job), on_outage)
        self._reporter.tally.add_write(time.monotonic() - started)

        for first_mbid in range(0, len(job.with_skipped_items), _MBIDS_A_LINE):
            mbids = job.with_skipped_items[first_mbid : first_mbid + _MBIDS_A_LINE]
            log.info("⏭️ Stored records without their unusable relations or links", mbids=mbids)
        assert job.admission and job.admission.position
        refused = sum(delivery.refusal is not None for delivery in deliveries)
        if refused:
            await self._dead_letters.add(deliveries, job.admission.position)
        entry = job.admission.entry
        if entry and entry.id != self._last_import_id:
            self._last_import_id = entry.id
            self._aftermath.is_due = True  # so that the new import shows at once
            if entry.state is ImportState.OUTDATED:
                log.warning(
                    "⏮️ Passing over an outdated dump",
                    import_id=entry.id,
                    dump=entry.version,
                    reason=entry.reason,
                )
        return len(deliveries) - refused

    def close(self) -> None:
        self._ingest.close()

    def _write(self, job: Job) -> None:
        try:
            self._ingest.write(job)
        except TimedOut as timeout:
            log.warning("⌛ A write was cancelled", reason=timeout.problem)
            raise
