"""Waits until the service has stored what a `publish` sent."""

import time
from collections.abc import Callable, Iterable

from db import schema
from db.connection import Database
from db.errors import DatabaseUnavailable
from db.imports import ledger
from db.model.imports import Import, ImportState
from procs.dumps.events import Finished

_POLL_SECONDS = 0.2
_NOTICE_SECONDS = 10


def wait_until_stored(database: Database, sent: Iterable[Finished], say: Callable[[str], None]) -> None:
    """Sets each one's `entry`."""
    last_notice = time.monotonic()
    for finished in sent:
        while True:
            try:
                entry = _find(database, finished)
                situation = (
                    f"{entry.handled:,} of {finished.records:,} are done" if entry else "is it running?"
                )
            except DatabaseUnavailable as failure:
                entry, situation = None, str(failure)
            if entry and entry.completed_at and entry.state is not ImportState.COUNTING:
                finished.entry = entry
                break
            if time.monotonic() - last_notice > _NOTICE_SECONDS:
                last_notice = time.monotonic()
                say(f"{finished.data_type.name}: waiting for the service; {situation}")
            time.sleep(_POLL_SECONDS)


def _find(database: Database, finished: Finished) -> Import | None:
    with database.reading(_NOTICE_SECONDS) as connection:
        if schema.current_version(connection) < schema.CORE.latest_version:
            return None  # the service has yet to start
        return ledger.newest(connection, finished.data_type, "key = %s", [finished.key])
