"""Printing for people and for programs. Text from a message or a file never acts on the terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache

import msgspec
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
lazy from rich.table import Table
lazy from rich.text import Text

from procs.runtime.errors import Failure, UsageError
from procs.runtime.units import UNKNOWN, count_text


@cache
def console(*, stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000  # a pipe gets whole lines
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False, soft_wrap=False)


def printable(value: object) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def say(text: object, style: str | None = None, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text), style=style, soft_wrap=True)


def notify(text: object) -> None:
    say(text, stderr=True)


def complain(problem: object) -> None:
    for line in str(problem).split("\n"):
        say(line, "red", stderr=True)


def print_json(document: object) -> None:
    print(json.dumps(document, default=msgspec.to_builtins), flush=True)


def styled(text: object, style: str) -> Text:
    return Text(printable(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with `>` is of a column of figures."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(
            heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        made.add_row(*map(_cell, row))
    return made


def _cell(value: object) -> Text | str:
    if isinstance(value, Text):
        return value
    return count_text(value) if isinstance(value, int) else printable(value)


def progress_bars() -> Progress:
    """On a terminal only. Each task needs a `detail` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        console=console(stderr=True),
        disable=not console(stderr=True).is_terminal,
        refresh_per_second=4,
    )


def confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"{question} There is no terminal to ask on: add --yes.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure("Nothing was changed.")


def moment(epoch_seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds):%Y-%m-%d %H:%M:%S}" if epoch_seconds else UNKNOWN
