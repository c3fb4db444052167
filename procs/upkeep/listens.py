"""A CSV file of artists and titles, as players and scrobblers export it."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

from db.search.asking import Listen
from procs.runtime.errors import UsageError

_DELIMITERS = "\t;,|"
_LINES_BEFORE_HEADINGS = 20
# Without case, spaces and punctuation. The first of them that a file has is taken.
_ARTIST_HEADINGS = (
    *("artist", "artistname", "artistnames", "artists", "trackartist", "artistcredit", "performer"),
    *("mastermetadataalbumartistname", "albumartist"),
)
_TITLE_HEADINGS = (
    *("trackname", "tracktitle", "songname", "songtitle", "title", "song", "name", "track", "recording"),
    "mastermetadatatrackname",
)


class Row(NamedTuple):
    cells: list[str]
    listen: Listen


class Listens(NamedTuple):
    delimiter: str
    headings: list[str] | None
    rows: Iterator[Row]


class _Layout(NamedTuple):
    delimiter: str
    first_line: int  # from 0
    width: int
    artist: int
    title: int
    has_headings: bool


@contextmanager
def open_listens(path: str, artist: str | None, title: str | None) -> Iterator[Listens]:
    """A column is named by its heading, or by its number from 1. Blank rows are left out."""
    shown = "standard input" if path == "-" else path
    try:
        file = open(0 if path == "-" else path, encoding="utf-8-sig", newline="")  # noqa: PTH123, SIM115
    except OSError as error:
        raise UsageError(f"{shown} cannot be read: {error.strerror}") from None
    with file:
        try:
            start = list(islice(file, _LINES_BEFORE_HEADINGS))
            layout = _with_headings(start, artist, title) or _without_headings(start, artist, title)
            if not layout:
                raise UsageError(
                    f"{shown} does not show which columns have the artist and the title:"
                    " name them with --artist and --title, by their headings or their numbers."
                )
            rows = _rows(chain(start[layout.first_line :], file), layout, shown)
            yield Listens(layout.delimiter, next(rows).cells if layout.has_headings else None, rows)
        except UnicodeDecodeError:
            raise UsageError(f"{shown} is not UTF-8 text: save it as UTF-8") from None


def _with_headings(lines: list[str], artist: str | None, title: str | None) -> _Layout | None:
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            headings = list(map(_plain, _cells(line, delimiter)))
            artist_at = _place(headings, artist, _ARTIST_HEADINGS)
            title_at = _place(headings, title, _TITLE_HEADINGS)
            if artist_at is None or title_at is None or artist_at == title_at:
                continue
            are_numbered = all(each and each.strip().isdecimal() for each in (artist, title))
            if not are_numbered or headings[artist_at] in _ARTIST_HEADINGS:
                return _Layout(delimiter, number, len(headings), artist_at, title_at, has_headings=True)
    return None


def _without_headings(lines: list[str], artist: str | None, title: str | None) -> _Layout | None:
    """Either column could be the artist's, so both must be named."""
    delimiter = max(_DELIMITERS, key=lambda each: sum(len(_cells(line, each)) > 1 for line in lines))
    blanks = [""] * max((len(_cells(line, delimiter)) for line in lines), default=0)
    artist_at, title_at = _place(blanks, artist, ()), _place(blanks, title, ())
    if artist_at is None or title_at is None:
        return None
    return _Layout(delimiter, 0, len(blanks), artist_at, title_at, has_headings=False)


def _place(headings: list[str], named: str | None, usual: Sequence[str]) -> int | None:
    if named and named.strip().isdecimal():
        return int(named) - 1 if 0 < int(named) <= len(headings) else None
    wanted = [_plain(named)] if named else usual
    return next((headings.index(each) for each in wanted if each and each in headings), None)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(_reader([line], delimiter), [])
    except csv.Error:
        return line.rstrip("\r\n").split(delimiter)


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _rows(lines: Iterable[str], layout: _Layout, shown: str) -> Iterator[Row]:
    number = layout.first_line
    # Players that write tabs quote nothing, so there a title can begin with a quote.
    has_tabs = layout.delimiter == "\t"
    rows = (_cells(line, "\t") for line in lines) if has_tabs else _reader(lines, layout.delimiter)
    try:
        for number, cells in enumerate(rows, layout.first_line + 1):
            if "".join(cells[layout.width :]).strip():
                raise UsageError(
                    f"{shown}, row {number}: it has more cells than the first."
                    f" Put a text with {layout.delimiter!r} in it in double quotes."
                )
            if "".join(cells).strip():
                cells = cells[: layout.width] + [""] * (layout.width - len(cells))
                yield Row(cells, Listen(cells[layout.artist], cells[layout.title]))
    except csv.Error as error:
        raise UsageError(
            f"{shown}, row {number + 1}: {error}. Is a quote left open, or not doubled?"
        ) from None
