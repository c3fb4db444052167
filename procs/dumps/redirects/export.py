"""Reading `mbdump.tar.bz2`, the *export*: one pass, with whatever grows kept in temporary files."""

import bz2
import os
import re
import tarfile
from binascii import unhexlify
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO
from uuid import UUID

from db.model.data_types import BY_ENTITY
from db.model.versions import DumpVersion
from db.redirects import Share
from procs.dumps.dump_file import FACT_NAMES, LONGEST_FACT, DumpFacts, as_bad_file
from procs.dumps.errors import Unreadable, WrongChecksum
from procs.dumps.sources import Location
from procs.dumps.unpacking import HashingReader
from procs.runtime.errors import Failure

FILE_NAME = "mbdump.tar.bz2"
_ENTITY_BY_TABLE = {entity.replace("-", "_"): entity for entity in [*BY_ENTITY, "track"]}
_REDIRECT_SUFFIX = "_gid_redirect"
_CHUNK_BYTES = 2**20
_LONGEST_ROW = 64 * 2**20
_MBID_BYTES = 16
_ROW_FILES = 64  # by the first byte of the old MBID, so that each fits in memory
_BYTES_A_FILE = 256 // _ROW_FILES
_MBID = rb"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
_ID_AND_MBID = re.compile(rb"\n([0-9]{1,10})\t(%b)(?=[\t\n])" % _MBID)
_MBID_AND_ID = re.compile(rb"\n(%b)\t([0-9]{1,10})(?=[\t\n])" % _MBID)


@dataclass(frozen=True)
class Export:
    location: Location
    size: int | None = None
    sha256: str | None = None
    version: DumpVersion | None = None  # from its folder's name
    stamp: str | None = None  # a server's sign of which upload it is

    def __str__(self) -> str:
        return str(self.location)


class ExportReader:
    """Take all of `positions`, and then `shares`. Whatever goes wrong in reading becomes BadFile."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self.facts = DumpFacts(export.version)
        self.redirects = 0
        self._cleanup = ExitStack()
        self._table: str | None = None  # whose MBIDs are in `_mbids`, each at the place that its id gives
        self._has_redirect_table = False
        with _using_temporary_files():
            self._mbids = self._cleanup.enter_context(TemporaryFile())  # noqa: SIM115
            self._rows = [self._cleanup.enter_context(TemporaryFile()) for _ in range(_ROW_FILES)]  # noqa: SIM115

    def close(self) -> None:
        with _using_temporary_files():
            self._cleanup.close()

    def positions(self) -> Iterator[int]:
        """How far into the file it has come. The facts are known by the first."""
        export = self._export
        with as_bad_file(export), export.location.open() as file:
            packed = HashingReader(file)
            if not packed.peek(3).startswith(b"BZh"):
                raise Unreadable(f"not packed with bzip2: name {FILE_NAME} as it was downloaded")
            with bz2.open(packed) as unpacked:
                with tarfile.open(fileobj=unpacked, mode="r|", bufsize=_CHUNK_BYTES) as archive:
                    for member in archive:
                        if content := member.isfile() and archive.extractfile(member):
                            yield from (packed.position for _ in self._read_member(member.name, content))
                while unpacked.read(_CHUNK_BYTES):  # its checksum comes last
                    pass
            while packed.read(_CHUNK_BYTES):
                pass
            if export.sha256 not in (None, packed.sha256.hexdigest()):
                raise WrongChecksum.of(export)
            if not self._has_redirect_table:
                raise Unreadable(f"an archive without merged MBIDs: they are in {FILE_NAME}")

    def shares(self) -> Iterator[Share]:
        for number, file in enumerate(self._rows):
            with _using_temporary_files():
                file.seek(0)
                lines = file.read().decode().splitlines()
            first_bytes = range(number * _BYTES_A_FILE, (number + 1) * _BYTES_A_FILE)
            for digits in (f"{each:02x}" for each in first_bytes):
                yield Share(digits, {tuple(line.split()) for line in lines if line.startswith(digits)})

    def _read_member(self, path: str, content: IO[bytes]) -> Iterator[None]:
        """Yields after each chunk."""
        name = path.rpartition("/")[2]
        table = name.removesuffix(_REDIRECT_SUFFIX)
        if name in FACT_NAMES:
            self.facts.note(name, content.read(LONGEST_FACT))
        elif table not in _ENTITY_BY_TABLE:
            while "mbdump/" in path and content.read(_CHUNK_BYTES):
                yield
        elif name == table:
            self._table = table
            self._mbids.truncate(0)
            yield from map(self._keep_mbids, _first_columns(name, content, _ID_AND_MBID))
        elif table == self._table:
            self._has_redirect_table = True
            yield from map(self._keep_redirects, _first_columns(name, content, _MBID_AND_ID))
        else:
            raise Unreadable(f"in another order than we know: {name} does not follow {table}")

    def _keep_mbids(self, rows: list[tuple[bytes, bytes]]) -> None:
        descriptor = self._mbids.fileno()
        with _using_temporary_files():
            for row_id, mbid in rows:
                os.pwrite(descriptor, unhexlify(mbid.replace(b"-", b"")), int(row_id) * _MBID_BYTES)

    def _keep_redirects(self, rows: list[tuple[bytes, bytes]]) -> None:
        assert self._table
        descriptor, entity = self._mbids.fileno(), _ENTITY_BY_TABLE[self._table]
        with _using_temporary_files():
            for old_mbid, new_id in rows:
                new_mbid = os.pread(descriptor, _MBID_BYTES, int(new_id) * _MBID_BYTES)
                if not any(new_mbid):
                    raise Unreadable(f"not one snapshot: {self._table} lacks the id {int(new_id)}")
                self._rows[int(old_mbid[:2], 16) // _BYTES_A_FILE].write(
                    f"{old_mbid.decode()} {entity} {UUID(bytes=new_mbid)}\n".encode()
                )
        self.redirects += len(rows)


def _first_columns(
    table: str, content: IO[bytes], pattern: re.Pattern[bytes]
) -> Iterator[list[tuple[bytes, bytes]]]:
    """Those of a chunk of rows at a time. A line end within a value is escaped, so a line is a row."""
    while chunk := content.read(_CHUNK_BYTES):
        chunk = b"\n" + (chunk + content.readline(_LONGEST_ROW)).strip(b"\n") + b"\n"
        rows = pattern.findall(chunk)
        if len(rows) != chunk.count(b"\n") - 1:
            raise Unreadable(f"in another format than we know: {table} has other columns")
        yield rows


@contextmanager
def _using_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(
            f"They need 2 GB of temporary files: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
