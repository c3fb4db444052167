"""The HTTP interface beside a load, on a thread of its own."""

import asyncio
import math
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from procs.parent.listeners import listen_for_http
from procs.runtime.board import Mode
from procs.runtime.errors import UsageError
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings
lazy from procs.parent.monitor import Monitor
lazy from procs.parent.web.app import web_app
lazy from procs.parent.web.server import HttpServer

_LINGER_SECONDS = 2  # the page asks every second


@dataclass
class Page:
    is_served: bool = False
    outcome: str | None = None  # to be set at the end, so that the page can tell it from a crash
    _asked_at: float = -math.inf
    _has_told_outcome: threading.Event = field(default_factory=threading.Event)

    def outcome_for_viewer(self) -> str | None:
        self._asked_at = time.monotonic()
        if self.outcome:
            self._has_told_outcome.set()
        return self.outcome

    def linger(self) -> None:
        """Only if someone is watching."""
        if self.outcome and time.monotonic() - self._asked_at < _LINGER_SECONDS:
            self._has_told_outcome.wait(_LINGER_SECONDS)
            time.sleep(0.1)  # for that answer to be sent


@contextmanager
def serving(
    settings: Settings, mode: Mode, reporters: Mapping[str, Reporter], *, is_required: bool = False
) -> Iterator[Page]:
    """Unless it is required, a port that is taken is no failure."""
    try:
        listener = listen_for_http(settings)
    except UsageError:
        if is_required:
            raise
        yield Page()
        return
    page = Page(is_served=True)
    with listener:
        run = partial(_run_server, settings, mode, reporters, page)
        threading.Thread(target=_serve, args=(run, listener.dup()), daemon=True).start()
        try:
            yield page
            page.linger()
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # frees the port, which the thread's copy would keep


def _serve(run: Callable[[socket.socket], Coroutine[None, None, None]], listener: socket.socket) -> None:
    with listener, suppress(OSError):
        # The web server is slow to import, which a short load is spared unless someone looks.
        select.select([listener], [], [])
        if listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            asyncio.run(run(listener))


async def _run_server(
    settings: Settings, mode: Mode, reporters: Mapping[str, Reporter], page: Page, listener: socket.socket
) -> None:
    # Once the listener is shut down, accepting fails, and that is how this thread ends.
    finished = asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(lambda *_: finished.set())
    monitor = Monitor(
        settings, mode, {name: reporter.snapshot for name, reporter in reporters.items()}, children={}
    )
    sampling = asyncio.create_task(monitor.sample_forever())
    await HttpServer(web_app(monitor, page.outcome_for_viewer), finished).serve_on(listener)
    sampling.cancel()
