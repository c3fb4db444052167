"""The hourly dumps: which of them are still awaited, asking for those, and applying them.

A 404 means "no change", "not yet made" or "gone", and nothing tells them apart. So an archive that is not
there is asked for again, until a later dump has existed for hours or a full dump has taken its place.
"""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from urllib.parse import urlencode

from db.imports.standing import Cure
from db.mirror import Mirror
from db.model.data_types import DataType
from db.model.envelopes import Scope
from db.model.versions import DumpVersion, is_older
from procs.dumps.download import Pace, Url
from procs.dumps.errors import AccessRefused, Busy, DatabaseUnfit, NewerFormat, NotFound, TooOld, TryLater
from procs.dumps.events import Event, Failed, Finished
from procs.dumps.loading.load import Loader
from procs.dumps.options import LoadOptions
from procs.dumps.remote import archive_name, describe
from procs.dumps.sources import Source
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings

REQUESTS_A_SECOND = 4  # MetaBrainz bans clients that hammer it
_MOST_FAILURES_IN_A_ROW = 3  # then it is the server that fails, and not one type's archive
_LATE_SECONDS = 6 * 3600
_LATE_PACKETS = 24
_MOST_PACKETS = 24 * 14  # an older gap is left to the next full dump


class HourlyStep:
    """The step of a round that applies them, in their order."""

    def __init__(
        self, settings: Settings, options: LoadOptions, loader: Loader, mirrors: dict[str, Mirror]
    ) -> None:
        self._server = _Server(settings)
        self._options = options
        self._loader = loader
        self._context = loader.context
        self._mirrors = mirrors

    def run(self, data_types: list[DataType]) -> Iterator[Event]:
        newest = self._server.newest_packet()
        wanted: dict[int, list[DataType]] = defaultdict(list)
        repeated: set[int] = set()
        for data_type in data_types:
            new, again = self._packets_for(data_type, newest)
            repeated |= again
            for packet in new | again:
                wanted[packet].append(data_type)
        self._context.save_mirrors(self._mirrors)

        search = _Search(self._server)
        for packet in sorted(wanted):
            sources, failures = search.look_for(packet, wanted[packet])
            yield from failures
            for event in self._apply(packet, sources, rewrite=packet in repeated) if sources else ():
                search.note(event)
                yield event
        for data_type, packets in search.absent.items():
            _give_up_on_absent(self._mirrors[data_type.name], packets, search.latest_seen, time.time())
        if search.latest_seen:
            self._note_carried(search, data_types)
        self._context.save_mirrors(self._mirrors)

    def _note_carried(self, search: _Search, data_types: list[DataType]) -> None:
        """A type that had no archive in an hourly dump is as current as one that had."""
        standings = [self._context.standing(each, self._options) for each in data_types]
        times = [each.dump.made_at for each in standings if each.dump and each.dump.is_hourly]
        newest = max(filter(None, times), default=None)
        for current in standings:
            own = self._mirrors[current.data_type.name]
            has_all = not own.missed and own.awaited.keys() <= set(search.absent[current.data_type])
            if newest and has_all and current.last_packet_included is not None:
                own.carried_at = newest.timestamp()

    def _packets_for(self, data_type: DataType, newest: int) -> tuple[set[int], set[int]]:
        """Those that are awaited, and those that must be applied again."""
        current, own = self._context.standing(data_type, self._options), self._mirrors[data_type.name]
        if current.last_packet_included is None:
            return set(), set()
        _await_packets(own, current.last_packet_included, newest)

        def is_current(packet: int) -> bool:
            """A full dump that is half stored has made those before it useless."""
            return not is_older(DumpVersion(packet, is_hourly=True), current.newest_dump)

        again = [gap.packet for gap in current.gaps() if gap.cure is Cure.APPLY_HOURLY]
        return set(filter(is_current, own.awaited)), set(filter(is_current, again))

    def _apply(self, packet: int, sources: list[Source], *, rewrite: bool) -> Iterator[Event]:
        """One that fails stays awaited. Applied after later ones, it undoes nothing of theirs."""
        options = replace(self._options, rewrite=rewrite, allow_older=False, scope=Scope.UNSTATED)
        for event in self._loader.load(sources, options):
            is_overtaken = isinstance(event, Failed) and isinstance(event.failure, TooOld)
            if isinstance(event, Finished | Failed) and event.data_type:
                own = self._mirrors[event.data_type.name]
                if isinstance(event, Finished) or is_overtaken:
                    own.awaited.pop(packet, None)
                    own.missed.discard(packet)
                else:
                    own.missed.add(packet)
            if not is_overtaken:
                yield event
        self._context.save_mirrors(self._mirrors)


class _Server:
    def __init__(self, settings: Settings) -> None:
        query = urlencode({"token": settings.secret("metabrainz_token")})
        self._api = Url(
            f"{settings.metabrainz_api_url}?{query}", settings.download_timeout, Pace(REQUESTS_A_SECOND)
        )
        self._token_variable = settings.variable("metabrainz_token")

    def newest_packet(self) -> int:
        """Its JSON may not have been made yet."""
        url = self._api / "replication-info"
        try:
            name = json.loads(url.read_small())["last_packet"]
            [number] = re.findall(r"^replication-(\d{1,15})\b", name)
        except AccessRefused:
            raise Failure(
                f"MetaBrainz refuses the token in {self._token_variable}: copy it from your profile page."
            ) from None
        except ValueError, KeyError, TypeError:
            raise Failure(f"{url} does not name a packet: check METABRAINZ_API_URL.") from None
        return int(number)

    def look_for(self, packet: int, data_type: DataType) -> Source | None:
        try:
            return describe(self._api / f"json-dumps/json-dump-{packet}/{archive_name(data_type)}", data_type)
        except NotFound:
            return None


class _Search:
    """One round's questions to that server. It stops asking for what could not be had or used anyway."""

    def __init__(self, server: _Server) -> None:
        self.absent: dict[DataType, list[int]] = defaultdict(list)
        self.latest_seen = 0  # the last packet with any type's archive
        self._server = server
        self._given_up: set[DataType] = set()
        self._failed_questions = self._failed_downloads = 0  # in a row
        self._must_wait = False

    def look_for(self, packet: int, data_types: Iterable[DataType]) -> tuple[list[Source], list[Failed]]:
        sources, failures = [], []
        for data_type in data_types:
            if data_type in self._given_up or self._is_over:
                continue
            try:
                source = self._server.look_for(packet, data_type)
            except Failure as failure:
                self._given_up.add(data_type)
                self._failed_questions += 1
                self._heed(failure)
                failures.append(Failed(failure, None if self._is_over else data_type))
                continue
            self._failed_questions = 0
            if source:
                sources.append(source)
                self.latest_seen = packet
            else:
                self.absent[data_type].append(packet)
        return sources, failures

    def note(self, event: Event) -> None:
        """What has come of loading an archive."""
        if isinstance(event, Finished):
            self._failed_downloads = 0
        elif isinstance(event, Failed) and event.data_type:
            if isinstance(event.failure, Busy | NewerFormat | DatabaseUnfit):
                self._given_up.add(event.data_type)  # its later ones would fare no better
            elif isinstance(event.failure, TryLater | AccessRefused):
                self._failed_downloads += 1
                self._heed(event.failure)

    @property
    def _is_over(self) -> bool:
        return (
            self._must_wait or max(self._failed_questions, self._failed_downloads) >= _MOST_FAILURES_IN_A_ROW
        )

    def _heed(self, failure: Failure) -> None:
        self._must_wait |= isinstance(failure, TryLater) and failure.seconds > 0


def _await_packets(own: Mirror, full_dump: int, newest: int) -> None:
    """Await those after the full dump, up to the newest, that have not been dealt with."""
    if full_dump < own.follows:  # it has gone back, to before packets that were never asked for
        own.last_packet = full_dump
    own.follows = full_dump
    first_new = max(own.last_packet, full_dump, newest - _MOST_PACKETS) + 1
    awaited = own.awaited | dict.fromkeys(range(first_new, newest + 1))
    own.awaited = {packet: since for packet, since in awaited.items() if packet > full_dump}
    own.missed = {packet for packet in own.missed if packet > full_dump}
    own.last_packet = max(own.last_packet, newest)


def _give_up_on_absent(own: Mirror, absent: Iterable[int], latest_seen: int, now: float) -> None:
    """`absent` are the packets without this type's archive; `latest_seen` is the last with any type's."""
    for packet in own.awaited.keys() & set(absent):
        overtaken_at = own.awaited[packet]
        is_long_overtaken = overtaken_at is not None and now - overtaken_at > _LATE_SECONDS
        if is_long_overtaken or latest_seen - packet > _LATE_PACKETS:
            del own.awaited[packet]
        elif overtaken_at is None and packet < latest_seen:
            own.awaited[packet] = now
