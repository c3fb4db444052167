"""The ways in which many rows or values travel to PostgreSQL in one statement, and back."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import psycopg

from db.connection import Connection
from db.model.tables import Table, encode_rows

_STREAMED_ROWS = 2000
_ROWS_A_WRITE = 500
_ESCAPE = re.compile(rb"\\(?:u[0-9a-f]{4}|.)")
_CONTROL_ESCAPE = re.compile(rb"\\[bfnrtu]")


def array(values: Iterable[str]) -> str:
    """An array literal of values that need no quoting. Far cheaper than psycopg's list adapter."""
    return "{" + ",".join(values) + "}"


def copy_rows(connection: Connection, table: Table, rows: Sequence[Any]) -> None:
    """For rows of text, numbers, booleans and None."""
    starts = range(0, len(rows), _ROWS_A_WRITE)
    copy_json_lines(connection, table, [encode_rows(rows[at : at + _ROWS_A_WRITE]) for at in starts])


def copy_json_lines(connection: Connection, table: Table, parts: Sequence[bytes]) -> None:
    """For what `encode_rows` made, which costs a fifth of psycopg's formatting.

    A JSON array without its brackets is a line of CSV, but for the escapes of control characters.
    """

    def row_at(index: int) -> Any:
        lines = b"".join(parts).splitlines()
        return msgspec.json.decode(lines[min(index, len(lines) - 1)])

    if not parts:
        return
    with _copying(connection, table, row_at, "(FORMAT csv, ESCAPE '\\', NULL 'null')") as copy:
        for part in parts:
            lines = part[1:-2].replace(b"]\n[", b"\n")
            if b"\\" in lines and _CONTROL_ESCAPE.search(lines):
                lines = _ESCAPE.sub(_as_in_csv, lines)
            copy.write(lines + b"\n")


def copy_messages(connection: Connection, table: Table, rows: Sequence[Any]) -> None:
    """For rows that hold a message's bytes, which are sent without being decoded."""
    with _copying(connection, table, lambda index: rows[min(index, len(rows) - 1)]) as copy:
        for row in rows:
            copy.write_row(row)


@contextmanager
def _copying(
    connection: Connection, table: Table, row_at: Callable[[int], Any], options: str = ""
) -> Iterator[psycopg.Copy]:
    """If it fails, the error's `row` is the one that PostgreSQL stopped at, as far as it said."""
    try:
        with connection.cursor().copy(
            f"COPY {table} ({', '.join(table.columns)}) FROM STDIN {options}"
        ) as copy:
            yield copy
    except psycopg.Error as error:
        if line := re.search(r"^COPY \w+, \D+(\d+)", error.diag.context or "", re.MULTILINE):
            vars(error)["row"] = row_at(int(line[1]) - 1)
        raise


def _as_in_csv(escape: re.Match[bytes]) -> bytes:
    if escape[0] in (b'\\"', b"\\\\"):
        return escape[0]
    return msgspec.json.decode(b'"%s"' % escape[0], type=str).encode()


def select_from_json(columns: dict[str, str], data: str | None = None) -> str:
    """A SELECT that reads its one parameter, a JSON array of arrays, as rows of these columns, in order.

    The column `data` is given as JSON, or else by that SQL. Any other value is given as its text.
    """
    values = ", ".join(
        f"{data or f'item -> {at}'} AS data" if name == "data" else f"(item ->> {at})::{sql_type} AS {name}"
        for at, (name, sql_type) in enumerate(columns.items())
    )
    return f"SELECT {values} FROM jsonb_array_elements(%s::jsonb) AS item"


def stream_rows(connection: Connection, query: str, parameters: Sequence[Any]) -> Iterator[Any]:
    """For a result that may be too large to hold at once."""
    return connection.cursor().stream(query, parameters, size=_STREAMED_ROWS)


def delete_rows(connection: Connection, table: object, ids: Sequence[int]) -> None:
    if ids:
        connection.execute(f"DELETE FROM {table} WHERE id = ANY (%s::bigint[])", [array(map(str, ids))])
