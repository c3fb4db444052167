"""Starts a private server again when it has stopped."""

import threading
from collections.abc import Callable
from contextlib import suppress

from procs.local.daemon import Server
from procs.runtime.errors import Failure

_CHECK_SECONDS = 0.5


class Keeper:
    """Its thread outlives the servers, because the kernel ties each to the thread that started it."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self.servers: list[Server] = []
        self._announce = announce
        self._is_released = threading.Event()
        self._starting = threading.Lock()
        threading.Thread(target=self._keep, name="keeper", daemon=True).start()

    def release(self) -> None:
        """Call this before stopping the servers."""
        with self._starting:
            self._is_released.set()

    def _keep(self) -> None:
        told: set[Server] = set()
        while not self._is_released.wait(_CHECK_SECONDS):
            for server in list(self.servers):
                if (cause := server.cause_of_end()) and server not in told:
                    told.add(server)
                    self._announce(
                        f"{server.name} has stopped ({cause}), and is started again. See {server.log_file}"
                    )
                with suppress(Failure):
                    if cause:
                        self._restart(server)
                        told.discard(server)
                        self._announce(f"{server.name} is up again.")
        threading.Event().wait()

    def _restart(self, server: Server) -> None:
        with self._starting:
            if self._is_released.is_set():
                raise Failure("We are stopping.")
            server.begin_starting()
        server.finish_starting()
