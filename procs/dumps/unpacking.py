"""From a file's bytes to blocks of its content. It accepts and refuses what `xz -t` and `gzip -t` do.

Python's own readers would not: they take a damaged later stream for trailing garbage, and end in silence.
"""

import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO
from zlib import crc32

lazy from imagecodecs import LzmaError, lzma_decode  # it has liblzma 5.8

from db.model.imports import BlockPlace
from procs.dumps.errors import Unreadable

_BLOCK_BYTES = 4 * 2**20
_PACKED_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_XZ_MAGIC = b"\xfd7zXZ\0"
_STREAM_HEADER_BYTES = 12
_HAS_BOTH_SIZES = 0xC0
_LARGEST_FIRST_BLOCK = 64 * 2**20  # MusicBrainz's hold 24 MiB. Streams of larger ones are unpacked in turn.
_LARGEST_BLOCK = 2**30


@dataclass(frozen=True)
class Block:
    """A stretch of a file's content that can be unpacked by itself, in any process."""

    data: bytes
    unpacked_size: int | None = None  # only if `data` is packed, as an xz stream
    place: BlockPlace | None = None  # likewise

    @property
    def size(self) -> int:
        return len(self.data) if self.unpacked_size is None else self.unpacked_size

    def unpack(self) -> bytes:
        return self.data if self.unpacked_size is None else b"".join(self.slices(-1))

    def unpack_into(self, buffer: bytearray) -> None:
        """The fast way, for a buffer that is used again. It grows if need be."""
        if self.unpacked_size is None:
            buffer[: self.size] = self.data
            return
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # it loads numpy, which would start one a core
        # With a byte to spare it goes on past the content, and so compares the checksum.
        buffer.extend(bytes(max(self.size + 1 - len(buffer), 0)))
        try:
            if len(lzma_decode(self.data, out=memoryview(buffer)[: self.size + 1])) != self.size:
                raise EOFError
        except LzmaError:
            raise lzma.LZMAError("Corrupt input data") from None

    def slices(self, size: int) -> Iterator[bytes]:
        """Nothing has been checked until the last has been taken."""
        if self.unpacked_size is None:
            yield from (self.data[at : at + size] for at in range(0, self.size, size))
            return
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ)
        yield unpacker.decompress(self.data, size)
        while not unpacker.eof:
            if unpacker.needs_input:
                raise EOFError
            yield unpacker.decompress(b"", size)


class HashingReader(io.BufferedIOBase):
    """Counts and hashes a file's bytes as they are read, and can take some back."""

    def __init__(self, file: IO[bytes], on_read: Callable[[bytes], None] | None = None) -> None:
        self._file = file
        self._taken_back = b""
        self.position = 0
        self.sha256 = hashlib.sha256()
        self.on_read = on_read
        self.has_jumped = False

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        data, self._taken_back = self._taken_back[:size], self._taken_back[size:]
        if len(data) < size:
            fresh = self._file.read(size - len(data))
            self.position += len(fresh)
            self.sha256.update(fresh)
            if self.on_read:
                self.on_read(fresh)
            data += fresh
        return data

    def jump(self, file: IO[bytes], position: int) -> None:
        """Go on with another opening of the same file, which begins there. The hash is then of no use."""
        self._file, self._taken_back, self.position = file, b"", position
        self.has_jumped = True

    @property
    def next_position(self) -> int:
        return self.position - len(self._taken_back)

    def take_back(self, data: bytes) -> None:
        self._taken_back = data + self._taken_back

    def peek(self, size: int) -> bytes:
        self.take_back(data := self.read(size))
        return data


def blocks(file: HashingReader) -> Iterator[Block]:
    """Goes by the content, because a pipe has no name and browsers unpack without renaming."""
    start = file.peek(len(_XZ_MAGIC))
    if start == _XZ_MAGIC:
        yield from _xz(file)
    elif start.startswith(_GZIP_MAGIC):
        yield from _gzip(file)
    else:
        while content := file.read(_BLOCK_BYTES):
            yield Block(content)


def blocks_from(file: HashingReader, place: BlockPlace) -> Iterator[Block]:
    """For a file that has jumped there."""
    yield from _sized_blocks(file, place)
    _skip_padding(file)
    yield from _xz(file)


def _xz(file: HashingReader) -> Iterator[Block]:
    while start := file.peek(64):
        if not start.startswith(_XZ_MAGIC[: len(start)]):
            raise lzma.LZMAError("a stream is followed by something else")
        if _has_sized_blocks(start):
            stream_header = _read_exactly(file, _STREAM_HEADER_BYTES)
            yield from _sized_blocks(file, BlockPlace(file.next_position, stream_header))
        else:
            yield from _xz_stream(file)
        _skip_padding(file)


def _skip_padding(file: HashingReader) -> None:
    if _skip_zeros(file) % 4:
        raise lzma.LZMAError("a stream is followed by padding of the wrong length")


def _xz_stream(file: HashingReader) -> Iterator[Block]:
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ)
    while not unpacker.eof:
        packed = _read_some(file) if unpacker.needs_input else b""
        yield Block(unpacker.decompress(packed, _BLOCK_BYTES))
    file.take_back(unpacker.unused_data)


def _gzip(file: HashingReader) -> Iterator[Block]:
    while file.peek(len(_GZIP_MAGIC)) == _GZIP_MAGIC:
        unpacker = zlib.decompressobj(_GZIP_FORMAT)
        while not unpacker.eof:
            yield Block(unpacker.decompress(unpacker.unconsumed_tail or _read_some(file), _BLOCK_BYTES))
        file.take_back(unpacker.unused_data)
    _skip_zeros(file)
    if file.peek(1):
        raise zlib.error("a member is followed by something else")


def _read_some(file: HashingReader) -> bytes:
    if not (packed := file.read(_PACKED_BYTES)):
        raise EOFError
    return packed


def _skip_zeros(file: HashingReader) -> int:
    skipped = 0
    while file.peek(1) == b"\0":
        data = file.read(_PACKED_BYTES)
        file.take_back(rest := data.lstrip(b"\0"))
        skipped += len(data) - len(rest)
    return skipped


def _has_sized_blocks(start: bytes) -> bool:
    """Whether the stream that starts so says how large its blocks are, as `xz --threads` does."""
    header = io.BytesIO(start[_STREAM_HEADER_BYTES:])
    size_and_flags = header.read(2)
    if len(size_and_flags) < 2 or not size_and_flags[0] or ~size_and_flags[1] & _HAS_BOTH_SIZES:
        return False
    _read_number(header)
    return _read_number(header) <= _LARGEST_FIRST_BLOCK


def _sized_blocks(stream: HashingReader, place: BlockPlace) -> Iterator[Block]:
    """Cuts one xz stream into its blocks without unpacking them, so that each can go to another core.

    Only the framing is read here, as the .xz file format defines it. liblzma checks each block's own header,
    data and checksum when it is unpacked. This works on a pipe, which the index at a file's end would not.
    """
    stream_header = place.stream_header
    flags = stream_header[6:8]
    check_bytes = 4 << ((flags[1] - 1) // 3) if flags[1] else 0
    while (size_byte := _read_exactly(stream, 1)) != b"\0":
        header = size_byte + _read_exactly(stream, size_byte[0] * 4 + 3)
        if crc32(header[:-4]) != int.from_bytes(header[-4:], "little"):
            raise lzma.LZMAError("a block's header is damaged")
        sizes = io.BytesIO(header[2:])
        packed, unpacked = _read_number(sizes), _read_number(sizes)
        if ~header[1] & _HAS_BOTH_SIZES or max(packed, unpacked) > _LARGEST_BLOCK:
            raise Unreadable("an xz file whose blocks are of very different kinds: pack it again")
        data = _read_exactly(stream, packed + -packed % 4 + check_bytes)
        record = _number(len(header) + packed + check_bytes) + _number(unpacked)
        yield Block(b"".join([stream_header, header, data, _ending(flags, 1, record)]), unpacked, place)
        index_bytes, index_crc = place.index_bytes + len(record), crc32(record, place.index_crc)
        place = BlockPlace(
            stream.next_position, stream_header, place.blocks_before + 1, index_bytes, index_crc
        )
    count = _read_exactly(stream, len(_number(place.blocks_before)))
    records = _read_exactly(stream, place.index_bytes)
    ending, start = _ending(flags, place.blocks_before, records), size_byte + count + records
    if crc32(records) != place.index_crc or start + _read_exactly(stream, len(ending) - len(start)) != ending:
        raise lzma.LZMAError("its index does not match its blocks")


def _ending(flags: bytes, count: int, records: bytes) -> bytes:
    """The index and the footer that must follow these blocks."""
    index = b"".join([b"\0", _number(count), records])
    index += bytes(-len(index) % 4)
    footer = (len(index) // 4).to_bytes(4, "little") + flags
    return b"".join([index, _checksum(index), _checksum(footer), footer, b"YZ"])


def _checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(4, "little")


def _number(value: int) -> bytes:
    """Seven bits a byte, the lowest first; a high bit says that more follow."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _read_number(stream: io.BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = int.from_bytes(stream.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _read_exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError
    return data
