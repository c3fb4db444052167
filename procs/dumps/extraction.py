"""A whole `publish`: the types side by side, and `extraction_complete` if all of them got through."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from db.data_types import DATA_TYPES
from procs.dumps.feed import Finished, Options, feed, marker
from procs.dumps.outbox import Outbox, Parcel
from procs.dumps.sources import Source
from procs.forking import side_by_side


def publish_sources(sources: Sequence[Source], options: Options) -> Iterator[Any]:
    """Yields what the feeds emit, and the exception of each that fails."""
    started = datetime.now(UTC)
    by_type = [[s for s in sources if s.data_type == data_type] for data_type in DATA_TYPES.values()]
    jobs = [(group, options) for group in by_type if group]
    counts = {}
    for event in side_by_side(feed, jobs):
        if isinstance(event, Finished):
            counts[event.data_type.name] = event.records
        yield event
    if len(counts) == len(jobs) and not options.dry_run:
        version = sources[0].dump_name or f"{started:%Y%m%d-%H%M%S}"
        parcel = marker(
            "extraction_complete", version=version, started_at=started.isoformat(), record_counts=counts
        )
        asyncio.run(_tell_all(parcel, options))


async def _tell_all(parcel: Parcel, options: Options) -> None:
    for name in DATA_TYPES:
        async with Outbox(options.settings, name, max_backlog=2**62, say=lambda _notice: None) as outbox:
            await outbox.send(Parcel(parcel.messages))
            await outbox.settle()
