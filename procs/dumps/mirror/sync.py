"""One round of `sync`: the newest full dump for the types that are behind, and then the hourly ones."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

from db import mirror, ordering, schema
from db.connection import Database
from db.imports import ledger, pruning
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES, DataType
from db.model.imports import Import
from db.model.versions import DumpVersion
from procs.dumps.download import Url
from procs.dumps.errors import NotFound, NotYet
from procs.dumps.events import Event, Finished, Notice, Pruned
from procs.dumps.loading.load import Loader
from procs.dumps.loading.options import LoadOptions
from procs.dumps.loading.persistence import persist
from procs.dumps.loading.reporting import Reporting
from procs.dumps.mirror import hourly
from procs.dumps.remote import archives_in, read_checksums
from procs.dumps.sources import Source
from procs.runtime.board import State
from procs.runtime.errors import Failure, UsageError
from procs.runtime.settings import Settings
from procs.runtime.units import size_text


class Round:
    def __init__(
        self,
        settings: Settings,
        options: LoadOptions,
        database: Database,
        mirrors: dict[str, Mirror],
        reporting: Reporting,
    ) -> None:
        self._settings = settings
        self._options = replace(options, with_catalogue=all(each.with_catalogue for each in mirrors.values()))
        self._database = database
        self._mirrors = mirrors
        self._data_types = [ALL_TYPES[name] for name in mirrors]
        self._reporting = reporting
        self._cleanup = ExitStack()

    def run(self) -> Iterator[Event]:
        """A failure of the full dump does not keep the hourly ones from being applied."""
        with self._cleanup:
            for step in (self._full_dump, self._hourly_dumps):
                try:
                    yield from step()
                except Failure as failure:
                    yield failure
        if self._options.dry_run:
            return
        for data_type in self._data_types:
            self._reporting.look(self._database, data_type)
            self._reporting.enter(data_type, State.IDLE)

    @cached_property
    def _loader(self) -> Loader:
        """Only a round that has something to load pays for workers. Pruning is ours."""
        loader = Loader(self._settings, replace(self._options, prune=False), self._reporting)
        return self._cleanup.enter_context(loader.running())

    def _full_dump(self) -> Iterator[Event]:
        dumps = Url(self._settings.musicbrainz_dumps_url, self._settings.download_timeout)
        name = (dumps / "LATEST").read_small().decode("utf-8-sig", errors="replace").strip()
        latest = DumpVersion.from_name(name)
        if not latest or latest.is_hourly:
            raise Failure(f"{dumps / 'LATEST'} does not name a dump: check MUSICBRAINZ_DUMPS_URL.")
        if behind := [each for each in self._data_types if self._is_behind(each, latest)]:
            try:
                sources = archives_in(dumps / name, behind, read_checksums(dumps / name))
            except (NotFound, UsageError) as failure:
                raise NotYet(f"The dump {name} is not all there yet, so try again later: {failure}") from None
            size = size_text(sum(source.size or 0 for source in sources))
            yield Notice(
                f"The dump {name} has {size} to download for {', '.join(each.name for each in behind)}."
            )
            if not self._options.dry_run:
                yield from self._loader.load(sources)
        if self._options.prune and not self._options.dry_run:
            for data_type in self._data_types:
                yield from self._prune(data_type, latest, was_behind=data_type in behind)

    def _is_behind(self, data_type: DataType, latest: DumpVersion) -> bool:
        with self._database.reading() as connection:
            if schema.current_version(connection) < schema.CORE.latest_version:
                return True  # only in a dry run
            newer = ordering.newer_dump(connection, data_type, self._options.new_origin(latest))
        if newer:
            return self._options.allow_older
        loaded = self._last_dump(data_type)
        if self._options.rewrite or not (loaded and loaded.dump_version):
            return True
        return loaded.dump_version.is_older_than(latest)

    def _last_dump(self, data_type: DataType) -> Import | None:
        with self._database.reading() as connection:
            return ledger.last_dump_read(connection, data_type, with_catalogue=self._options.with_catalogue)

    def _prune(self, data_type: DataType, latest: DumpVersion, *, was_behind: bool) -> Iterator[Event]:
        """Also after a round that was killed between its load and its pruning."""
        whole = self._last_dump(data_type)
        if not (whole and whole.dump_version and pruning.is_due(data_type, whole)):
            return
        if (whole.vanished or was_behind) and not whole.dump_version.is_older_than(latest):
            prune = partial(pruning.prune, self._database, data_type)
            outcome = persist(prune, self._reporting.note_outage, data_type.name)
            self._reporting.reporters[data_type.name].report.prune_problem = outcome.problem
            yield Pruned(data_type, outcome.removed, outcome.problem)

    def _hourly_dumps(self) -> Iterator[Event]:
        if not self._settings.metabrainz_token or self._options.limit is not None or self._options.dry_run:
            return
        server = hourly.HourlyDumps(self._settings)
        newest = server.newest_packet()
        following = {}
        for data_type in self._data_types:
            loaded = self._last_dump(data_type)
            if loaded and loaded.dump_version and loaded.dump_version.sequence is not None:
                following[data_type.name] = self._mirrors[data_type.name]
                hourly.await_packets(following[data_type.name], loaded.dump_version.sequence, newest)
        found = server.find(following)
        for name, each in following.items():
            present = {
                packet for packet in found for source in found[packet] if source.data_type.name == name
            }
            hourly.give_up_on_absent(each, present, max(found, default=0), time.time())
        self._save()
        failed: set[DataType] = set()
        for packet, sources in found.items():
            yield from self._apply(packet, [each for each in sources if each.data_type not in failed], failed)

    def _apply(self, packet: int, sources: list[Source], failed: set[DataType]) -> Iterator[Event]:
        """A type whose archive fails takes no later one in this round, so that they stay in order."""
        failed.update(source.data_type for source in sources)
        for event in self._loader.load(sources, announces_disk=False):
            if isinstance(event, Finished):
                failed.discard(event.data_type)
                del self._mirrors[event.data_type.name].awaited[packet]
            yield event
        self._save()

    def _save(self) -> None:
        with self._database.writing() as connection:
            mirror.write(connection, self._mirrors)
