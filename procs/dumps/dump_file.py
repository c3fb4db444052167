"""An open source: what it says about its dump, and the blocks of its lines, through any packing."""

import codecs
import io
import lzma
import re
import sys
import tarfile
import tempfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from typing import IO, Any

from db.model.data_types import find_any_type
from db.model.imports import Checkpoint
from db.model.versions import SHORTEST_GAP, DumpVersion
from procs.dumps.errors import BadFile, NewerFormat, Unreadable, WrongChecksum
from procs.dumps.sources import Download, File, Saved, Source, age_of
from procs.dumps.unpacking import Block, HashingReader, blocks, blocks_from
from procs.runtime.errors import Failure

KNOWN_SCHEMA_NUMBER = 1
FACT_NAMES = ("TIMESTAMP", "REPLICATION_SEQUENCE", "JSON_DUMPS_SCHEMA_NUMBER")
LONGEST_FACT = 100
_FIRST_LOOK_BYTES = 2**16  # enough for the members before an official archive's data
_SMALL_DOWNLOAD_BYTES = 4 * 2**20
_LARGEST_COPY_IN_MEMORY = 32 * 2**20
_UNREADABLE = {
    b"BZh": "bzip2, as MusicBrainz's PostgreSQL dumps are: download the JSON dumps, or see --redirects",
    b"PK\x03\x04": "a zip archive: unpack it first",
    b"7z\xbc\xaf": "a 7z archive: unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd: unpack it first",
    b"\x04\x22\x4d\x18": "lz4: unpack it first",
    codecs.BOM_UTF16_LE: "UTF-16: save it as UTF-8",
    codecs.BOM_UTF16_BE: "UTF-16: save it as UTF-8",
}


@dataclass
class DumpFacts:
    """What a dump says about itself, in the small members of its archives."""

    version: DumpVersion | None = None  # at first, what its folder's name says
    schema_number: int | None = None

    def note(self, name: str, content: bytes) -> None:
        """A member that makes no sense says nothing."""
        with suppress(ValueError):
            text = content.decode("utf-8-sig").strip()
            version = self.version or DumpVersion()
            if name == "TIMESTAMP":
                self.version = _with_packing_time(version, datetime.fromisoformat(text))
            elif name == "REPLICATION_SEQUENCE":
                self.version = DumpVersion(
                    int(text), version.started_at, version.packed_at, version.is_hourly
                )
            elif name == "JSON_DUMPS_SCHEMA_NUMBER":
                self.schema_number = int(text)


def _with_packing_time(version: DumpVersion, packed_at: datetime) -> DumpVersion:
    packed_at = packed_at.replace(tzinfo=packed_at.tzinfo or UTC)
    started_at = version.started_at
    if started_at and not timedelta(0) <= packed_at - started_at < SHORTEST_GAP:
        started_at = None  # the archive has been put in another dump's folder
    return DumpVersion(version.sequence, started_at, packed_at, version.is_hourly)


@dataclass(frozen=True)
class DataBlock:
    """A block, and the part of it that is the source's lines. That can begin and end in mid-line."""

    block: Block
    start: int
    end: int
    position: int  # how far into the file it reaches
    is_first: bool  # and so begins with a whole line
    offset: int  # of the block's first byte, from the start of the lines
    hash_so_far: str | None  # of the file, unless a part of it has been passed over

    def unpack(self) -> tuple[bytes, bytes]:
        """The lines, and whatever of the archive follows them."""
        content = self.block.unpack()
        return content[self.start : self.end], content[self.end :]


class _Cursor(io.RawIOBase):
    """Reads blocks as a file, unpacking little more than is asked for."""

    def __init__(self, unread: Iterator[Block]) -> None:
        self.unread = unread
        self.block = Block(b"")
        self.offset = 0
        self._unpacked = b""

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size > 0 and self._has_more():
            if len(self._unpacked) < min(self.offset + size, self.block.size):
                is_little = self.offset + size <= _FIRST_LOOK_BYTES < self.block.size
                self._unpacked = (
                    next(self.block.slices(_FIRST_LOOK_BYTES)) if is_little else self.block.unpack()
                )
            parts.append(part := self._unpacked[self.offset : self.offset + size])
            if not part:
                raise EOFError
            self.offset += len(part)
            size -= len(part)
        return b"".join(parts)

    def _has_more(self) -> bool:
        while self.offset >= self.block.size:
            if (following := next(self.unread, None)) is None:
                return False
            self.block, self.offset, self._unpacked = following, 0, b""
        return True


class DumpFile:
    """Read all of `data_blocks`, and then `finish`."""

    def __init__(
        self, source: Source, file: IO[bytes], on_read: Callable[[bytes], None] | None = None
    ) -> None:
        self.source = source
        self.facts = DumpFacts(source.version, source.schema_number)
        self.text_size: int | None = None  # only an archive says
        self.file = HashingReader(file, on_read)
        self.open_at: Callable[[int], IO[bytes]] | None = None  # if that is cheaper than reading up to there
        self._cursor = _Cursor(_with_long_start(blocks(self.file)))
        start = self._cursor.read(tarfile.BLOCKSIZE)
        self._cursor.offset = 0
        for magic, explanation in _UNREADABLE.items():
            if start.startswith(magic):
                raise Unreadable(explanation)
        self.is_archive = start[257:262] == b"ustar"
        if self.is_archive:
            self.text_size = self._find_data_member()

    def data_blocks(self, start: Checkpoint | None = None) -> Iterator[DataBlock]:
        """From the start of the lines, or from that checkpoint."""
        first = start.offset if start else 0
        end = sys.maxsize if self.text_size is None else self.text_size
        offset, unread = -self._cursor.offset, chain([self._cursor.block], self._cursor.unread)
        if start and start.block and self.open_at and start.block.position > self.file.position:
            self.file.jump(self.open_at(start.block.position), start.block.position)
            self._cursor.unread = blocks_from(self.file, start.block)
            offset, unread = start.block_offset, chain(self._cursor.unread)
        is_first = True
        for block in unread:
            following = offset + block.size
            hash_so_far = None if self.file.has_jumped else self.file.sha256.hexdigest()
            if (
                start
                and offset <= start.block_offset < following
                and not _is_as_before(block, hash_so_far, start)
            ):
                raise Unreadable("not what it was when its load stopped: load it again")
            if following > first or following >= end:
                own = max(first - offset, 0), min(block.size, end - offset)
                yield DataBlock(block, *own, self.file.position, is_first, offset, hash_so_far)
                is_first = False
            if following >= end:
                return
            offset = following
        if self.is_archive:
            raise EOFError

    def finish(self, after_lines: bytes) -> None:
        """Check the rest of the file, and its checksum. `after_lines` comes from the last data block."""
        rest = _Cursor(chain([Block(after_lines)], self._cursor.unread))
        if self.text_size is not None:
            rest.read(-self.text_size % tarfile.BLOCKSIZE)
            with _open_archive(rest) as archive:
                for member in archive:
                    self._note_fact(archive, member)
        for block in rest.unread:
            block.unpack()
        if not self.file.has_jumped and self.source.sha256 not in (None, self.file.sha256.hexdigest()):
            raise WrongChecksum.of(self.source)

    def skip_to_schema_number(self) -> int | None:
        """It comes after the lines, whose blocks are passed over still packed."""
        [last] = deque(self.data_blocks(), maxlen=1)
        _, after_lines = last.unpack()
        self.finish(after_lines)
        return self.facts.schema_number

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


def _is_as_before(block: Block, hash_so_far: str | None, checkpoint: Checkpoint) -> bool:
    if hash_so_far and checkpoint.hash_so_far:
        return hash_so_far == checkpoint.hash_so_far
    return checkpoint.block in (None, block.place)


def _open_archive(cursor: Any) -> tarfile.TarFile:
    # With a buffer of one block, it reads no further than the header that it has come to.
    return tarfile.open(fileobj=cursor, mode="r|", bufsize=tarfile.BLOCKSIZE)


def _with_long_start(unread: Iterator[Block]) -> Iterator[Block]:
    """Joins the first blocks if need be, so that the first alone shows what kind of file it is."""
    first = next(unread, Block(b""))
    while first.size < tarfile.BLOCKSIZE and (following := next(unread, None)):
        first = Block(first.unpack() + following.unpack())
    return chain([first], unread)


@contextmanager
def opened(
    source: Source, *, schema_number_first: bool = False, on_read: Callable[[bytes], None] | None = None
) -> Iterator[DumpFile]:
    """Whatever goes wrong in reading it becomes BadFile.

    With `schema_number_first`, an archive whose number is not known is gone through twice. If it is a pipe or
    a download, that takes a temporary copy.
    """
    if source.failure:
        raise source.failure
    require_known_schema(source, source.schema_number)
    with as_bad_file(source), source.location.open() as file, ExitStack() as cleanup:
        if schema_number_first and source.schema_number is None:
            yield _checked_beforehand(source, file, cleanup)
        else:
            dump_file = DumpFile(source, file, on_read)
            if isinstance(location := source.location, Download):
                dump_file.open_at = partial(_open_instead, file, location, cleanup)
            yield dump_file


@contextmanager
def as_bad_file(source: object) -> Iterator[None]:
    try:
        yield
    except EOFError, tarfile.ReadError:
        raise BadFile(f"{source} is truncated or corrupt: download it again") from None
    except (lzma.LZMAError, zlib.error, tarfile.TarError) as error:
        raise BadFile(f"{source} is corrupt ({error}): download it again") from None
    except OSError as error:
        raise BadFile(f"{source} cannot be read: {error.strerror or error}") from None
    except Unreadable as error:
        raise BadFile(f"{source} is {error}") from None


def _open_instead(file: IO[bytes], location: Download, cleanup: ExitStack, position: int) -> IO[bytes]:
    file.close()
    return cleanup.enter_context(location.open_at(position))


def require_known_schema(source: Source, number: int | None) -> None:
    if number is not None and number > KNOWN_SCHEMA_NUMBER:
        raise NewerFormat(
            f"{source} is in a newer format: its JSON_DUMPS_SCHEMA_NUMBER is {number}, and this program knows"
            f" only {KNOWN_SCHEMA_NUMBER}. Upgrade brainztableinator."
        )


def with_schema_numbers(sources: Sequence[Source]) -> list[Source]:
    """All archives of a dump have the same number, so the smallest that can be read tells it for the rest."""
    dumps: dict[object, list[Source]] = defaultdict(list)
    for source in sources:
        if source.version and source.schema_number is None:
            dumps[source.location.folders, age_of(source.version)].append(source)
    learnt = {source: source for source in sources}
    for dump in dumps.values():
        for candidate in _quick_to_read(dump):
            learnt[candidate] = tried = _with_schema_number(candidate)
            if tried.schema_number is not None:
                learnt |= {each: replace(learnt[each], schema_number=tried.schema_number) for each in dump}
                break
    return [learnt[source] for source in sources]


def _quick_to_read(dump: list[Source]) -> list[Source]:
    def is_quick(source: Source) -> bool:
        if isinstance(source.location, File):
            return source.text_size is not None and len(dump) > 1  # a lone one is checked when it is opened
        return source.size is not None and source.size <= _SMALL_DOWNLOAD_BYTES

    own = sorted(filter(is_quick, dump), key=lambda source: source.size or 0)
    data_types = {source.data_type for source in dump}
    return own + [each for each in dump[0].small_siblings if each.data_type not in data_types]


def _with_schema_number(source: Source) -> Source:
    try:
        content: list[bytes] = []
        is_download = not isinstance(source.location, File)
        with opened(source, on_read=content.append if is_download else None) as dump_file:
            number = dump_file.skip_to_schema_number()
    except Failure as failure:
        return replace(source, failure=failure)
    location = Saved(source.location, b"".join(content)) if is_download else source.location
    return replace(source, location=location, schema_number=number)


def _checked_beforehand(source: Source, file: IO[bytes], cleanup: ExitStack) -> DumpFile:
    if file.seekable():
        again, start = file, file.tell()
        first = DumpFile(source, file)
    else:
        again = cleanup.enter_context(tempfile.SpooledTemporaryFile(_LARGEST_COPY_IN_MEMORY))  # noqa: SIM115
        start = 0
        first = DumpFile(source, file, partial(_add_to_copy, source, again))
    if not first.is_archive:
        first.file.on_read = None
        return first
    require_known_schema(source, first.skip_to_schema_number())
    again.seek(start)
    return DumpFile(source, again)


def _add_to_copy(source: Source, copy: IO[bytes], data: bytes) -> None:
    try:
        copy.write(data)
    except OSError as error:
        raise Failure(
            f"{source} shows its format only at its end, and cannot be kept meanwhile: {error.strerror}."
            " Set TMPDIR to a folder with room, or save it as a file."
        ) from None
