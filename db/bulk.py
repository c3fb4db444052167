"""The ways in which many rows or values travel to PostgreSQL in one statement."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import psycopg

from db.connection import Connection


def array(values: Iterable[str]) -> str:
    """An array literal of values that need no quoting. Far cheaper than psycopg's list adapter."""
    return "{" + ",".join(values) + "}"


def copy_rows(connection: Connection, table: str, columns: Iterable[str], rows: Sequence[Any]) -> None:
    if not rows:
        return
    try:
        with connection.cursor().copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    except psycopg.Error as error:
        if line := re.search(r"^COPY \w+, \D+(\d+)", error.diag.context or "", re.MULTILINE):
            vars(error)["row"] = rows[min(int(line[1]), len(rows)) - 1]
        raise


def blamed_row(error: psycopg.Error) -> Sequence[Any]:
    """The row that `copy_rows` failed at, as far as PostgreSQL said; otherwise empty."""
    return getattr(error, "row", ())


def select_from_json(columns: dict[str, str]) -> str:
    """A SELECT that reads its one parameter, a JSON array of arrays, as rows of these columns, in order."""
    values = ", ".join(
        f"(item ->> {at})::{sql_type} AS {name}" for at, (name, sql_type) in enumerate(columns.items())
    )
    return f"SELECT {values} FROM jsonb_array_elements(%s::jsonb) AS item"


def delete_rows(connection: Connection, table: str, ids: Sequence[int]) -> None:
    if ids:
        connection.execute(f"DELETE FROM {table} WHERE id = ANY (%s::bigint[])", [array(map(str, ids))])
