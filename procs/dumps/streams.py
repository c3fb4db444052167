"""From a source's bytes to its lines, through any compression and archive, with no temporary file."""

import codecs
import gzip
import hashlib
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from db.data_types import find_data_type
from procs.dumps.sources import STDIN, Source
from procs.dumps.unpacking import BLOCK, decompressed
from procs.errors import Failure

LONGEST_LINE = 2**30
_UNREADABLE = {
    b"BZh": "bzip2, as MusicBrainz's PostgreSQL dumps are: download the JSON dumps",
    b"PK\x03\x04": "a zip archive: unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd: unpack it first",
    codecs.BOM_UTF16_LE: "UTF-16: save it as UTF-8",
    codecs.BOM_UTF16_BE: "UTF-16: save it as UTF-8",
}


class BadFile(Failure):
    """Nothing more can be read from this source."""


class Tap(io.RawIOBase):
    """Counts and hashes the bytes as they are on disk."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.position = 0
        self.sha256 = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)  # fills it, even from a pipe, so that a peek sees enough
        self.position += count
        self.sha256.update(buffer[:count])
        return count


def read_lines(source: Source, longest: int = LONGEST_LINE) -> Iterator[tuple[list[bytes | None], int]]:
    """Runs of lines, each with how far into the file it reaches. A line past the limit is None."""
    try:
        with ExitStack() as stack:
            file = open(0, "rb", closefd=False) if source.path == STDIN else source.path.open("rb")  # noqa: SIM115
            tap = Tap(stack.enter_context(file))
            content = stack.enter_context(decompressed(io.BufferedReader(tap, 2**16)))
            _refuse_other_formats(content.peek(8))
            is_archive = content.peek(262)[257:262] == b"ustar"
            for part in _members(content, source) if is_archive else [content]:
                for lines in _split(part, longest):
                    yield lines, tap.position
            while content.read(BLOCK):
                pass  # a compressed file's own checksum is at its very end
    except (EOFError, tarfile.ReadError):
        raise BadFile(f"{source} is truncated or corrupt: download it again") from None
    except (lzma.LZMAError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise BadFile(f"{source} is corrupt ({error}): download it again") from None
    except OSError as error:
        raise BadFile(f"{source} cannot be read: {error.strerror}") from None
    except _Unreadable as error:
        raise BadFile(f"{source} is {error}") from None
    if source.sha256 not in (None, tap.sha256.hexdigest()):
        raise BadFile(f"{source} has another checksum than SHA256SUMS lists: download it again")


class _Unreadable(Exception):
    pass


def _refuse_other_formats(start: bytes) -> None:
    for magic, explanation in _UNREADABLE.items():
        if start.startswith(magic):
            raise _Unreadable(explanation)


def _members(content: IO[bytes], source: Source) -> Iterator[IO[bytes]]:
    wanted = f"mbdump/{source.data_type.entity}"
    with tarfile.open(fileobj=content, mode="r|", bufsize=BLOCK) as archive:
        for member in archive:
            if re.search(r"(^|/)mbdump/\w", member.name, re.IGNORECASE) and member.isfile():
                if find_data_type(member.name.rpartition("/")[2]) != source.data_type:
                    raise _Unreadable(f"an archive of the wrong entity: it holds {member.name}, not {wanted}")
                yield from filter(None, [archive.extractfile(member)])
                return
    raise _Unreadable(f"an archive without {wanted}")


def _split(stream: IO[bytes], longest: int) -> Iterator[list[bytes | None]]:
    while chunk := stream.read(min(BLOCK, longest)):
        whole = chunk.rfind(b"\n") + 1
        lines: list[bytes | None] = [*chunk[:whole].splitlines()]
        if whole < len(chunk):
            last = chunk[whole:] + stream.readline(longest + 1 - (len(chunk) - whole))
            if len(last) <= longest or last.endswith(b"\n"):
                lines += last.splitlines()
            else:
                lines.append(None)
                while last and not last.endswith(b"\n"):
                    last = stream.readline(BLOCK)
            del last
        yield lines
