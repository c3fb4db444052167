"""Deliveries that wait to be written, and the decision when they make a batch."""

from collections import deque
from collections.abc import Callable
from itertools import dropwhile, takewhile

from procs.consumer.deliveries import Delivery

BATCH_BYTES = 8 * 2**20
# Some redelivered messages may have been stored already. They are taken together, once no more have come for
# this long, so that an older version among them is superseded and never written.
_REDELIVERY_SECONDS = 0.1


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
