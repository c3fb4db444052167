"""The consuming channel: its deliveries become envelopes, wait for a batch, and are acknowledged."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import dropwhile, takewhile
from typing import Any

from msgspec import Struct

from db.held import Held
from db.imports.markers import Ending
from db.model.digests import digest
from db.model.envelopes import Arrival, BadMessage, Envelope, Origin, Position
from db.model.messages import HEAD, MARKER, Marker, decode, probable_mbid
from procs.broker import headers as amqp_headers
from procs.broker.connection import Broker, Channel
from procs.broker.headers import Headers
from procs.broker.throttle import Throttle

# Every crash returns the whole prefetch window, and the broker drops what is returned 21 times. So messages
# that have been returned this often are moved into the database unread, and written from there.
_MOST_RETURNS = 3
BATCH_BYTES = 8 * 2**20
# Some redelivered messages may have been stored already. They are taken together, once no more have come for
# this long, so that an older version among them is superseded and never written.
_REDELIVERY_SECONDS = 0.1


class Route(Struct, frozen=True, gc=False):
    """How a message came. Those of one batch all came in the same way."""

    origin: Origin | None = None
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
        return Ending(self.marker, self.route.origin, digest(self.body), self.route.arrival)

    def as_held(self) -> Held:
        kept = amqp_headers.origin_headers(self.route.origin) if self.route.origin else {}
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
        origin = None if arrival is Arrival.REPLAYED else amqp_headers.origin_of(headers)
        self._route = Route(origin, arrival, is_redelivered, must_be_held)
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


class Inbox:
    """Deliveries that wait to be written, and the decision when they make a batch."""

    def __init__(self, batch_size: int, flush_interval: float) -> None:
        self._batch_size = batch_size
        self._flush_interval = flush_interval
        self._waiting: deque[Delivery] = deque()
        self._markers = 0
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, delivery: Delivery) -> bool:
        """Returns whether `seconds_until_due` may have changed."""
        self._waiting.append(delivery)
        self.bytes += len(delivery.body)
        if delivery.marker:
            self._markers += 1
            return True
        return len(self._waiting) in (1, self._batch_size) or self.bytes >= BATCH_BYTES

    def seconds_until_due(self, now: float, *, no_more_coming: bool) -> float | None:
        """None when there is nothing to write."""
        if not self._waiting:
            return None
        oldest, newest = self._waiting[0], self._waiting[-1]
        if no_more_coming or self.bytes >= BATCH_BYTES:
            return 0
        if oldest.route.is_redelivered and newest.route.is_redelivered:
            return max(newest.received_at + _REDELIVERY_SECONDS - now, 0)
        if oldest.route.is_redelivered or self._markers or len(self) >= self._batch_size:
            return 0
        return max(oldest.received_at + self._flush_interval - now, 0)

    def take(self) -> list[Delivery]:
        """One marker, or the records up to the next marker, limit or change of route."""
        waiting = self._waiting
        first = waiting.popleft()
        batch, size = [first], len(first.body)
        if first.marker:
            self._markers -= 1
        else:
            route = first.route
            most = len(waiting) if route.is_redelivered else min(len(waiting), self._batch_size - 1)
            for _ in range(most):
                following = waiting[0]
                is_other_route = following.route is not route and following.route != route
                if size >= BATCH_BYTES or following.marker or is_other_route:
                    break
                size += len(following.body)
                batch.append(waiting.popleft())
        self.bytes -= size
        return batch

    def redelivered_after(self, is_wanted: Callable[[Delivery], bool]) -> set[str]:
        """The MBIDs that have come back behind the first marker that `is_wanted`."""
        if not self._markers:
            return set()
        redelivered = takewhile(lambda each: each.route.is_redelivered, self._waiting)
        behind = dropwhile(lambda each: not (each.marker and is_wanted(each)), redelivered)
        return {each.mbid for each in behind if each.mbid and not each.refusal}


class Subscription:
    def __init__(self, broker: Broker, channel: Channel, inbox: Inbox, window: int) -> None:
        self.channel = channel
        self.inbox = inbox
        self.changed = asyncio.Event()  # something has happened that the consumer must look at
        self.is_receiving = True
        self.unacknowledged = 0
        self.last_delivery_at = time.monotonic()
        self._window = window
        self._reader = DeliveryReader()
        self._throttle = Throttle(broker.valve, BATCH_BYTES)
        channel.closed.add_done_callback(lambda _: self.changed.set())

    async def start(self, queue: str) -> None:
        await self.channel.subscribe(queue, self._window, self._receive)

    def stop_receiving(self) -> None:
        """What comes after this is ignored, and goes back to the queue when the connection closes."""
        self.is_receiving = False
        self._throttle.release()
        self.changed.set()

    def seconds_until_due(self) -> float | None:
        no_more_coming = self.unacknowledged >= self._window or not self.is_receiving
        return self.inbox.seconds_until_due(time.monotonic(), no_more_coming=no_more_coming)

    def take(self) -> list[Delivery]:
        batch = self.inbox.take()
        if self.is_receiving:
            self._throttle.holding(self.inbox.bytes)
        return batch

    def acknowledge(self, batch: Sequence[Delivery]) -> bool:
        """Whether the ack was sent. Batches are acknowledged whole, and in their order."""
        self.unacknowledged -= len(batch)
        return self.channel.acknowledge(batch[-1].tag, multiple=True)

    def _receive(self, tag: int, is_redelivered: bool, headers: dict[str, Any] | None, body: bytes) -> None:
        if not self.is_receiving:
            return
        delivery = self._reader.read(tag, is_redelivered, headers, body)
        self.last_delivery_at = delivery.received_at = time.monotonic()
        if not delivery.route.must_be_held:
            identify(delivery)
        self.unacknowledged += 1
        if self.inbox.add(delivery) or self.unacknowledged >= self._window:
            self._throttle.holding(self.inbox.bytes)
            self.changed.set()
