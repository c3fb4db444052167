"""Decompression on a thread of its own, so that it runs beside the translation."""

import gzip
import io
import lzma
from concurrent.futures import ThreadPoolExecutor
from typing import Any

BLOCK = 2**20
_AHEAD = 8 * BLOCK  # large, because the thread waits for the GIL several times in each step


class _Gulps:
    """Gives lzma more than the 8 kB that it asks for, since after each helping it waits for the GIL."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream

    def read(self, _size: int) -> bytes:
        return self._stream.read(_AHEAD // 8)


class _ReadAhead(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._thread = ThreadPoolExecutor(1)
        self._next = self._thread.submit(stream.read, _AHEAD)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(self._next.result())
        self._next = self._thread.submit(self._stream.read, _AHEAD)
        return self._block.readinto(buffer)

    def close(self) -> None:
        self._thread.shutdown()
        super().close()


def decompressed(stream: io.BufferedReader) -> io.BufferedReader:
    """Goes by the content, because a pipe has no name and browsers unpack without renaming."""
    start = stream.peek(6)
    if start.startswith(b"\xfd7zXZ\0"):
        gulps: Any = _Gulps(stream)
        return io.BufferedReader(_ReadAhead(lzma.LZMAFile(gulps)), BLOCK)
    if start.startswith(b"\x1f\x8b"):
        return io.BufferedReader(_ReadAhead(gzip.GzipFile(fileobj=stream)), BLOCK)
    return stream
