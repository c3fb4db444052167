"""`sync`, round after round, and the pauses between them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from db.connection import Database
from db.errors import DatabaseUnavailable, TooManyConnections
from db.imports import standing
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES
from db.model.envelopes import Scope
from procs.dumps.errors import Busy, DatabaseUnfit, TryLater
from procs.dumps.events import Event, Failed
from procs.dumps.loading.load import Loader
from procs.dumps.loading.reporting import Reporting
from procs.dumps.mirror.round import Round
from procs.dumps.options import LoadOptions
from procs.dumps.redirects import loading as redirects
from procs.runtime.settings import Settings

_LOOK_SECONDS = 5
_RETRY_SECONDS = 300  # after a failed round, unless SYNC_INTERVAL is shorter


class Sync:
    def __init__(
        self,
        settings: Settings,
        options: LoadOptions,
        database: Database,
        mirrors: dict[str, Mirror],
        say: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._options = replace(
            options,
            with_catalogue=all(each.with_catalogue for each in mirrors.values()),
            # An official archive with the right checksum is all there is, however small.
            scope=Scope.WHOLE if options.limit is None else options.scope,
        )
        self._database = database
        self._mirrors = mirrors
        for own in mirrors.values():
            own.max_age_days = settings.mirror_max_age_days
        self._short_pause = 1
        self._data_types = [ALL_TYPES[name] for name in mirrors]
        self.reporting = Reporting(self._data_types, say)

    def rounds(self, *, is_once: bool) -> Iterator[Iterator[Event]]:
        """Take all of a round's events before asking for the next round, which pauses first."""
        yield self.reporting.showing_failures(self._round(is_last=is_once))
        while not is_once:
            self._options = replace(self._options, rewrite=False, allow_older=False)  # once is what was meant
            self._rest(self._pause())
            yield self.reporting.showing_failures(self._round(is_last=False))

    def _round(self, *, is_last: bool) -> Iterator[Event]:
        """A type that someone else holds up is left until the others are done, or until the next round."""
        settings, options = self._settings, self._options
        try:
            with closing(Loader(settings, self._database, self.reporting, options)) as loader:
                impatient = replace(options, waits_for_others=False)
                first = Round(settings, impatient, loader, self._mirrors, self._data_types)
                for event in first.run():
                    is_put_off = is_last and isinstance(event, Failed) and isinstance(event.failure, Busy)
                    if not is_put_off:
                        yield event
                if is_last and first.busy:
                    yield from Round(settings, options, loader, self._mirrors, first.busy).run()
                if options.redirects and options.limit is None:
                    yield from redirects.sync(loader.context, settings, options)
        except DatabaseUnfit as failure:
            yield Failed(failure)

    def _rest(self, seconds: float) -> None:
        """It keeps no connection meanwhile, and yet the page must tell what becomes of the database."""
        end = time.monotonic() + seconds
        while True:
            self._database.close()
            time.sleep(max(min(end - time.monotonic(), _LOOK_SECONDS), 0))
            if time.monotonic() >= end:
                return
            self._look()

    def _look(self) -> None:
        read = partial(standing.read, with_catalogue=self._options.with_catalogue)
        try:
            with self._database.reading(_LOOK_SECONDS) as connection:
                for data_type in self._data_types:
                    self.reporting.of(data_type).show(read(connection, data_type))
        except TooManyConnections:
            pass
        except DatabaseUnavailable as failure:
            self.reporting.note_outage(None, str(failure))
        else:
            self.reporting.note_outage(None, None)

    def _pause(self) -> float:
        failures = [each.failure for each in self.reporting.failures]
        if self._options.limit and not failures:
            return math.inf  # the trial is over
        interval = self._settings.sync_interval
        asked = [each.seconds for each in failures if isinstance(each, TryLater)]
        # Someone may be mending it right now, and finding that out costs next to nothing.
        if any(isinstance(each, DatabaseUnfit) or type(each) is TryLater for each in failures):
            self._short_pause = min(self._short_pause * 2, _RETRY_SECONDS)
            return max(min(interval, self._short_pause), *asked, 0)
        self._short_pause = 1
        return max(min(interval, _RETRY_SECONDS), *asked) if asked else interval
