"""A limit on how long a connection may be busy. Without one, a frozen server would hold us for good."""

import math
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psycopg

_CHECK_SECONDS = 0.25
# How long the server has to answer a cancellation before the connection is cut.
CANCEL_SECONDS = 3


class Deadline:
    """Watches one connection from a thread of its own, until `end` is called."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._at = math.inf
        self._ended = threading.Event()
        self._cutting = threading.Lock()  # once the connection is closed, its descriptor is someone else's
        self.has_passed = False
        threading.Thread(target=self._watch, name="deadline", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds
        self.has_passed = False

    def clear(self) -> None:
        self._at = math.inf

    @property
    def overdue_by(self) -> float:
        return time.monotonic() - self._at

    def end(self) -> None:
        with self._cutting:
            self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(_CHECK_SECONDS):
            if self.overdue_by > CANCEL_SECONDS:
                self._cut()
            elif self.overdue_by > 0:
                # Again and again, because one cancellation can fall between two statements.
                self.has_passed = True
                with self._cutting, suppress(psycopg.Error):
                    self._connection.cancel_safe(timeout=1)

    def _cut(self) -> None:
        with self._cutting, suppress(OSError, psycopg.Error):
            if not self._ended.is_set():
                with socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)
