"""From the paths that a user names to the files to read, each with its type and checksum."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from db.data_types import DATA_TYPES, DataType, find_data_type
from procs.errors import UsageError

STDIN = Path("-")
_SUFFIXES = re.compile(r"(\.(tar|jsonl|ndjson|json|txt))*(\.(xz|gz|txz|tgz))?$", re.IGNORECASE)
_SUM = re.compile(r"([0-9a-fA-F]{64})\s+\*?(?:.*/)?(.+)")
_DUMP_NAME = re.compile(r"\d{8}-\d{6}")


@dataclass(frozen=True)
class Source:
    path: Path
    data_type: DataType
    size: int | None = None
    sha256: str | None = None

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    @property
    def dump_name(self) -> str | None:
        return next(filter(_DUMP_NAME.fullmatch, reversed(self.path.absolute().parts)), None)


def find_sources(paths: Sequence[Path], only: DataType | None) -> tuple[list[Source], list[str]]:
    """The sources in the order given, and the names of the files that were passed over."""
    sources: dict[Path, Source] = {}
    passed_over = []
    for path in paths:
        if path != STDIN and path.is_dir():
            files = _files_in(path)
            found = _choose(path, files, only)
            passed_over += [file.name for file in files if file not in found]
        elif path != STDIN and not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        elif data_type := only or _type_of(path):
            found = {path: data_type}
        else:
            name = "Standard input" if path == STDIN else f"The name of {path}"
            raise UsageError(f"{name} does not say what it holds: add --type {'|'.join(DATA_TYPES)}")
        for file, data_type in found.items():
            sources.setdefault(file.resolve(), _describe(file, data_type))
    return list(sources.values()), passed_over


def _type_of(path: Path) -> DataType | None:
    return find_data_type(_SUFFIXES.sub("", path.name.strip()))


def _files_in(folder: Path) -> list[Path]:
    """Its own files, and those of archives that were unpacked in it or in a folder each."""
    unpacked = [path for path in [*folder.glob("*"), *folder.glob("*/*")] if path.name.lower() == "mbdump"]
    return sorted(file for place in [folder, *unpacked] for file in place.glob("*") if not file.is_dir())


def _choose(folder: Path, files: list[Path], only: DataType | None) -> dict[Path, DataType]:
    by_type: dict[DataType, Path] = {}
    for file in files:
        data_type = _type_of(file)
        if data_type and only in (None, data_type) and by_type.setdefault(data_type, file) != file:
            raise UsageError(
                f"Both {by_type[data_type]} and {file} hold {data_type.name}: name the one to use."
            )
    if not by_type:
        example = (only or DATA_TYPES["artists"]).entity
        raise UsageError(f"{folder} holds no dump file, such as {example}.tar.xz or {example}.jsonl")
    return {file: data_type for data_type, file in by_type.items()}


def _describe(path: Path, data_type: DataType) -> Source:
    if path == STDIN or not path.is_file():
        return Source(path, data_type)
    return Source(path, data_type, path.stat().st_size, _listed_checksum(path))


def _listed_checksum(path: Path) -> str | None:
    for sums in path.parent.glob("*"):
        if sums.name.lower() in ("sha256sums", "sha256sums.txt"):
            try:
                lines = list(filter(None, map(str.strip, sums.read_text(encoding="utf-8-sig").splitlines())))
            except UnicodeDecodeError:
                raise UsageError(f"{sums} is not UTF-8 text: download it again") from None
            if not lines:
                raise UsageError(f"{sums} is empty: download it again, or remove it")
            for line in lines:
                if not (listed := _SUM.fullmatch(line)) and not line.startswith("#"):
                    raise UsageError(f"{sums} has a line that is not `HASH *FILE`: download it again")
                if listed and listed[2].lower() == path.name.lower():
                    return listed[1].lower()
    return None
