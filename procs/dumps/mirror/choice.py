"""Which types a mirror has, and whether it has the catalogue, search and redirects."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from db import extras, mirror, schema
from db.connection import Database
from db.extras import Extra
from db.mirror import Mirror
from db.model.data_types import ALL_TYPES, QUEUE_TYPES, DataType, possible_types
from db.search import schema as search
from db.search.schema import Wish
from procs.runtime.errors import UsageError


@dataclass(frozen=True)
class Choice:
    """What to mirror. Whatever is not given is as it was the last time."""

    data_types: Collection[DataType] = ()
    with_catalogue: bool | None = None
    search: Wish = Wish.AS_IT_IS
    redirects: bool | None = None
    full_every_days: int | None = None


class Chosen(NamedTuple):
    mirrors: dict[str, Mirror]  # of each type that is to be kept current
    redirects: bool


def remember(database: Database, choice: Choice, say: Callable[[str], None], *, dry_run: bool) -> Chosen:
    """Migrates first."""
    if not dry_run:
        schema.bring_up_to_date(database, say, with_catalogue=False)
    with database.reading() as connection:
        is_migrated = schema.current_version(connection) == schema.CORE.latest_version
        known = mirror.read(connection) if is_migrated else {}
    had_catalogue = all(each.with_catalogue for each in known.values())
    with_catalogue = had_catalogue if choice.with_catalogue is None else choice.with_catalogue
    gains_catalogue = with_catalogue and not had_catalogue
    # A mirror of all the core's types becomes one of all types.
    remembered = set() if gains_catalogue and set(known) == set(QUEUE_TYPES) else set(known)
    data_types = _types_for(choice.data_types, remembered, with_catalogue=with_catalogue)

    full_every_days = choice.full_every_days
    if full_every_days is None:
        full_every_days = max((each.full_every_days for each in known.values()), default=0)

    mirrors = {}
    for data_type in data_types:
        earlier = known.get(data_type.name)
        mirrors[data_type.name] = earlier if earlier and not gains_catalogue else Mirror()
        mirrors[data_type.name].with_catalogue = with_catalogue
        mirrors[data_type.name].full_every_days = full_every_days
    if not dry_run:
        schema.bring_up_to_date(database, say, with_catalogue=with_catalogue or bool(choice.redirects))
        if with_catalogue or choice.search is not Wish.ON_UNLESS_REFUSED:
            search.switch(database, choice.search, say)
        with database.writing() as connection:
            mirror.write(connection, mirrors)
            if choice.redirects is not None and extras.have_table(connection):
                extras.choose(connection, Extra.REDIRECTS, is_wanted=choice.redirects)
    with database.reading() as connection:
        had_redirects = bool(extras.is_wanted(connection, Extra.REDIRECTS))
    return Chosen(mirrors, had_redirects if choice.redirects is None else choice.redirects)


def _types_for(
    asked_for: Collection[DataType], remembered: Collection[str], *, with_catalogue: bool
) -> Collection[DataType]:
    possible = list(possible_types(with_catalogue=with_catalogue).values())
    if len(asked_for) == len(ALL_TYPES):
        return possible
    if outside := ", ".join(each.name for each in asked_for if each not in possible):
        raise UsageError(f"{outside} are part of the catalogue, which is left out: add --catalogue.")
    return asked_for or [each for each in possible if each.name in remembered] or possible
