from typing import Annotated

from typer import Argument, Exit, Option

from db.model.data_types import ALL_TYPES
from procs.cli.options import DatabaseUrl, Json, named_types, settings_for
from procs.cli.output import console, notify, print_json, table
lazy from db.search import asking
lazy from procs.runtime.database import open_database


def search(
    text: Annotated[
        list[str], Argument(metavar="TEXT", help="A name, some words, an MBID, a URL or a code.")
    ],
    types: Annotated[
        list[str] | None, Option("--type", metavar="TYPE", help="Only this type; may be repeated.")
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Show at most N.")] = 10,
    database: DatabaseUrl = None,
    as_json: Json = False,
) -> None:
    """Find anything by what a person types. Exits with 1 if nothing is found.

    Example: brainztableinator search radiohead ok compu
    """
    data_types = named_types(types, ALL_TYPES)
    with open_database(settings_for(database), any_version=True) as opened:
        asking.require_search(opened)
        with opened.reading() as connection:
            hits = asking.search(connection, " ".join(text), data_types, limit)
    if as_json:
        print_json({"results": [hit._asdict() for hit in hits]})
    elif hits:
        rows = [
            (
                hit.entity_type,
                hit.name,
                hit.artist_credit or "",
                hit.disambiguation or "",
                hit.mbid,
                f"{hit.score:.2f}",
            )
            for hit in hits
        ]
        shown = table(["Type", "Name", "Artist", "Note", "MBID", ">Score"], rows)
        shown.columns[4].no_wrap = True  # so that it can be copied
        console().print(shown)
    else:
        notify("Nothing was found.")
    raise Exit(0 if hits else 1)
