"""Writing an import's records that wait in the database: the postponed ones, and those that were refused."""

from collections.abc import Callable
from functools import partial

from db import held
from db.held import Purpose
from db.imports import ledger, marks
from db.lease import Lease
from db.model.data_types import DataType
from db.model.envelopes import Arrival, Batch, Counts, Envelope, Origin, WriteOptions, of_one_kind
from db.model.imports import Import
from procs.dumps.loading.context import Context
from procs.dumps.options import LoadOptions
from procs.ingest.ingest import Ingest, Job, Meter
from procs.ingest.pool import Pool


def write_postponed(
    context: Context, lease: Lease, origin: Origin, entry: Import, options: LoadOptions
) -> tuple[Counts, list[Envelope]]:
    """Returns what has got through, and the envelopes that were refused."""
    data_type = lease.data_type
    all_refused: list[Envelope] = []
    if not context.read(partial(held.count, data_type=data_type, purpose=Purpose.POSTPONED), data_type):
        return Counts(), []
    if context.read(partial(ledger.has_seen_any_twice, import_id=entry.id), data_type):
        context.merge_runs([data_type], options, lease)
    if options.with_catalogue:
        context.build_for_merging(data_type)

    def settle(page: dict[int, Envelope], counts: Counts) -> None:
        refused = [each for each in page.values() if each.refusal]
        with lease.writing(context.database, is_chore=True, locks_tables=False) as connection:
            if held.take(connection, list(page)):  # or else this has been committed before
                held.keep(connection, data_type, entry.id, refused)
                ledger.add_counts(connection, entry.id, counts, sighting=entry.began_after + 1)
        all_refused.extend(Envelope(b"", each.mbid, each.refusal) for each in refused)

    return _write(context, lease, origin, entry, Purpose.POSTPONED, settle), all_refused


def retry_refused(context: Context, data_type: DataType, entry: Import, options: LoadOptions) -> Counts:
    """Write again those of an import's refused records that were kept. Returns what has got through."""
    assert entry.key

    def settle(page: dict[int, Envelope], counts: Counts) -> None:
        stored = [row_id for row_id, each in page.items() if not each.refusal]
        with lease.writing(context.database, locks_tables=False) as connection:
            if held.take(connection, stored):
                ledger.add_counts(connection, entry.id, counts + Counts(dead_lettered=-len(stored)))
                marks.note_unfinished(connection, data_type, entry.id)

    with context.taking(data_type, options) as lease:
        context.prepare_to_merge(lease, options)
        return _write(
            context, lease, Origin(entry.key, entry.dump_version, entry.scope), entry, Purpose.KEPT, settle
        )


def _write(
    context: Context,
    lease: Lease,
    origin: Origin,
    entry: Import,
    purpose: Purpose,
    settle: Callable[[dict[int, Envelope], Counts], None],
) -> Counts:
    retrying = partial(context.reporting.retrying, data_type=lease.data_type)
    ingest = Ingest(Pool(lambda: context.database), lease, WriteOptions(with_catalogue=entry.has_catalogue))
    total, last_id = Counts(), 0
    while page := context.read(
        partial(held.envelopes_after, import_id=entry.id, purpose=purpose, last_id=last_id), lease.data_type
    ):
        last_id, meter = max(page), Meter()
        for envelopes in of_one_kind(list(page.values())):
            retrying(partial(ingest.write, Job(Batch(envelopes, origin, Arrival.REPLAYED), meter)))
        retrying(partial(settle, page, meter.counts))
        total += meter.counts
    return total
