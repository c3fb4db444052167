"""The database, for a command that ends with a message where the service would wait."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from db.connection import Database
from db.errors import DatabaseUnavailable, IncompatibleDatabase
from db.schema import require_latest
from procs.errors import Failure
from procs.settings import Settings


@contextmanager
def open_database(settings: Settings, *, any_version: bool = False) -> Iterator[Database]:
    try:
        with closing(Database(settings.database_parameters, settings.batch_timeout)) as database:
            if not any_version:
                require_latest(database)
            yield database
    except (DatabaseUnavailable, IncompatibleDatabase) as error:
        raise Failure(str(error)) from None
