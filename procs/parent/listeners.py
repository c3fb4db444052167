"""The two listening sockets. They are bound first, so that a clash ends the start before any work."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from procs.runtime.errors import UsageError
from procs.runtime.setting_kinds import Server
from procs.runtime.settings import Settings


def listen_for_http(settings: Settings) -> socket.socket:
    host, port = settings.health_host, settings.health_port
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on {Server(host, port)}: {cause}. Change HEALTH_PORT or HEALTH_HOST."
        ) from None


@contextmanager
def listen_for_control(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _remove_if_stale(path)
            os.fchmod(listener.fileno(), 0o600)  # bind gives the file this mode, so it is never wider
            listener.bind(str(path))
            listener.listen()
        except OSError as error:
            raise UsageError(
                f"Cannot listen on {path}: {error.strerror or error}."
                " If another instance is running, give this one its own CONTROL_SOCKET."
            ) from None
        ours = path.stat()
        try:
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(ours, path.stat()):
                    path.unlink()


def _remove_if_stale(path: Path) -> None:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
