"""Filling `redirects` from an export that the user has named, or from the newest on the server."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from db import redirects
from db.connection import Connection
from db.model.versions import DumpVersion, is_older
from procs.dumps.errors import BadFile, NoRedirects, TryLater
from procs.dumps.events import Event, Failed, Notice, Redirected
from procs.dumps.finding import holds_dump, is_address, is_pipe, listed_checksum, pipe_named, url_named
from procs.dumps.loading.context import Context
from procs.dumps.options import LoadOptions
from procs.dumps.redirects.export import FILE_NAME, Export, ExportReader
from procs.dumps.sources import File, version_named_by
from procs.runtime.board import Progress
from procs.runtime.errors import Failure, UsageError
from procs.runtime.settings import Settings
from procs.runtime.units import size_text
lazy from procs.dumps.download import Url
lazy from procs.dumps.remote import RemoteFolder, latest_in, once_uploaded

_BAD_DOWNLOAD_SECONDS = 24 * 3600


def find_export(paths: Sequence[str], download_timeout: float) -> tuple[Export, list[str]]:
    """The one among these paths, and the other paths."""
    files = [each for each in paths if ".bz2" in each.lower()]
    named = files or [each for each in paths if _export_in(Path(each))] or paths
    if len(named) != 1:
        raise UsageError(f"--redirects needs exactly one {FILE_NAME} among the PATHs.")
    [text] = named
    others = [each for each in paths if each != text or holds_dump(Path(each))]
    if is_address(text):
        url = url_named(text, download_timeout)
        url = url / FILE_NAME if DumpVersion.from_name(url.name) else url
        return RemoteFolder(url.parent, needs_checksums=False).export(url), others
    if is_pipe(text):
        return Export(pipe_named(text)), others
    path = _export_in(Path(text)) or Path(text)
    if not path.is_file():
        raise UsageError(f"{path}: no such file, and no folder with {FILE_NAME}")
    file = File(path)
    return Export(file, path.stat().st_size, listed_checksum(path), version_named_by(file)), others


def load(context: Context, export: Export, options: LoadOptions) -> Iterator[Event]:
    try:
        yield from _load(context, export, options)
    except Failure as failure:
        yield Failed(NoRedirects(failure))


def sync(context: Context, settings: Settings, options: LoadOptions) -> Iterator[Event]:
    try:
        yield from _sync(context, settings, options)
    except Failure as failure:
        yield Failed(NoRedirects(failure))


def _export_in(folder: Path) -> Path | None:
    return next((each for each in folder.glob("*") if each.name.lower() == FILE_NAME), None)


def _sync(context: Context, settings: Settings, options: LoadOptions) -> Iterator[Event]:
    exports = Url(settings.musicbrainz_export_url, settings.download_timeout)
    latest = latest_in(exports, "MUSICBRAINZ_EXPORT_URL")
    stored = context.read(redirects.read)
    is_stored = bool(stored.version and stored.version.started_at == latest.started_at)
    if (is_stored and not options.rewrite) or (is_older(latest, stored.version) and not options.allow_older):
        return
    folder = exports / str(latest)
    export = once_uploaded(latest, lambda: RemoteFolder(folder).listed_export(FILE_NAME))
    if export.sha256 == stored.sha256 and not options.rewrite:
        return
    download = ascii((str(export), export.sha256, export.size, export.stamp))
    if download == stored.bad_download and time.time() < stored.bad_at + _BAD_DOWNLOAD_SECONDS:
        raise Failure(
            f"{export} has failed, so it is tried once a day until it changes, or by `load --redirects`."
        )
    yield Notice(
        f"The merged MBIDs are {size_text(export.size or 0)} more to download, from the export {latest}."
    )
    if options.dry_run:
        return
    has_begun = False
    try:
        for event in _load(context, export, options):
            has_begun = True
            yield event
    except Failure as failure:
        if (has_begun or isinstance(failure, BadFile)) and not isinstance(failure, TryLater):
            context.write(partial(_note_bad, download=download))
        raise


def _note_bad(connection: Connection, download: str) -> None:
    stored = redirects.read(connection, keeps_others_out=True)
    stored.bad_download, stored.bad_at = download, time.time()
    redirects.note(connection, stored)


def _load(context: Context, export: Export, options: LoadOptions) -> Iterator[Event]:
    def is_outdated(stored: redirects.Stored) -> bool:
        return is_older(reader.facts.version, stored.version) and not options.allow_older

    def replace(connection: Connection) -> redirects.Difference | None:
        if is_outdated(redirects.read(connection, keeps_others_out=True)):
            return None
        connection.execute("SET LOCAL enable_seqscan = off")
        difference = redirects.replace(connection, reader.shares())
        redirects.note(connection, redirects.Stored(reader.facts.version, export.sha256, difference.rows))
        return difference

    outdated = Notice(f"Leaving out {export}: the merged MBIDs of a newer export are stored.")
    before = redirects.Stored() if options.dry_run else context.write(redirects.require_writable)
    progress = partial(Progress, "redirects", str(export), export.size)
    with closing(ExportReader(export)) as reader:
        for position in reader.positions():
            if is_outdated(before):
                yield outdated
                return
            yield progress(position, reader.redirects)
        yield progress(export.size or 0, reader.redirects, is_done=True)
        difference = redirects.Difference(reader.redirects) if options.dry_run else context.write(replace)
    yield Redirected(reader.facts.version, difference) if difference else outdated
