import csv
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from typer import Argument, Option

from procs.cli.options import DatabaseUrl, Json, settings_for
from procs.cli.output import notify, print_json, printable
lazy from db.connection import Database
lazy from db.search import asking
lazy from db.search.asking import Match, require_search
lazy from procs.runtime.database import open_database
lazy from procs.upkeep.listens import Row, open_listens

_ROWS_A_QUERY = 2000
_ADDED_COLUMNS = ["recording_mbid", "recording_name", "recording_artist_credit", "score"]
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![0-9.,]*\Z))")


def match(
    file: Annotated[str, Argument(metavar="FILE", help="A CSV file, or - for standard input.")],
    artist: Annotated[
        str | None, Option(metavar="COLUMN", help="The artists' column, by its heading or its number.")
    ] = None,
    title: Annotated[str | None, Option(metavar="COLUMN", help="The titles' column, likewise.")] = None,
    database: DatabaseUrl = None,
    as_json: Json = False,
) -> None:
    """Write a CSV of artists and titles out again, with the MBIDs of their recordings.

    Example: brainztableinator match scrobbles.csv > matched.csv
    """
    settings, results, total, matched = settings_for(database), [], 0, 0
    with open_listens(file, artist, title) as listens, open_database(settings, any_version=True) as opened:
        require_search(opened)
        output = csv.writer(sys.stdout, delimiter=listens.delimiter)
        if listens.headings and not as_json:
            output.writerow(_as_text([*listens.headings, *_ADDED_COLUMNS]))
        for row, found in _matched(opened, listens.rows):
            total += 1
            matched += found is not None
            if as_json:
                results.append(row.listen._asdict() | {"recording": found and found._asdict()})
            else:
                added = list(map(str, found)) if found else [""] * len(_ADDED_COLUMNS)
                output.writerow(_as_text(row.cells + added))
    if as_json:
        print_json({"total": total, "matched": matched, "results": results})
    notify(f"Matched {matched:,} of {total:,}.")


def _matched(database: Database, rows: Iterator[Row]) -> Iterator[tuple[Row, Match | None]]:
    while batch := list(islice(rows, _ROWS_A_QUERY)):
        with database.reading() as connection:
            matches = asking.match(connection, [row.listen for row in batch])
        yield from zip(batch, matches, strict=True)


def _as_text(cells: list[str]) -> list[str]:
    """No cell acts on a terminal, or as a formula in a spreadsheet."""
    cells = [f"'{cell}" if _FORMULA.match(cell) else cell for cell in cells]
    return list(map(printable, cells)) if sys.stdout.isatty() else cells
