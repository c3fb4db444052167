"""The server of hourly dumps, and which of them are still awaited.

A 404 means "no change", "not yet made" or "gone", and nothing tells them apart. So an archive that is not
there is asked for again, until a later dump has existed for hours or a full dump has taken its place.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import urlencode

from db.mirror import Mirror
from db.model.data_types import DataType
from procs.dumps.download import Pace, Url
from procs.dumps.errors import AccessRefused, Busy, DatabaseUnfit, NewerFormat, NotFound, TryLater
from procs.dumps.events import Event, Failed, Finished
from procs.dumps.remote import archive_name, describe
from procs.dumps.sources import Source
from procs.runtime.errors import Failure
from procs.runtime.settings import Settings

REQUESTS_A_SECOND = 4  # MetaBrainz bans clients that hammer it
_MOST_FAILURES_IN_A_ROW = 3  # then it is the server that fails, and not one type's archive
_LATE_SECONDS = 6 * 3600
_LATE_PACKETS = 24
_MOST_PACKETS = 24 * 14  # an older gap is left to the next full dump


class HourlyDumps:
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


class Search:
    """One round's questions to that server. It stops asking for what could not be had or used anyway."""

    def __init__(self, server: HourlyDumps) -> None:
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


def await_packets(mirror: Mirror, full_dump: int, newest: int) -> None:
    """Await those after the full dump, up to the newest, that have not been dealt with."""
    if full_dump < mirror.follows:  # it has gone back, to before packets that were never asked for
        mirror.last_packet = full_dump
    mirror.follows = full_dump
    first_new = max(mirror.last_packet, full_dump, newest - _MOST_PACKETS) + 1
    awaited = mirror.awaited | dict.fromkeys(range(first_new, newest + 1))
    mirror.awaited = {packet: since for packet, since in awaited.items() if packet > full_dump}
    mirror.missed = {packet for packet in mirror.missed if packet > full_dump}
    mirror.last_packet = max(mirror.last_packet, newest)


def give_up_on_absent(mirror: Mirror, absent: Iterable[int], latest_seen: int, now: float) -> None:
    """`absent` are the packets without this type's archive; `latest_seen` is the last with any type's."""
    for packet in mirror.awaited.keys() & set(absent):
        overtaken_at = mirror.awaited[packet]
        is_long_overtaken = overtaken_at is not None and now - overtaken_at > _LATE_SECONDS
        if is_long_overtaken or latest_seen - packet > _LATE_PACKETS:
            del mirror.awaited[packet]
        elif overtaken_at is None and packet < latest_seen:
            mirror.awaited[packet] = now
