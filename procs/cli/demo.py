import os
from pathlib import Path
from typing import Any
lazy from tempfile import TemporaryDirectory

from typer import Exit

from procs.cli.load import WORKER_MODULE
from procs.cli.options import Json
from procs.cli.output import console, notify, print_json, say, table
from procs.cli.publish import USUAL_BACKLOG, await_service
from procs.runtime.signals import stopped_by_signals
lazy from db.connection import one_value
lazy from db.model.child_tables import TRACKS
lazy from db.model.data_types import ALL_TYPES, ARTISTS, LABELS, QUEUE_TYPES
lazy from db.model.tables import LINKS, RELATIONSHIPS
lazy from db.search.schema import Wish
lazy from procs.cli.loading import load_visibly
lazy from procs.cli.watching import watch
lazy from procs.dumps.finding import Wanted, find_sources
lazy from procs.dumps.options import LoadOptions
lazy from procs.dumps.publishing.publish import publish_sources
lazy from procs.local.daemon import free_port
lazy from procs.local.environment import forget_other_servers
lazy from procs.local.sample import write_sample
lazy from procs.local.stack import running_stack
lazy from procs.runtime.database import open_database
lazy from procs.runtime.forking import fork_server
lazy from procs.runtime.settings import Settings

_BAND = "The Dawn Chorus"
_ALBUM = "First Light"
_MISSPELT = "dwan chorus first ligh"
_QUESTIONS = {
    "members": (
        f"Who has played in {_BAND}, and when?",
        ["Member", "Part", "From", "To"],
        """
        SELECT member.name, stint.attributes ->> 0, stint.begin_date, coalesce(stint.end_date, 'today')
        FROM musicbrainz.artists AS band
        JOIN musicbrainz.relationships AS stint ON stint.target_mbid = band.mbid
        JOIN musicbrainz.artists AS member ON member.mbid = stint.source_mbid
        WHERE band.name = %(band)s AND stint.relationship_type = 'member of band'
        ORDER BY stint.begin_date, member.name
        """,
    ),
    "discography": (
        "What have they released?",
        ["Date", "Title", "Type"],
        """
        SELECT album.first_release_date, album.name, album.type
        FROM musicbrainz.artists AS band
        JOIN musicbrainz.release_groups AS album ON album.artist_mbids @> ARRAY[band.mbid]
        WHERE band.name = %(band)s ORDER BY album.first_release_date
        """,
    ),
    "tracks": (
        f"What is on {_ALBUM}?",
        [">No.", "Title", "Artist", ">Length"],
        """
        SELECT track.number, track.name, track.artist_credit,
            to_char(track.length_ms * interval '1 ms', 'FMMI:SS')
        FROM musicbrainz.releases AS release
        JOIN musicbrainz.tracks AS track ON track.release_mbid = release.mbid
        WHERE release.name = %(album)s ORDER BY track.medium_position, track.position
        """,
    ),
    "search": (
        f'Can it find "{_MISSPELT}"?',
        ["Type", "Title", "Artist"],
        "SELECT entity_type, name, artist_credit FROM musicbrainz.search(%(misspelt)s, max_results => 3)",
    ),
}


def demo(as_json: Json = False) -> None:
    """Import a sample on throwaway servers, both ways, and query it.

    Example: brainztableinator demo
    """
    forget_other_servers()
    with (
        stopped_by_signals(is_failure=True),
        TemporaryDirectory(prefix="brainztableinator-") as name,
        fork_server(WORKER_MODULE),
    ):
        folder = Path(name)
        write_sample(folder)
        os.environ.update(HEALTH_PORT=str(free_port()), CONTROL_SOCKET=str(folder / "control.sock"))
        with running_stack(folder / "servers", notify) as stack:
            stack.start_service()
            is_ok = _import_both_ways(stack.settings, folder)
            answers = _ask(stack.settings)
    if as_json:
        print_json({"ok": is_ok, **answers})
    else:
        console().print("", table(["Table", ">Rows"], answers["rows"].items()))
        for key, (question, headings, _) in _QUESTIONS.items():
            console().print()
            say(question, "bold")
            console().print(table(headings, answers[key]))
    raise Exit(0 if is_ok else 1)


def _import_both_ways(settings: Settings, folder: Path) -> bool:
    sources = find_sources([str(folder)], Wanted(ALL_TYPES.values())).sources
    queued = [source for source in sources if source.data_type in (ARTISTS, LABELS)]
    notify("1. Artists and labels go through the queues, as the pipeline's messages do.")
    published = watch(publish_sources(settings, queued, LoadOptions(), USUAL_BACKLOG))
    is_stored = await_service(settings, published)
    notify("2. Release groups and releases are loaded from their files, with credits and tracks.")
    unqueued = [source for source in sources if source not in queued]
    loaded = load_visibly(settings, unqueued, LoadOptions(), Wish.ON)
    return published.ok and is_stored and loaded.ok


def _ask(settings: Settings) -> dict[str, Any]:
    tables = [*(data_type.table for data_type in QUEUE_TYPES.values()), TRACKS, RELATIONSHIPS, LINKS]
    with open_database(settings) as database, database.reading() as connection:
        rows = {str(each): one_value(connection, f"SELECT count(*) FROM {each}") for each in tables}
        names = {"band": _BAND, "album": _ALBUM, "misspelt": _MISSPELT}
        answers = {
            key: connection.execute(query, names).fetchall() for key, (_, _, query) in _QUESTIONS.items()
        }
    return {"rows": rows, **answers}
