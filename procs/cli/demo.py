from pathlib import Path

from typer import Exit

from procs.cli.options import Json
from procs.cli.output import console, notify, print_json, say, table

_BAND = "The Dawn Chorus"
_MEMBERS = """
    SELECT member.name, stint.attributes ->> 0, stint.begin_date, coalesce(stint.end_date, 'today')
    FROM musicbrainz.artists AS band
    JOIN musicbrainz.relationships AS stint ON stint.target_mbid = band.mbid
    JOIN musicbrainz.artists AS member ON member.mbid = stint.source_mbid
    WHERE band.name = %s AND stint.relationship_type = 'member of band'
    ORDER BY stint.begin_date, member.name
"""


def demo(as_json: Json = False) -> None:
    """Import a sample on throwaway servers, and query it.

    Example: brainztableinator demo
    """
    from tempfile import TemporaryDirectory

    from db.connection import LINKS, RELATIONSHIPS, one_value
    from db.data_types import DATA_TYPES
    from procs.cli.loading import load, stopped_by_signals
    from procs.database import open_database
    from procs.dumps.sources import find_sources
    from procs.local.daemon import free_port
    from procs.local.sample import write_sample
    from procs.local.stack import running_stack

    with stopped_by_signals(is_failure=True), TemporaryDirectory(prefix="brainztableinator-") as name:
        folder = Path(name)
        write_sample(folder)
        sources, _ = find_sources([folder], None)
        sockets = {"HEALTH_PORT": str(free_port()), "CONTROL_SOCKET": str(folder / "control.sock")}
        with running_stack(folder / "servers", sockets, notify) as stack:
            result = load(stack, sources, None, quietly=as_json)
            with open_database(stack.settings) as database, database.reading() as connection:
                tables = [*(data_type.table for data_type in DATA_TYPES.values()), RELATIONSHIPS, LINKS]
                counts = {name: one_value(connection, f"SELECT count(*) FROM {name}") for name in tables}
                members = connection.execute(_MEMBERS, [_BAND]).fetchall()
    if as_json:
        print_json({"ok": result["ok"], "rows": counts, "members": members})
    else:
        console().print("", table(["Table", ">Rows"], counts.items()), "")
        say(f"Who has played in {_BAND}, and when?", "bold")
        console().print(table(["Member", "Part", "From", "To"], members))
    raise Exit(0 if result["ok"] else 1)
