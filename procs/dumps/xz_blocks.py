"""Cuts an xz stream into its blocks without unpacking them, so that each can go to another core.

Only the framing is read here, as the .xz file format defines it. liblzma checks each block's own header,
data and checksum when it is unpacked. This works on a pipe, which the index at a file's end would not.
"""

import io
import lzma
from collections.abc import Iterator
from dataclasses import dataclass
from zlib import crc32

from procs.dumps.errors import Unreadable

MAGIC = b"\xfd7zXZ\0"
STREAM_HEADER_BYTES = 12
_HAS_BOTH_SIZES = 0xC0
_LARGEST_FIRST_BLOCK = 64 * 2**20  # MusicBrainz's hold 24 MiB. Streams of larger ones are unpacked in turn.
_LARGEST_BLOCK = 2**30


@dataclass(frozen=True)
class Block:
    stream: bytes  # a complete stream of this one block
    size: int  # unpacked

    def unpack(self) -> bytes:
        return b"".join(self.slices(-1))

    def slices(self, size: int) -> Iterator[bytes]:
        """Nothing has been checked until the last has been taken."""
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ)
        yield unpacker.decompress(self.stream, size)
        while not unpacker.eof:
            if unpacker.needs_input:
                raise EOFError
            yield unpacker.decompress(b"", size)


def has_sized_blocks(start: bytes) -> bool:
    """Whether the stream that starts so says how large its blocks are, as `xz --threads` does."""
    header = io.BytesIO(start[STREAM_HEADER_BYTES:])
    size_and_flags = header.read(2)
    if len(size_and_flags) < 2 or not size_and_flags[0] or ~size_and_flags[1] & _HAS_BOTH_SIZES:
        return False
    _read_number(header)
    return _read_number(header) <= _LARGEST_FIRST_BLOCK


def blocks(stream: io.BufferedIOBase) -> Iterator[Block]:
    """Reads one stream to its end."""
    stream_header = _read_exactly(stream, STREAM_HEADER_BYTES)
    flags = stream_header[6:8]
    check_bytes = 4 << ((flags[1] - 1) // 3) if flags[1] else 0
    records = []
    while (size_byte := _read_exactly(stream, 1)) != b"\0":
        header = size_byte + _read_exactly(stream, size_byte[0] * 4 + 3)
        if crc32(header[:-4]) != int.from_bytes(header[-4:], "little"):
            raise lzma.LZMAError("a block's header is damaged")
        sizes = io.BytesIO(header[2:])
        packed, unpacked = _read_number(sizes), _read_number(sizes)
        if ~header[1] & _HAS_BOTH_SIZES or max(packed, unpacked) > _LARGEST_BLOCK:
            raise Unreadable("an xz file whose blocks are of very different kinds: pack it again")
        data = _read_exactly(stream, packed + -packed % 4 + check_bytes)
        records.append(_number(len(header) + packed + check_bytes) + _number(unpacked))
        yield Block(b"".join([stream_header, header, data, _ending(flags, records[-1:])]), unpacked)
    ending = _ending(flags, records)
    if size_byte + _read_exactly(stream, len(ending) - 1) != ending:
        raise lzma.LZMAError("its index does not match its blocks")


def _ending(flags: bytes, records: list[bytes]) -> bytes:
    """The index and the footer that must follow these blocks."""
    index = b"".join([b"\0", _number(len(records)), *records])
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
