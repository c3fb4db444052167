"""Stops pika from reading its socket. Prefetch counts messages; this is what bounds them in bytes."""

import asyncio
from collections.abc import Callable

from pika.adapters.asyncio_connection import _AsyncioIOServicesAdapter

# A shut valve reads once a second, at most 100 kB, so that pika sees a live broker. After this many
# reads it lets the connection time out, or a long outage would fill the memory after all.
_MOST_SIPS = 300


class Valve(_AsyncioIOServicesAdapter):
    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, Callable[[], None]] = {}
        self._next_sip: asyncio.TimerHandle | None = None

    def shut(self) -> None:
        if not self._next_sip:
            self._next_sip = self._loop.call_later(1, self._sip, _MOST_SIPS)
            for descriptor in self._readers:
                super().remove_reader(descriptor)

    def open(self) -> None:
        if self._next_sip:
            self._next_sip.cancel()
            self._next_sip = None
            for descriptor, read in self._readers.items():
                super().set_reader(descriptor, read)
                self._loop.call_soon(read)  # TLS may hold data that the socket no longer shows

    def set_reader(self, fd: int, on_readable: Callable[[], None]) -> None:
        self._readers[fd] = on_readable
        if not self._next_sip:
            super().set_reader(fd, on_readable)

    def remove_reader(self, fd: int) -> bool:
        self._readers.pop(fd, None)
        return super().remove_reader(fd)

    def add_callback_threadsafe(self, callback: Callable[[], None]) -> None:
        # Under TLS, pika schedules its next read itself.
        if not (self._next_sip and callback in self._readers.values()):
            super().add_callback_threadsafe(callback)

    def _sip(self, sips_left: int) -> None:
        if sips_left:
            self._next_sip = self._loop.call_later(1, self._sip, sips_left - 1)
            for read in list(self._readers.values()):
                read()
