import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from procs.cli.options import Json, Limit, TypeOption, named_type
from procs.cli.output import notify, print_json
from procs.cli.publish import PATHS_HELP
from procs.errors import UsageError


def local(
    paths: Annotated[list[Path] | None, Argument(metavar="PATH", help=PATHS_HELP)] = None,
    once: Annotated[bool, Option("--once", help="Exit when the PATHs are stored.")] = False,
    data_dir: Annotated[
        Path | None,
        Option(help="Where the servers keep their data.  [default: ~/.local/share/brainztableinator]"),
    ] = None,
    type_name: TypeOption = None,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """Run the service on private servers, and feed it PATHs.

    With --once, exits with 1 if a record was refused.

    Example: brainztableinator local ~/Downloads/20270102-001001 --once
    """
    from procs.cli.loading import load, serve_until_stopped, stopped_by_signals
    from procs.cli.publishing import find_and_announce
    from procs.local.stack import running_stack

    if once and not paths:
        raise UsageError("--once needs a PATH to store")
    sources = find_and_announce(paths or [], named_type(type_name))
    folder = data_dir or Path(os.getenv("XDG_DATA_HOME") or "~/.local/share") / "brainztableinator"
    with (
        stopped_by_signals(is_failure=once),
        running_stack(folder.expanduser().absolute(), {}, notify) as stack,
    ):
        servers = stack.servers
        notify(f"Status page  {stack.settings.health_url}")
        notify(f"Log          {stack.service.log_file}")
        notify(f"Settings     {servers.folder / 'settings.sh'}  (source it for the other commands)")
        notify(f"Connect      {servers.psql_command}")
        if sources:
            result = load(stack, sources, limit, quietly=as_json)
            if as_json:
                print_json(result)
            if once:
                raise Exit(0 if result["ok"] else 1)
        serve_until_stopped(stack)
