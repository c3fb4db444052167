"""The command line: a module a command. Each imports its machinery when it runs, so `--help` is quick."""


def main() -> None:
    # Every forked process imports this module again, and none of them needs Typer.
    from procs.cli.app import run_app

    run_app()
