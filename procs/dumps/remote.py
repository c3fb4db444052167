"""From a web address to the sources that it holds."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from db.model.data_types import DataType
from db.model.versions import DumpVersion
from procs.dumps.download import Url
from procs.dumps.errors import AccessRefused, NotFound
from procs.dumps.finding import Wanted
from procs.dumps.sources import Source, parse_checksums, version_named_by
from procs.runtime.errors import UsageError
from procs.runtime.setting_kinds import web_address

REQUESTS_AT_ONCE = 6


def find_remote(address: str, wanted: Wanted, timeout: float, *, is_alone: bool) -> list[Source]:
    """For the address of a file, or of a dump's folder."""
    try:
        web_address(address.partition("?")[0])
    except ValueError:
        raise UsageError("A PATH that starts with http is not a valid address.") from None
    url = Url(address, timeout)
    if DumpVersion.from_name(url.name) or address.partition("?")[0].endswith("/"):
        checksums = read_checksums(url)
        return archives_in(url, [each for each in wanted if archive_name(each) in checksums], checksums)
    if not (data_type := wanted.type_for(url.name, url, is_alone=is_alone)):
        return []
    checksums = {}
    with suppress(NotFound, AccessRefused):  # hourly dumps have none
        checksums = read_checksums(url.parent)
    return [describe(url, data_type, checksums.get(url.name.lower()))]


def archive_name(data_type: DataType) -> str:
    return f"{data_type.entity}.tar.xz"


def read_checksums(folder: Url) -> dict[str, str]:
    sums = folder / "SHA256SUMS"
    return parse_checksums(sums.read_small(), sums)


def archives_in(folder: Url, data_types: Collection[DataType], checksums: dict[str, str]) -> list[Source]:
    """Raises NotFound unless all of them are listed and there."""

    def describe_archive(data_type: DataType) -> Source:
        name = archive_name(data_type)
        if name not in checksums:
            raise NotFound(f"{folder / 'SHA256SUMS'} does not list {name}.")
        return describe(folder / name, data_type, checksums[name])

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return list(threads.map(describe_archive, data_types))


def describe(url: Url, data_type: DataType, sha256: str | None = None) -> Source:
    """Without a checksum, nothing says that a second download would be the same."""
    return Source(url, data_type, url.size(), sha256, version_named_by(url), identity=sha256)
