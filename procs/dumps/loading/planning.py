"""What a load decides before it writes: what is too old, what is done already, and how much disk it needs."""

from collections import defaultdict
from collections.abc import Sequence

from xxhash import xxh3_128_hexdigest

from db import ordering, schema
from db.connection import Database, has_rows
from db.imports import ledger
from db.model.data_types import BY_ENTITY, RELEASES, DataType
from db.model.envelopes import Counts
from db.model.imports import FULL_STATES, Import, ImportState
from db.model.records import MAPPING_VERSION
from db.model.versions import DumpVersion
from procs.dumps.events import Finished
from procs.dumps.loading.options import LoadOptions
from procs.dumps.sources import ImportFiles
from procs.dumps.translate import CATALOGUE_VERSION
from procs.runtime.errors import Failure

_TEXT_A_PACKED_BYTE = 12
_MOST_LATER_IMPORTS = 1000


def too_old(source: object, version: DumpVersion | None, newer: DumpVersion) -> Failure:
    return Failure(
        f"{source} is from {version}, which is older than {newer} in the database."
        " Add --allow-older to go back on purpose."
    )


def without_outdated(
    database: Database, imports: Sequence[ImportFiles], options: LoadOptions
) -> list[ImportFiles]:
    """An older dump is left out if a current one of its type comes with it, and is refused otherwise."""
    if options.allow_older:
        return list(imports)
    with database.reading() as connection:
        newer = [
            ordering.newer_dump(connection, each.data_type, options.new_origin(each.version))
            for each in imports
        ]
    current = [files for files, dump in zip(imports, newer, strict=True) if dump is None]
    for files, dump in zip(imports, newer, strict=True):
        if dump and not any(each.data_type is files.data_type for each in current):
            raise too_old(files.sources[0], files.version, dump)
    return current


def identity(files: ImportFiles, options: LoadOptions) -> str | None:
    """The same for two loads only if they would write the same."""
    sources = [source.identity for source in files.sources]
    if None in sources or options.limit is not None:
        return None
    manner = (options.with_catalogue, options.scope.value, MAPPING_VERSION, CATALOGUE_VERSION)
    return xxh3_128_hexdigest(ascii((sources, manner)).encode())


def as_finished(database: Database, files: ImportFiles, options: LoadOptions) -> Finished | None:
    """If these very files have been loaded, and nothing that they would undo has been written since."""
    source = identity(files, options)
    if source is None or options.rewrite:
        return None
    data_type = files.data_type
    with database.reading() as connection:
        done = ledger.newest(connection, data_type, "source = %s", [source])
        if not done or done.state not in (*FULL_STATES, ImportState.UPDATE) or done.extra_copies:
            return None
        later = ledger.select(connection, data_type, "id > %s", [done.id], _MOST_LATER_IMPORTS)
        was_emptied = not has_rows(connection, data_type.table)
    if was_emptied or not all(_leaves_alone(each, done, options) for each in later):
        return None
    records = done.expected or 0
    return Finished(
        data_type, records, done.key, counts=Counts(unchanged=records), entry=done, was_passed_over=True
    )


def _leaves_alone(later: Import, done: Import, options: LoadOptions) -> bool:
    if later.state is ImportState.OUTDATED:
        return True
    is_newer = (
        done.dump_version and later.dump_version and done.dump_version.is_older_than(later.dump_version)
    )
    return bool(is_newer) and not options.allow_older


def empty_entities(database: Database) -> set[str]:
    """The kinds of entity that have no record yet."""
    with database.reading() as connection:
        stored = [each for each in schema.stored_types(connection) if has_rows(connection, each.table)]
    return {"genre", *BY_ENTITY} - {each.entity for each in stored}


def disk_needed(database: Database, imports: Sequence[ImportFiles], options: LoadOptions) -> int | None:
    """In bytes, beyond what earlier full dumps take. None if it depends on the size of a pipe."""
    by_type: dict[DataType, int] = defaultdict(int)
    for files in imports:
        data_type = files.data_type
        wanted = _disk_a_byte(data_type, with_catalogue=options.with_catalogue)
        more = wanted - _disk_taken_a_byte(database, data_type)
        if more <= 0:
            continue
        if files.size is None:
            return None
        text = sum(each.text_size or each.likely_text_size(_TEXT_A_PACKED_BYTE) for each in files.sources)
        by_type[data_type] = max(by_type[data_type], round(text * more))
    return sum(by_type.values())


def _disk_taken_a_byte(database: Database, data_type: DataType) -> float:
    """Rows alone do not count: they may be those of a trial with --limit."""
    with database.reading() as connection:
        if ledger.last_full_import_with_catalogue(connection, data_type):
            return _disk_a_byte(data_type, with_catalogue=True)
        if ledger.last_full_import(connection, data_type):
            return _disk_a_byte(data_type, with_catalogue=False)
    return 0


def _disk_a_byte(data_type: DataType, *, with_catalogue: bool) -> float:
    """Tables and indexes for each byte of a dump's text. docs/performance.md has the measurements."""
    if data_type is RELEASES:
        return 0.26 if with_catalogue else 0.08  # its line is mostly tracks, which repeat their artists
    return 1.1 if with_catalogue else 1.0
