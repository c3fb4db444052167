"""The archives in a dump's folder on a web server."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from db.model.data_types import AREAS, EVENTS, INSTRUMENTS, PLACES, SERIES, DataType
from db.model.versions import DumpVersion
from procs.dumps.download import Url
from procs.dumps.errors import AccessRefused, NotFound, NotYet
from procs.dumps.redirects.export import Export
from procs.dumps.sources import Source, parse_checksums, version_named_by
from procs.runtime.errors import Failure, UsageError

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
        return self.file(self._listed(archive_name(data_type)), data_type)

    def listed_export(self, name: str) -> Export:
        """Likewise."""
        return self.export(self._listed(name))

    def export(self, url: Url) -> Export:
        head, sha256 = url.head(), self._checksums.get(url.name.lower())
        return Export(url, head.size, sha256, version_named_by(url), head.validator)

    def file(self, url: Url, data_type: DataType) -> Source:
        siblings = tuple(
            Source(self._url / archive_name(each), each, sha256=self._checksums[archive_name(each)])
            for each in filter(self.lists, _SMALLEST_FIRST)
        )
        return replace(
            describe(url, data_type, self._checksums.get(url.name.lower())), small_siblings=siblings
        )

    def _listed(self, name: str) -> Url:
        if name not in self._checksums:
            raise NotFound(f"{self._url / 'SHA256SUMS'} does not list {name}.")
        return self._url / name


def latest_in(folder: Url, variable: str) -> DumpVersion:
    """`variable` is the setting that names the folder."""
    name = (folder / "LATEST").read_small().decode("utf-8-sig", errors="replace").strip()
    latest = DumpVersion.from_name(name)
    if not latest or latest.is_hourly:
        raise Failure(f"{folder / 'LATEST'} does not name a dump: check {variable}.")
    return latest


def once_uploaded[T](version: DumpVersion, fetch: Callable[[], T]) -> T:
    try:
        return fetch()
    except (NotFound, UsageError) as failure:
        raise NotYet(f"The dump {version} is not all there yet, so try again later: {failure}") from None


def describe(url: Url, data_type: DataType, sha256: str | None = None) -> Source:
    """Without a checksum, nothing says that a second download would be the same."""
    head = url.head()
    return Source(
        url, data_type, head.size, sha256, version_named_by(url), identity=sha256, stamp=head.validator
    )
