"""From a file's bytes to chunks of its content. It accepts and refuses what `xz -t` and `gzip -t` do.

Python's own readers would not: they take a damaged later stream for trailing garbage, and end in silence.
"""

import hashlib
import io
import lzma
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from procs.dumps import xz_blocks
from procs.dumps.xz_blocks import Block

CHUNK_BYTES = 4 * 2**20
_PACKED_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Plain:
    content: bytes

    @property
    def size(self) -> int:
        return len(self.content)

    def unpack(self) -> bytes:
        return self.content

    def slices(self, size: int) -> Iterator[bytes]:
        return (self.content[at : at + size] for at in range(0, self.size, size))


Chunk = Plain | Block


class Tap(io.BufferedIOBase):
    """Counts and hashes a file's bytes as they are read, and can take some back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._taken_back = b""
        self.position = 0
        self.sha256 = hashlib.sha256()

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        data, self._taken_back = self._taken_back[:size], self._taken_back[size:]
        if len(data) < size:
            fresh = self._file.read(size - len(data))
            self.position += len(fresh)
            self.sha256.update(fresh)
            data += fresh
        return data

    def take_back(self, data: bytes) -> None:
        self._taken_back = data + self._taken_back

    def peek(self, size: int) -> bytes:
        self.take_back(data := self.read(size))
        return data


def chunks(tap: Tap) -> Iterator[Chunk]:
    """Goes by the content, because a pipe has no name and browsers unpack without renaming."""
    start = tap.peek(len(xz_blocks.MAGIC))
    if start == xz_blocks.MAGIC:
        yield from _xz(tap)
    elif start.startswith(_GZIP_MAGIC):
        yield from _gzip(tap)
    else:
        while content := tap.read(CHUNK_BYTES):
            yield Plain(content)


def _xz(tap: Tap) -> Iterator[Chunk]:
    while start := tap.peek(64):
        if not start.startswith(xz_blocks.MAGIC[: len(start)]):
            raise lzma.LZMAError("a stream is followed by something else")
        yield from xz_blocks.blocks(tap) if xz_blocks.has_sized_blocks(start) else _xz_stream(tap)
        if _skip_zeros(tap) % 4:
            raise lzma.LZMAError("a stream is followed by padding of the wrong length")


def _xz_stream(tap: Tap) -> Iterator[Chunk]:
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ)
    while not unpacker.eof:
        packed = _read_some(tap) if unpacker.needs_input else b""
        yield Plain(unpacker.decompress(packed, CHUNK_BYTES))
    tap.take_back(unpacker.unused_data)


def _gzip(tap: Tap) -> Iterator[Chunk]:
    while tap.peek(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        unpacker = zlib.decompressobj(_GZIP_FORMAT)
        while not unpacker.eof:
            yield Plain(unpacker.decompress(unpacker.unconsumed_tail or _read_some(tap), CHUNK_BYTES))
        tap.take_back(unpacker.unused_data)
    _skip_zeros(tap)
    if tap.peek(1):
        raise zlib.error("a member is followed by something else")


def _read_some(tap: Tap) -> bytes:
    if not (packed := tap.read(_PACKED_BYTES)):
        raise EOFError
    return packed


def _skip_zeros(tap: Tap) -> int:
    skipped = 0
    while tap.peek(1) == b"\0":
        data = tap.read(_PACKED_BYTES)
        tap.take_back(rest := data.lstrip(b"\0"))
        skipped += len(data) - len(rest)
    return skipped
