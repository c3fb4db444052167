"""A load waits out an outage of the database, and says so."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from db.errors import DatabaseUnavailable, Replaced
from db.retrying import Backoff

T = TypeVar("T")


@dataclass(frozen=True)
class Outage:
    type_name: str | None  # None if it is not of one type
    reason: str | None  # None when it is over


def persist(job: Callable[[], T], tell: Callable[[Outage], None], type_name: str | None = None) -> T:
    """`Replaced` is waited out too: the load's turn comes back when its lost connection has."""
    backoff, told = Backoff(), None
    while True:
        try:
            result = job()
        except (DatabaseUnavailable, Replaced) as failure:
            if backoff.is_outage(failure) and str(failure) != told:
                tell(Outage(type_name, told := str(failure)))
            time.sleep(backoff.delay_after(failure))
        else:
            if told:
                tell(Outage(type_name, None))
            return result
