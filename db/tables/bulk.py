"""The ways in which many rows or values travel to PostgreSQL in one statement, and back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg

from db.connection import Connection
from db.model.tables import Table

_STREAMED_ROWS = 2000


def array(values: Iterable[str]) -> str:
    """An array literal of values that need no quoting. Far cheaper than psycopg's list adapter."""
    return "{" + ",".join(values) + "}"


def copy_rows(connection: Connection, table: Table, rows: Sequence[Any]) -> None:
    """If it fails, the error's `row` is the one that PostgreSQL stopped at, as far as it said."""
    if not rows:
        return
    try:
        with connection.cursor().copy(f"COPY {table} ({', '.join(table.columns)}) FROM STDIN") as copy:
            write_row = copy.write_row
            for row in rows:
                write_row(row)
    except psycopg.Error as error:
        if line := re.search(r"^COPY \w+, \D+(\d+)", error.diag.context or "", re.MULTILINE):
            vars(error)["row"] = rows[min(int(line[1]), len(rows)) - 1]
        raise


def select_from_json(columns: dict[str, str]) -> str:
    """A SELECT that reads its one parameter, a JSON array of arrays, as rows of these columns, in order.

    `data` is given as JSON. Any other value is given as the text that COPY would take.
    """
    values = ", ".join(
        f"item -> {at} AS data" if name == "data" else f"(item ->> {at})::{sql_type} AS {name}"
        for at, (name, sql_type) in enumerate(columns.items())
    )
    return f"SELECT {values} FROM jsonb_array_elements(%s::jsonb) AS item"


def stream_rows(connection: Connection, query: str, parameters: Sequence[Any]) -> Iterator[Any]:
    """For a result that may be too large to hold at once."""
    return connection.cursor().stream(query, parameters, size=_STREAMED_ROWS)


def delete_rows(connection: Connection, table: object, ids: Sequence[int]) -> None:
    if ids:
        connection.execute(f"DELETE FROM {table} WHERE id = ANY (%s::bigint[])", [array(map(str, ids))])
