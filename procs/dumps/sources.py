"""A file or download to read, and the imports that several of them make."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from db.model.data_types import DataType, find_any_type
from db.model.versions import DumpVersion
from procs.dumps.locations import Location
from procs.runtime.errors import UsageError

# Those that we cannot read are among them, so that such a file is refused and not passed over.
_SUFFIX = "tar|jsonl|ndjson|json|txt|xz|gz|txz|tgz|zst|zstd|tzst|bz2|tbz2|zip|7z|lz4|lzma|part|crdownload"
# What wget, browsers and file managers add to the name of a second copy.
_COPY = r"\.\d+|\s*\(\d+\)|-\d+|[ -]+copy(?: \d+)?"
_ENDINGS = re.compile(rf"(?:\.(?:{_SUFFIX})|{_COPY})*$", re.IGNORECASE)
_SUM = re.compile(r"([0-9a-fA-F]{64})\s+\*?(?:.*/)?(.+)")


@dataclass(frozen=True)
class Source:
    location: Location
    data_type: DataType
    size: int | None = None
    sha256: str | None = None
    version: DumpVersion | None = None  # as far as it is known before reading
    schema_number: int | None = None
    text_size: int | None = None  # unpacked, if that is known
    identity: str | None = None  # the same only for the same content; None for a pipe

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

    def is_older_than(self, other: "ImportFiles") -> bool:
        return bool(self.version and other.version and self.version.is_older_than(other.version))


def type_named_by(file_name: str) -> DataType | None:
    return find_any_type(_ENDINGS.sub("", file_name.strip(), count=1))


def version_named_by(location: Location) -> DumpVersion | None:
    return next(filter(None, map(DumpVersion.from_name, reversed(location.folders))), None)


def parse_checksums(content: bytes, origin: object) -> dict[str, str]:
    """From a SHA256SUMS file: each file's name in small letters, and its hash."""
    try:
        lines = list(filter(None, map(str.strip, content.decode("utf-8-sig").splitlines())))
    except UnicodeDecodeError:
        raise UsageError(f"{origin} is not UTF-8 text: download it again") from None
    if not lines:
        raise UsageError(f"{origin} is empty: download it again, or remove it")
    checksums = {}
    for line in lines:
        if listed := _SUM.fullmatch(line):
            checksums[listed[2].lower()] = listed[1].lower()
        elif not line.startswith("#"):
            raise UsageError(f"{origin} has a line that is not `HASH *FILE`: download it again")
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
        if _age(dump[0]) == _age(files):
            return dump
    dumps.append([])
    return dumps[-1]


def _age(files: ImportFiles) -> object:
    """Not the time of packing, which differs between the archives of one dump."""
    version = files.version
    return version and (version.sequence, version.started_at, version.is_hourly)
