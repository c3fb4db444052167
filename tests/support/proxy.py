"""A TCP proxy on loopback that can swallow its connections without closing them."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._swallowed = set()
        self._swallowing = False
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def black_hole(self):
        self._swallowing = True
        self._swallowed.update(self._sockets)

    def reset_clients(self):
        """The clients see their connections break, and the server sees nothing."""
        self._swallowed.update(self._sockets)
        for client in self._sockets[::2]:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def swallow_requests(self):
        """The server is still heard, but hears nothing more."""
        self._swallowed.update(self._sockets[::2])

    def end_swallowed(self):
        """The server learns at last that those connections are gone."""
        for client, server in zip(self._sockets[::2], self._sockets[1::2], strict=True):
            if client in self._swallowed:
                with suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)

    def restore(self):
        """For new connections. The swallowed ones stay silent, as after a firewall forgets them."""
        self._swallowing = False

    def close(self):
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += pair
                if self._swallowing:
                    self._swallowed.update(pair)
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                if source not in self._swallowed:
                    sink.sendall(data)
        with suppress(OSError):
            if source not in self._swallowed:
                sink.shutdown(socket.SHUT_WR)
