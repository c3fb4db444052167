"""Deliveries that wait to be written, and the decision when they make a batch."""

from collections import deque
from typing import Any

from db.errors import BadMessage
from db.messages import HEAD, MARKER, Marker, decode, probable_mbid
from db.writer import Message
from procs.broker.dead_letter_format import REPLAYED, refused_at, whole_number

BATCH_BYTES = 8 * 2**20


class Delivery(Message, gc=False, eq=False):
    tag: int = 0
    received_at: float = 0.0
    returns: int = 0  # how often it went back to the queue
    marker: Marker | None = None
    dead_letter_headers: dict[str, Any] | None = None


def read_delivery(tag: int, redelivered: bool, headers: Any, body: bytes, now: float) -> Delivery:
    delivery = Delivery(body, None, redelivered, tag=tag, received_at=now)
    if headers:
        delivery.returns = whole_number(headers, "x-delivery-count") if redelivered else 0
        if REPLAYED in headers:
            delivery.repeated, delivery.first_refused_at = True, refused_at(headers)
    return delivery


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
        if no_more_coming or self._markers or len(self) >= self._batch_size or self.bytes >= BATCH_BYTES:
            return 0
        return max(self._waiting[0].received_at + self._flush_interval - now, 0)

    def take(self) -> list[Delivery]:
        """One marker, or the records up to the next marker or limit."""
        waiting, batch = self._waiting, [self._waiting.popleft()]
        size = len(batch[0].body)
        if batch[0].marker:
            self._markers -= 1
        else:
            for _ in range(min(len(waiting), self._batch_size - 1)):
                if size >= BATCH_BYTES or waiting[0].marker:
                    break
                size += len(waiting[0].body)
                batch.append(waiting.popleft())
        self.bytes -= size
        return batch
