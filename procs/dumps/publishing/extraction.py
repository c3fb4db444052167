"""A whole `publish`: dump after dump, its types side by side, and then `extraction_complete`."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from db.model.data_types import QUEUE_TYPES
from procs.dumps.events import Event, Finished
from procs.dumps.options import ImportOptions
from procs.dumps.publishing.feed import FeedJob, feed, marker
from procs.dumps.publishing.outbox import Consignment, Outbox
from procs.dumps.sources import ImportFiles, Source, as_dumps
from procs.runtime.forking import side_by_side
from procs.runtime.settings import Settings


def publish_sources(
    settings: Settings, sources: Sequence[Source], options: ImportOptions, max_backlog: int
) -> Iterator[Event]:
    for dump in as_dumps(sources):
        started = datetime.now(UTC)
        counts = {}
        for event in side_by_side(feed, [FeedJob(settings, files, options, max_backlog) for files in dump]):
            if isinstance(event, Finished):
                counts[event.data_type.name] = event.records
            yield event
        if len(counts) == len(dump) and not options.dry_run:
            asyncio.run(_tell_all(settings, _extraction_complete(dump, options, started, counts)))


def _extraction_complete(
    dump: list[ImportFiles], options: ImportOptions, started: datetime, counts: dict[str, int]
) -> Consignment:
    """For the exchanges' other consumers. Its origin tells ours that it has nothing new to say."""
    version = dump[0].version
    name = str(version) if version else f"{started:%Y%m%d-%H%M%S}"
    origin = options.new_origin(version)
    return marker(
        "extraction_complete", origin, version=name, started_at=started.isoformat(), record_counts=counts
    )


async def _tell_all(settings: Settings, announcement: Consignment) -> None:
    for name in QUEUE_TYPES:
        async with Outbox(settings, name, max_backlog=2**62, say=lambda _notice: None) as outbox:
            await outbox.send(Consignment(announcement.lines, announcement.origin))
            await outbox.wait_for_confirmations()
