"""Tells of a server that has fallen silent, long before the timeout gives its connection up."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_SILENT_SECONDS = 4
_CHECK_SECONDS = 0.5

_due_at: dict[Callable[[str], None], float] = {}
_lock = threading.Lock()  # nothing is told once its wait is over


@contextmanager
def telling_of_silence(tell: Callable[[str], None], starts_at: float = 0) -> Iterator[None]:
    """The block waits for a server, from now or from that monotonic time."""
    _start_watching()
    with _lock:
        _due_at[tell] = max(time.monotonic(), starts_at) + _SILENT_SECONDS
    try:
        yield
    finally:
        with _lock:
            _due_at.pop(tell, None)


@cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="silence", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(_CHECK_SECONDS)
        with _lock:
            for tell, due_at in list(_due_at.items()):
                if time.monotonic() > due_at:
                    del _due_at[tell]
                    tell(f"the server has kept us waiting for over {_SILENT_SECONDS} s")
