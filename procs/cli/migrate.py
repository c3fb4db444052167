from typing import Annotated

from typer import Option

from procs.cli.options import DatabaseUrl, Json, Search, settings_for
from procs.cli.output import notify, print_json, say
lazy from db import schema
lazy from db.search.schema import Wish
lazy from procs.runtime.database import open_database
lazy from procs.upkeep.migrating import migrate_all


def migrate(
    catalogue: Annotated[bool, Option("--catalogue", help="Also add the tables that `load` fills.")] = False,
    search: Search = None,
    database: DatabaseUrl = None,
    as_json: Json = False,
) -> None:
    """Bring the schema up to date. `run` and `load` do this too, if their role may.

    Example: POSTGRES_USERNAME=owner POSTGRES_PASSWORD_FILE=owner.txt brainztableinator migrate
    """
    with open_database(settings_for(database), any_version=True) as opened:
        applied = migrate_all(opened, notify, Wish.of(search), adds_catalogue=catalogue)
    version = schema.CORE.latest_version
    if as_json:
        print_json({"applied": applied, "version": version})
        return
    for name in applied:
        say(f"Applied {name}")
    say(f"The schema is up to date, at version {version}.")
