"""Stops pika from reading its socket. Prefetch counts messages; this is what bounds them in bytes."""

from collections.abc import Callable

from pika.adapters.asyncio_connection import _AsyncioIOServicesAdapter


class Valve(_AsyncioIOServicesAdapter):
    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, Callable[[], None]] = {}
        self.is_shut = False

    def shut(self) -> None:
        """Both ends give up on a connection that stays shut for more than about 15 s."""
        if not self.is_shut:
            self.is_shut = True
            for descriptor in self._readers:
                super().remove_reader(descriptor)

    def open(self) -> None:
        if self.is_shut:
            self.is_shut = False
            for descriptor, read in self._readers.items():
                super().set_reader(descriptor, read)
                self._loop.call_soon(read)  # TLS may hold data that the socket no longer shows

    def set_reader(self, fd: int, on_readable: Callable[[], None]) -> None:
        self._readers[fd] = on_readable
        if not self.is_shut:
            super().set_reader(fd, on_readable)

    def remove_reader(self, fd: int) -> bool:
        self._readers.pop(fd, None)
        return super().remove_reader(fd)

    def add_callback_threadsafe(self, callback: Callable[[], None]) -> None:
        # Under TLS, pika schedules its next read itself.
        if not (self.is_shut and callback in self._readers.values()):
            super().add_callback_threadsafe(callback)
