"""A file or download to read, and the imports that several of them make."""

import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol, runtime_checkable

from db.model.data_types import DataType, find_any_type
from db.model.versions import DumpVersion, is_older
from procs.runtime.errors import Failure, UsageError

# Those that we cannot read are among them, so that such a file is refused and not passed over.
_SUFFIX = "tar|jsonl|ndjson|json|txt|xz|gz|txz|tgz|zst|zstd|tzst|bz2|tbz2|zip|7z|lz4|lzma|part|crdownload"
# What wget, browsers and file managers add to the name of a second copy.
_COPY = r"\.\d+|\s*\(\d+\)|-\d+|[ -]+copy(?: \d+)?"
_ENDINGS = re.compile(rf"(?:\.(?:{_SUFFIX})|{_COPY})*$", re.IGNORECASE)
_SUM = re.compile(r"([0-9a-fA-F]{64})\s+\*?(?:.*/)?(.+)")


class Location(Protocol):
    """Where a source's bytes come from. Its text, which is shown to the user, holds no secret."""

    @property
    def name(self) -> str:
        """The last part of its path."""

    @property
    def folders(self) -> tuple[str, ...]:
        """The other parts, outermost first."""

    def open(self) -> IO[bytes]:
        """A read returns less than it was asked for only at the end."""


@runtime_checkable
class Download(Location, Protocol):
    def open_at(self, position: int) -> IO[bytes]: ...


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def folders(self) -> tuple[str, ...]:
        return self.path.parent.resolve().parts

    def open(self) -> IO[bytes]:
        return self.path.open("rb")


@dataclass(frozen=True)
class Descriptor:
    """Standard input, or the shell's `<(…)`. Our other processes reach it through the one that has it."""

    number: int
    owner: int = field(default_factory=os.getpid)

    def __str__(self) -> str:
        return f"/dev/fd/{self.number}" if self.number else "standard input"

    @property
    def name(self) -> str:
        return str(self.number or "-")

    @property
    def folders(self) -> tuple[str, ...]:
        return ()

    def open(self) -> IO[bytes]:
        if self.number == 0 or self.owner == os.getpid():
            return os.fdopen(self.number, "rb", closefd=False)
        # Without O_NONBLOCK, opening a pipe whose writer has finished would wait for another.
        reopened = os.open(f"/proc/{self.owner}/fd/{self.number}", os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(reopened, True)
        return os.fdopen(reopened, "rb")


@dataclass(frozen=True)
class Saved:
    """A small download that has been made already."""

    original: Location
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return str(self.original)

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def folders(self) -> tuple[str, ...]:
        return self.original.folders

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.content)


@dataclass(frozen=True)
class Source:
    location: Location
    data_type: DataType
    size: int | None = None
    sha256: str | None = None
    version: DumpVersion | None = None  # as far as it is known before reading
    schema_number: int | None = None  # its dump's JSON_DUMPS_SCHEMA_NUMBER, if that is known
    text_size: int | None = None  # unpacked, if that is known
    identity: str | None = None  # the same only for the same content; None for a pipe
    stamp: str | None = None  # a server's sign of which upload a download is
    small_siblings: tuple[Source, ...] = ()  # other archives of its dump, which show its format
    failure: Failure | None = None  # if it has been tried already, and could not be read

    def __str__(self) -> str:
        return str(self.location)

    def likely_text_size(self, ratio: int) -> int:
        """`ratio` is by how much it unpacks, if its name says that it is packed."""
        is_packed = self.location.name.lower().endswith(("xz", "gz"))
        return (self.size or 0) * (ratio if is_packed else 1)


@dataclass
class ImportFiles:
    """The sources of one import: of one type, and from one dump."""

    data_type: DataType
    sources: list[Source] = field(default_factory=list)

    @property
    def version(self) -> DumpVersion | None:
        return self.sources[0].version

    @property
    def size(self) -> int | None:
        sizes = [source.size for source in self.sources]
        return None if None in sizes else sum(filter(None, sizes))

    def is_older_than(self, other: ImportFiles) -> bool:
        return is_older(self.version, other.version)


def type_named_by(file_name: str) -> DataType | None:
    return find_any_type(_ENDINGS.sub("", file_name.strip(), count=1))


def version_named_by(location: Location) -> DumpVersion | None:
    return next(filter(None, map(DumpVersion.from_name, reversed(location.folders))), None)


def parse_checksums(content: bytes, shown: object) -> dict[str, str]:
    """From a SHA256SUMS file: each file's name in small letters, and its hash."""
    try:
        lines = list(filter(None, map(str.strip, content.decode("utf-8-sig").splitlines())))
    except UnicodeDecodeError:
        raise UsageError(f"{shown} is not UTF-8 text: download it again") from None
    if not lines:
        raise UsageError(f"{shown} is empty: download it again, or remove it")
    checksums = {}
    for line in lines:
        if listed := _SUM.fullmatch(line):
            checksums[listed[2].lower()] = listed[1].lower()
        elif not line.startswith("#"):
            raise UsageError(f"{shown} has a line that is not `HASH *FILE`: download it again")
    return checksums


def as_dumps(sources: Iterable[Source]) -> list[list[ImportFiles]]:
    """The dumps, oldest first, each as one import a type. Those of unknown age keep their order."""
    grouped: dict[object, ImportFiles] = {}
    for source in sources:
        key = (source.data_type, source.version, source.location.folders)
        grouped.setdefault(key, ImportFiles(source.data_type)).sources.append(source)
    waiting = list(grouped.values())
    dumps: list[list[ImportFiles]] = []
    while waiting:
        rivals = [each for each in waiting if each.data_type is waiting[0].data_type]
        oldest = next((each for each in rivals if not any(r.is_older_than(each) for r in rivals)), rivals[0])
        waiting.remove(oldest)
        _dump_for(oldest, dumps).append(oldest)
    return dumps


def _dump_for(files: ImportFiles, dumps: list[list[ImportFiles]]) -> list[ImportFiles]:
    """The first after its type's last import that is of the same age, or else a new one."""
    has_type = [any(each.data_type is files.data_type for each in dump) for dump in dumps]
    first_free = max((at + 1 for at, taken in enumerate(has_type) if taken), default=0)
    for dump in dumps[first_free:]:
        if age_of(dump[0].version) == age_of(files.version):
            return dump
    dumps.append([])
    return dumps[-1]


def age_of(version: DumpVersion | None) -> object:
    """The same for all archives of one dump, although each was packed at another time."""
    return version and (version.sequence, version.started_at, version.is_hourly)
