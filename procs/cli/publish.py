from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from procs.cli.options import Json, Limit, TypeOption, named_type
from procs.cli.output import print_json, say
from procs.settings import load_settings

PATHS_HELP = "Dump folders, archives, files of JSON lines, or - for standard input."


def publish(
    paths: Annotated[list[Path], Argument(metavar="PATH", help=PATHS_HELP)],
    type_name: TypeOption = None,
    limit: Limit = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only check the files.")] = False,
    max_backlog: Annotated[
        int, Option(min=1, metavar="N", help="Pause while a queue holds N messages.")
    ] = 500_000,
    as_json: Json = False,
) -> None:
    """Send dump files, or files of messages, to the exchanges.

    Exits with 1 if a line or a file had to be left out.

    Example: brainztableinator publish ~/Downloads/20270102-001001
    """
    from procs.forking import fork_server

    settings = load_settings(with_database=False)
    with fork_server("procs.dumps.feed"):  # first, so that its imports run beside ours
        from procs.cli.publishing import find_and_announce, publish_visibly
        from procs.dumps.feed import Options

        sources = find_and_announce(paths, named_type(type_name))
        summary = publish_visibly(sources, Options(settings, limit, dry_run, max_backlog))
    if as_json:
        print_json({"ok": summary.ok, "dry_run": dry_run, **summary.figures()})
    else:
        counts = ", ".join(f"{each.records:,} {name}" for name, each in summary.finished.items())
        say(f"{'Checked' if dry_run else 'Published'} {counts or 'no file in full'}.")
    raise Exit(0 if summary.ok else 1)
