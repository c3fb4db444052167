"""The commands, and how each one ends."""

import sys
from typing import Annotated

import typer

from procs.cli import check, demo, dlq, local, migrate, prune, publish, run, status, verify
from procs.cli.output import complain
from procs.errors import Failure

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # it would print local variables, and those hold passwords
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (run.run, local.local, demo.demo, publish.publish, status.status, check.check):
    app.command()(_command)
for _upkeep in (migrate.migrate, verify.verify, prune.prune):
    app.command()(_upkeep)
app.add_typer(dlq.app, name="dlq")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("brainztableinator"))
        raise typer.Exit


@app.callback()
def _describe(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Stores MusicBrainz records from RabbitMQ in PostgreSQL. Settings are environment variables.

    Example: brainztableinator local ~/Downloads/20270102-001001
    """


def run_app() -> None:
    try:
        app(prog_name="brainztableinator")
    except Failure as failure:
        complain(failure)
        sys.exit(failure.exit_status)
    except OSError as error:
        complain(error)
        sys.exit(1)
