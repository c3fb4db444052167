"""The archives in a dump's folder on a web server."""

from contextlib import suppress
from dataclasses import replace

from db.model.data_types import AREAS, EVENTS, INSTRUMENTS, PLACES, SERIES, DataType
from procs.dumps.download import Url
from procs.dumps.errors import AccessRefused, NotFound
from procs.dumps.sources import Source, parse_checksums, version_named_by

_SMALLEST_FIRST = (INSTRUMENTS, SERIES, PLACES, AREAS, EVENTS)


def archive_name(data_type: DataType) -> str:
    return f"{data_type.entity}.tar.xz"


class RemoteFolder:
    def __init__(self, url: Url, *, needs_checksums: bool = True) -> None:
        self._url = url
        self._checksums: dict[str, str] = {}
        with suppress(*() if needs_checksums else (NotFound, AccessRefused)):  # hourly dumps have none
            self._checksums = parse_checksums((url / "SHA256SUMS").read_small(), url / "SHA256SUMS")

    def lists(self, data_type: DataType) -> bool:
        return archive_name(data_type) in self._checksums

    def archive(self, data_type: DataType) -> Source:
        """Raises NotFound unless it is listed and there."""
        if not self.lists(data_type):
            raise NotFound(f"{self._url / 'SHA256SUMS'} does not list {archive_name(data_type)}.")
        return self.file(self._url / archive_name(data_type), data_type)

    def file(self, url: Url, data_type: DataType) -> Source:
        siblings = tuple(
            Source(self._url / archive_name(each), each, sha256=self._checksums[archive_name(each)])
            for each in filter(self.lists, _SMALLEST_FIRST)
        )
        return replace(
            describe(url, data_type, self._checksums.get(url.name.lower())), small_siblings=siblings
        )


def describe(url: Url, data_type: DataType, sha256: str | None = None) -> Source:
    """Without a checksum, nothing says that a second download would be the same."""
    head = url.head()
    return Source(
        url, data_type, head.size, sha256, version_named_by(url), identity=sha256, stamp=head.validator
    )
