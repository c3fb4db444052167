from procs.cli.options import Json
from procs.cli.output import print_json, say
from procs.settings import load_settings


def migrate(as_json: Json = False) -> None:
    """Bring the schema up to date. `run` does this too, if its role may.

    Example: POSTGRES_USERNAME=owner POSTGRES_PASSWORD_FILE=owner.txt brainztableinator migrate
    """
    from db import schema
    from db.errors import retrying_contention
    from procs.database import open_database

    with open_database(load_settings(), any_version=True) as database:
        applied = retrying_contention(schema.migrate, database)
    if as_json:
        print_json({"applied": applied, "version": schema.LATEST_VERSION})
        return
    for name in applied:
        say(f"Applied {name}")
    say(f"The schema is up to date, at version {schema.LATEST_VERSION}.")
