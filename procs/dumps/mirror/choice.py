"""Which types a mirror has, and whether it has the catalogue."""

from collections.abc import Collection
from dataclasses import dataclass

from db import mirror, schema
from db.connection import Database
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES, QUEUE_TYPES, DataType
from procs.runtime.errors import UsageError


@dataclass(frozen=True)
class Choice:
    """What to mirror. Whatever is not given is as it was the last time."""

    data_types: Collection[DataType] = ()
    with_catalogue: bool | None = None


def remember(database: Database, choice: Choice, *, dry_run: bool) -> dict[str, Mirror]:
    """Migrates first. Returns the mirror of each type that is to be kept current."""
    if not dry_run:
        schema.bring_up_to_date(database, with_catalogue=False)
    with database.reading() as connection:
        is_migrated = schema.current_version(connection) == schema.CORE.latest_version
        known = mirror.read(connection) if is_migrated else {}
    with_catalogue = choice.with_catalogue
    if with_catalogue is None:
        with_catalogue = all(each.with_catalogue for each in known.values())
    possible = list((ALL_TYPES if with_catalogue else QUEUE_TYPES).values())
    gains_catalogue = with_catalogue and not all(each.with_catalogue for each in known.values())
    had_all_it_could = set(known) == set(QUEUE_TYPES)
    remembered = (
        [] if gains_catalogue and had_all_it_could else [each for each in possible if each.name in known]
    )
    asks_for_all = len(choice.data_types) == len(ALL_TYPES)
    data_types = possible if asks_for_all else choice.data_types or remembered or possible
    if outside := [each.name for each in data_types if each not in possible]:
        raise UsageError(
            f"{', '.join(outside)} are part of the catalogue, which is left out: add --catalogue."
        )

    mirrors = {}
    for data_type in data_types:
        earlier = known.get(data_type.name)
        mirrors[data_type.name] = earlier if earlier and not gains_catalogue else Mirror()
        mirrors[data_type.name].with_catalogue = with_catalogue
    if not dry_run:
        schema.bring_up_to_date(database, with_catalogue=with_catalogue)
        with database.writing() as connection:
            mirror.write(connection, mirrors)
    return mirrors
