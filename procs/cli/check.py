from typing import Annotated

from typer import Exit, Option

from procs.cli.options import DatabaseUrl, Json, settings_for
from procs.cli.output import console, print_json, styled, table
from procs.runtime.errors import UsageError
lazy from procs.upkeep.checks import Outcome, Result, run_checks

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def check(
    show_settings: Annotated[
        bool, Option("--settings", help="Also print the settings, secrets hidden.")
    ] = False,
    database: DatabaseUrl = None,
    as_json: Json = False,
) -> None:
    """Try the settings, both servers, privileges, schema and topology. Changes nothing.

    A mirror needs no broker, and with --database none is tried.

    Example: brainztableinator check --settings
    """
    try:
        settings = settings_for(database)
    except UsageError as error:
        if as_json:
            print_json({"ok": False, "checks": [Result("settings", Outcome.FAILED, str(error))]})
        raise
    results = run_checks(settings)
    passed = all(result.outcome is not Outcome.FAILED for result in results)
    shown = settings.shown() if show_settings else {}
    if as_json:
        print_json({"ok": passed, "checks": results} | ({"settings": shown} if shown else {}))
    else:
        if shown:
            console().print(table(["Setting", "Value"], [(name, str(v)) for name, v in shown.items()]), "")
        rows = [(each.check, styled(each.outcome, _STYLES[each.outcome]), each.detail) for each in results]
        console().print(table(["Check", "Result", "Detail"], rows))
    raise Exit(0 if passed else 1)
