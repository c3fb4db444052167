"""The HTTP interface beside a load, on a thread of its own."""

import asyncio
import select
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from procs.parent.listeners import listen_for_http
from procs.runtime.errors import UsageError
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings


@contextmanager
def serving(
    settings: Settings, reporters: Mapping[str, Reporter], *, is_required: bool = False
) -> Iterator[bool]:
    """Yields whether it serves. Unless it is required, a port that is taken is no failure."""
    try:
        listener = listen_for_http(settings)
    except UsageError:
        if is_required:
            raise
        yield False
        return
    with listener:
        threading.Thread(target=_serve, args=(reporters, listener.dup()), daemon=True).start()
        try:
            yield True
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # frees the port, which the thread's copy would keep


def _serve(reporters: Mapping[str, Reporter], listener: socket.socket) -> None:
    with listener, suppress(OSError):
        # The web server is slow to import, which a short load is spared unless someone looks.
        select.select([listener], [], [])
        if listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            asyncio.run(_run_server(reporters, listener))


async def _run_server(reporters: Mapping[str, Reporter], listener: socket.socket) -> None:
    from procs.parent.monitor import Monitor
    from procs.parent.web.app import web_app
    from procs.parent.web.server import HttpServer

    # Once the listener is shut down, accepting fails, and that is how this thread ends.
    finished = asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(lambda *_: finished.set())
    monitor = Monitor({name: reporter.snapshot for name, reporter in reporters.items()}, children={})
    sampling = asyncio.create_task(monitor.sample_forever())
    await HttpServer(web_app(monitor), finished).serve_on(listener)
    sampling.cancel()
