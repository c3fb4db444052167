"""From an AMQP delivery to an envelope, or to a marker."""

from typing import Any

from msgspec import Struct

from db.held import Held
from db.imports.markers import Ending
from db.model.digests import digest
from db.model.envelopes import Arrival, Envelope, Label, Position
from db.model.errors import BadMessage
from db.model.messages import HEAD, MARKER, Marker, decode, probable_mbid
from procs.broker import headers as amqp_headers
from procs.broker.headers import Headers

# Every crash returns the whole prefetch window, and the broker drops what is returned 21 times. So messages
# that have been returned this often are moved into the database unread, and written from there.
_MOST_RETURNS = 3


class Route(Struct, frozen=True, gc=False):
    """How a message came. Those of one batch all came in the same way."""

    label: Label | None = None
    arrival: Arrival = Arrival.FRESH
    is_redelivered: bool = False
    must_be_held: bool = False


class Delivery(Envelope, gc=False, eq=False):
    tag: int = 0
    received_at: float = 0.0
    route: Route = Route()
    marker: Marker | None = None
    expected: int = 0

    def as_ending(self) -> Ending:
        assert self.marker
        return Ending(self.marker, self.route.label, digest(self.body), self.route.arrival)

    def as_held(self) -> Held:
        kept = amqp_headers.label_headers(self.route.label) if self.route.label else {}
        if self.refused_at:
            kept |= amqp_headers.replay_headers(self.refused_at)
        return Held(kept, self.body)


class DeliveryReader:
    """Remembers the last headers, because a whole import shares them."""

    def __init__(self) -> None:
        self._headers: Headers | None = None
        self._route = Route()
        self._refused_at: Position | None = None
        self._expected = 0

    def read(self, tag: int, is_redelivered: bool, headers: dict[str, Any] | None, body: bytes) -> Delivery:
        if headers is not self._headers or is_redelivered != self._route.is_redelivered:
            self._read_headers(headers or {}, is_redelivered)
            self._headers = headers
        return Delivery(
            body, refused_at=self._refused_at, tag=tag, route=self._route, expected=self._expected
        )

    def _read_headers(self, headers: Headers, is_redelivered: bool) -> None:
        self._refused_at = None
        if amqp_headers.REPLAYED in headers:
            arrival = Arrival.REPLAYED
            self._refused_at = amqp_headers.position_of(headers)
        elif is_redelivered or amqp_headers.RESENT in headers:
            arrival = Arrival.REPEATED
        else:
            arrival = Arrival.FRESH
        must_be_held = (
            is_redelivered and amqp_headers.whole_number(headers, amqp_headers.RETURNS) >= _MOST_RETURNS
        )
        label = None if arrival is Arrival.REPLAYED else amqp_headers.label_of(headers)
        self._route = Route(label, arrival, is_redelivered, must_be_held)
        self._expected = amqp_headers.whole_number(headers, amqp_headers.EXPECTED)


def identify(delivery: Delivery) -> None:
    """Find its MBID, or that it is a marker, or why it is neither."""
    try:
        head = decode(HEAD, delivery.body)
        if head.is_record:
            delivery.mbid = head.valid_mbid()
        else:
            delivery.marker = decode(MARKER, delivery.body)
    except BadMessage as bad:
        delivery.refusal, delivery.mbid = bad.with_traceback(None), probable_mbid(delivery.body)
