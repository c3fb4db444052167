"""uvicorn as one task among others: on our socket, with our signal handling, asleep when idle."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

# Together they keep silent clients from using up our file descriptors.
_MOST_CONNECTIONS = 200
_ACCEPTED_AT_ONCE = 100


class _BoundedProtocol(H11Protocol):
    """When there are too many connections, the oldest makes room."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.opened_at = time.monotonic()
        super().connection_made(transport)
        still_open = [each for each in self.connections if not each.transport.is_closing()]
        if len(still_open) > _MOST_CONNECTIONS:
            min(still_open, key=attrgetter("opened_at")).transport.abort()


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, finished: asyncio.Event) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_BoundedProtocol,
                backlog=_ACCEPTED_AT_ONCE,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=1,
            )
        )
        self._finished = finished

    async def serve_on(self, listener: socket.socket) -> None:
        await self.serve([listener])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._finished.wait()
