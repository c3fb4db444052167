"""What a database has only on request, and whether that has been asked for."""

from enum import StrEnum

from db.connection import Connection, exists, one_value
from db.model.tables import EXTRAS


class Extra(StrEnum):
    SEARCH = "search"
    REDIRECTS = "redirects"


def have_table(connection: Connection) -> bool:
    return exists(connection, EXTRAS)


def is_wanted(connection: Connection, extra: Extra) -> bool | None:
    """None if nobody has said."""
    if not have_table(connection):
        return None
    wanted: bool | None = one_value(
        connection, f"SELECT is_wanted FROM {EXTRAS} WHERE name = %s", [extra.value]
    )
    return wanted


def choose(connection: Connection, extra: Extra, *, is_wanted: bool) -> None:
    connection.execute(f"UPDATE {EXTRAS} SET is_wanted = %s WHERE name = %s", [is_wanted, extra.value])
