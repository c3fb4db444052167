"""From a source to the pieces of its text, through any compression and archive, with no temporary file."""

import codecs
import io
import lzma
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from db.model.data_types import find_any_type
from procs.dumps.dump_facts import FACT_NAMES, LONGEST_FACT, DumpFacts
from procs.dumps.errors import BadFile, Unreadable
from procs.dumps.sources import Source
from procs.dumps.unpacking import Chunk, Plain, Tap, chunks

_FIRST_LOOK_BYTES = 2**16  # enough for the members before an official archive's data
_UNREADABLE = {
    b"BZh": "bzip2, as MusicBrainz's PostgreSQL dumps are: download the JSON dumps",
    b"PK\x03\x04": "a zip archive: unpack it first",
    b"7z\xbc\xaf": "a 7z archive: unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd: unpack it first",
    b"\x04\x22\x4d\x18": "lz4: unpack it first",
    codecs.BOM_UTF16_LE: "UTF-16: save it as UTF-8",
    codecs.BOM_UTF16_BE: "UTF-16: save it as UTF-8",
}


@dataclass(frozen=True)
class Piece:
    """The part of a chunk that is the source's text. It can be unpacked in any process."""

    chunk: Chunk
    start: int
    end: int
    position: int  # how far into the file it reaches
    is_first: bool  # and so begins with a whole line

    def unpack(self) -> tuple[bytes, bytes]:
        """The text, and whatever of the archive follows it."""
        content = self.chunk.unpack()
        return content[self.start : self.end], content[self.end :]


class _Cursor(io.RawIOBase):
    """Reads chunks as a file, unpacking little more than is asked for."""

    def __init__(self, unread: Iterator[Chunk]) -> None:
        self.unread = unread
        self.chunk: Chunk = Plain(b"")
        self.offset = 0
        self._unpacked = b""

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size > 0 and self._has_more():
            if len(self._unpacked) < min(self.offset + size, self.chunk.size):
                is_little = self.offset + size <= _FIRST_LOOK_BYTES < self.chunk.size
                self._unpacked = (
                    next(self.chunk.slices(_FIRST_LOOK_BYTES)) if is_little else self.chunk.unpack()
                )
            parts.append(part := self._unpacked[self.offset : self.offset + size])
            if not part:
                raise EOFError
            self.offset += len(part)
            size -= len(part)
        return b"".join(parts)

    def _has_more(self) -> bool:
        while self.offset >= self.chunk.size:
            if (following := next(self.unread, None)) is None:
                return False
            self.chunk, self.offset, self._unpacked = following, 0, b""
        return True


class Content:
    """An open source. Read all of `pieces`, and then `finish`."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self.source = source
        self.facts = DumpFacts(source.version, source.schema_number)
        self.text_size: int | None = None  # only an archive says
        self.position = 0  # in the file, of the last piece that its reader has taken up
        self._tap = Tap(file)
        self._cursor = _Cursor(_with_long_start(chunks(self._tap)))
        start = self._cursor.read(tarfile.BLOCKSIZE)
        self._cursor.offset = 0
        for magic, explanation in _UNREADABLE.items():
            if start.startswith(magic):
                raise Unreadable(explanation)
        self.is_archive = start[257:262] == b"ustar"
        if self.is_archive:
            self.text_size = self._find_data_member()

    def pieces(self) -> Iterator[Piece]:
        left = sys.maxsize if self.text_size is None else self.text_size
        start = self._cursor.offset
        for number, chunk in enumerate(chain([self._cursor.chunk], self._cursor.unread)):
            end = min(chunk.size, start + left)
            yield Piece(chunk, start, end, self._tap.position, is_first=number == 0)
            left -= end - start
            start = 0
            if not left:
                return
        if self.is_archive:
            raise EOFError

    def finish(self, after_text: bytes) -> None:
        """Check the rest of the file, and its checksum. `after_text` comes from the last piece."""
        rest = _Cursor(chain([Plain(after_text)], self._cursor.unread))
        if self.text_size is not None:
            rest.read(-self.text_size % tarfile.BLOCKSIZE)
            with _open_archive(rest) as archive:
                for member in archive:
                    self._note_fact(archive, member)
        for chunk in rest.unread:
            chunk.unpack()
        self.position = self._tap.position
        if self.source.sha256 not in (None, self._tap.sha256.hexdigest()):
            raise BadFile(f"{self.source} has another checksum than SHA256SUMS lists: download it again")

    def _find_data_member(self) -> int:
        """Leaves the cursor at its first byte, and returns its size."""
        wanted = f"mbdump/{self.source.data_type.entity}"
        with _open_archive(self._cursor) as archive:
            for member in archive:
                if re.search(r"(^|/)mbdump/\w", member.name, re.IGNORECASE) and member.isfile():
                    if find_any_type(member.name.rpartition("/")[2]) is not self.source.data_type:
                        raise Unreadable(
                            f"an archive of the wrong entity: it holds {member.name}, not {wanted}"
                        )
                    return member.size
                self._note_fact(archive, member)
        raise Unreadable(f"an archive without {wanted}")

    def _note_fact(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name = member.name.rpartition("/")[2]
        if name in FACT_NAMES and member.isfile() and (file := archive.extractfile(member)):
            self.facts.note(name, file.read(LONGEST_FACT))


def _open_archive(cursor: Any) -> tarfile.TarFile:
    # With a buffer of one block, it reads no further than the header that it has come to.
    return tarfile.open(fileobj=cursor, mode="r|", bufsize=tarfile.BLOCKSIZE)


def _with_long_start(unread: Iterator[Chunk]) -> Iterator[Chunk]:
    """Joins the first chunks if need be, so that the first alone shows the format."""
    first = next(unread, Plain(b""))
    while first.size < tarfile.BLOCKSIZE and (following := next(unread, None)):
        first = Plain(first.unpack() + following.unpack())
    return chain([first], unread)


@contextmanager
def explained(source: object) -> Iterator[None]:
    """Turns what goes wrong in reading that source into BadFile."""
    try:
        yield
    except (EOFError, tarfile.ReadError):
        raise BadFile(f"{source} is truncated or corrupt: download it again") from None
    except (lzma.LZMAError, zlib.error, tarfile.TarError) as error:
        raise BadFile(f"{source} is corrupt ({error}): download it again") from None
    except OSError as error:
        raise BadFile(f"{source} cannot be read: {error.strerror}") from None
    except Unreadable as error:
        raise BadFile(f"{source} is {error}") from None


@contextmanager
def opened(source: Source) -> Iterator[Content]:
    with explained(source), source.location.open() as file:
        yield Content(source, file)
