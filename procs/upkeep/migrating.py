"""What `migrate` does: all that needs the rights of the tables' owner."""

from collections.abc import Callable
from functools import partial

from db import indexes, schema
from db.connection import Database
from db.model.data_types import ALL_TYPES
from db.retrying import retrying_contention
from db.search import schema as search
from db.search.schema import Wish
from procs.runtime.database import announce_search


def migrate_all(
    database: Database, say: Callable[[str], None], wish: Wish, *, adds_catalogue: bool
) -> list[str]:
    """Returns the names of the migrations applied."""
    applied = schema.bring_up_to_date(database, say, with_catalogue=adds_catalogue or wish is Wish.ON)
    search.switch(database, wish, say)
    with database.reading() as connection:
        has_catalogue = schema.has_catalogue(connection)
    if has_catalogue:
        for data_type in ALL_TYPES.values():
            missing = indexes.missing(database, indexes.of_type(data_type))
            retrying_contention(partial(indexes.build, database, missing))
    if missing := search.missing_indexes(database, ALL_TYPES.values()):
        with database.reading() as connection:
            say(announce_search(search.cost_of(connection, missing)))
        retrying_contention(partial(indexes.build, database, missing))
    return applied
