"""The commands, and how each one ends."""

import os
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from procs.cli import (
    check,
    demo,
    dlq,
    load,
    local,
    match,
    migrate,
    prune,
    publish,
    run,
    search,
    status,
    sync,
    verify,
)
from procs.cli.output import complain
from procs.cli.plain_help import PlainCommand
from procs.runtime.errors import Failure

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # it would print local variables, and those hold passwords
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    run.run,
    load.load,
    sync.sync,
    local.local,
    demo.demo,
    publish.publish,
    search.search,
    match.match,
):
    app.command(cls=PlainCommand)(_command)
for _upkeep in (status.status, check.check, migrate.migrate, verify.verify, prune.prune):
    app.command(cls=PlainCommand)(_upkeep)
app.add_typer(dlq.app, name="dlq")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("brainztableinator"))
        raise typer.Exit


@app.callback()
def _describe(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Gets MusicBrainz into PostgreSQL, from RabbitMQ or from its dumps. Settings are environment variables.

    Example: brainztableinator local ~/Downloads/20270102-001001
    """


def run_app() -> None:
    # A standard stream that was closed would give its number to our first socket.
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            stream = open(os.devnull, "r" if name == "stdin" else "w")  # noqa: PTH123, SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
    try:
        app(prog_name="brainztableinator")
    except Failure as failure:
        complain(failure)
        sys.exit(failure.exit_status)
    except OSError as error:
        complain(error)
        sys.exit(1)
