"""From the paths and addresses that a user names to sources, each with its type, checksum and version."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from db.model.data_types import DataType
from db.model.versions import DumpVersion
from procs.dumps.dump_file import FACT_NAMES, LONGEST_FACT, DumpFacts, opened
from procs.dumps.errors import BadFile
from procs.dumps.sources import Descriptor, File, Source, parse_checksums, type_named_by, version_named_by
from procs.runtime.errors import UsageError
from procs.runtime.setting_kinds import web_address
lazy from procs.dumps.download import Url
lazy from procs.dumps.remote import RemoteFolder

_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_CHECKSUM_FILES = ("sha256sums", "sha256sums.txt")
# What comes with a dump and holds no records. It is not worth a mention.
_COMPANION = re.compile(
    rf"(sha256sums|md5sums)(\.txt)?|.*\.asc|latest|latest-is-.*|copying|readme|schema_sequence|{'|'.join(FACT_NAMES)}",
    re.IGNORECASE,
)
_POSTGRESQL_DUMP = re.compile(r"mbdump.*\.tar\.bz2", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    possible: Collection[DataType]  # all that the command takes
    chosen: Collection[DataType] = ()  # with --type

    def __contains__(self, data_type: DataType | None) -> bool:
        return data_type in (self.chosen or self.possible)

    def __iter__(self) -> Iterator[DataType]:
        return iter(self.chosen or self.possible)

    def type_for(self, name: str, shown: object, *, is_alone: bool) -> DataType | None:
        """For a file that the user named. None if it is to be passed over."""
        named = type_named_by(name)
        if named in self:
            return named
        if not is_alone and (named or _COMPANION.fullmatch(name)):
            return None  # as after `FOLDER/*`
        if len(self.chosen) == 1:
            return next(iter(self.chosen))
        _refuse_postgresql_dump(name, shown)
        if named and not self.chosen:
            raise UsageError(f"{shown} holds {named.name}, which only `load` takes, and not with --core")
        choices = "|".join(each.name for each in self.possible)
        raise UsageError(f"The name of {shown} does not say what it holds: add one --type {choices}")


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # file names


def find_sources(paths: Sequence[str], wanted: Wanted, download_timeout: float = 30) -> Found:
    """In the order given. `-` is standard input."""
    found, seen = Found(), set()
    for text in paths:
        is_alone = len(paths) == 1
        if is_address(text):
            found.sources += _find_remote(text, wanted, download_timeout, is_alone=is_alone)
        elif is_pipe(text):
            pipe = pipe_named(text)
            data_type = wanted.type_for(pipe.name, pipe, is_alone=True)
            assert data_type
            found.sources.append(Source(pipe, data_type))
        else:
            files, others = _files_named_by(Path(text), wanted, is_alone=is_alone)
            found.passed_over += [each.name for each in others if not _COMPANION.fullmatch(each.name)]
            found.sources += [
                _describe(path, kind) for path, kind in files.items() if path.resolve() not in seen
            ]
            seen |= {path.resolve() for path in files}
    if paths and not found.sources:
        raise UsageError("None of those files is of a type that was asked for.")
    return found


def is_address(text: str) -> bool:
    return bool(re.match("https?://", text, re.IGNORECASE))


def url_named(address: str, timeout: float) -> Url:
    try:
        web_address(address.partition("?")[0])
    except ValueError:
        raise UsageError("A PATH that starts with http is not a valid address.") from None
    return Url(address, timeout)


def is_pipe(text: str) -> bool:
    return text == "-" or bool(_DESCRIPTOR.fullmatch(text))


def pipe_named(text: str) -> Descriptor:
    return Descriptor(0 if text == "-" else int(text.rpartition("/")[2]))


def _find_remote(address: str, wanted: Wanted, timeout: float, *, is_alone: bool) -> list[Source]:
    """For the address of a file, or of a dump's folder."""
    url = url_named(address, timeout)
    if DumpVersion.from_name(url.name) or address.partition("?")[0].endswith("/"):
        folder = RemoteFolder(url)
        return [folder.archive(each) for each in wanted if folder.lists(each)]
    if not (data_type := wanted.type_for(url.name, url, is_alone=is_alone)):
        return []
    return [RemoteFolder(url.parent, needs_checksums=False).file(url, data_type)]


def _files_named_by(path: Path, wanted: Wanted, *, is_alone: bool) -> tuple[dict[Path, DataType], list[Path]]:
    """The files to read, and the others."""
    if path.is_dir():
        files = _files_in(path)
        chosen = _choose(path, files, wanted, may_be_none=not is_alone)
        return chosen, [file for file in files if file not in chosen]
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder")
    data_type = wanted.type_for(path.name, path, is_alone=is_alone)
    return ({path: data_type}, []) if data_type else ({}, [path])


def holds_dump(folder: Path) -> bool:
    return any(type_named_by(file.name) for file in _files_in(folder))


def _files_in(folder: Path) -> list[Path]:
    """Its own files, and those of archives that were unpacked in it or in a folder each."""
    unpacked = [path for path in [*folder.glob("*"), *folder.glob("*/*")] if path.name.lower() == "mbdump"]
    return sorted(file for place in [folder, *unpacked] for file in place.glob("*") if not file.is_dir())


def _choose(folder: Path, files: list[Path], wanted: Wanted, *, may_be_none: bool) -> dict[Path, DataType]:
    by_type: dict[DataType, Path] = {}
    for file in files:
        data_type = type_named_by(file.name)
        if data_type and data_type in wanted and by_type.setdefault(data_type, file) != file:
            raise UsageError(
                f"Both {by_type[data_type]} and {file} hold {data_type.name}: name the one to use."
            )
    # An hourly dump has no archive for a type that has not changed.
    if not by_type and not (may_be_none and any(type_named_by(file.name) for file in files)):
        for file in files:
            _refuse_postgresql_dump(file.name, file)
        example = next(iter(wanted)).entity
        raise UsageError(f"{folder} holds no dump file, such as {example}.tar.xz or {example}.jsonl")
    return {file: data_type for data_type, file in by_type.items()}


def _refuse_postgresql_dump(name: str, shown: object) -> None:
    if _POSTGRESQL_DUMP.fullmatch(name):
        raise UsageError(
            f"{shown} is one of MusicBrainz's PostgreSQL dumps: download the JSON dumps."
            " `load --redirects` takes the merged MBIDs from mbdump.tar.bz2, and nothing else."
        )


def _describe(path: Path, data_type: DataType) -> Source:
    location = File(path)
    facts = DumpFacts(version_named_by(location))
    if not path.is_file():
        return Source(location, data_type, version=facts.version)
    if path.parent.name.lower() == "mbdump":
        for name in FACT_NAMES:
            with suppress(OSError), (path.parent.parent / name).open("rb") as member:
                facts.note(name, member.read(LONGEST_FACT))
    status = path.stat()
    sha256 = listed_checksum(path)
    identity = f"{path.resolve()!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {sha256}"
    source = Source(
        location,
        data_type,
        size=status.st_size,
        sha256=sha256,
        version=facts.version,
        schema_number=facts.schema_number,
        identity=identity,
    )
    # A file that cannot be read says so when its turn comes, and keeps no other from being read.
    with suppress(BadFile), opened(source) as dump_file:
        facts = dump_file.facts
        source = replace(
            source, version=facts.version, schema_number=facts.schema_number, text_size=dump_file.text_size
        )
    return source


def listed_checksum(path: Path) -> str | None:
    for sums in path.parent.glob("*"):
        if sums.name.lower() in _CHECKSUM_FILES:
            return parse_checksums(sums.read_bytes(), sums).get(path.name.lower())
    return None
