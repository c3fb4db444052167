"""The command line: a module a command. Each imports its machinery lazily, so `--help` is quick."""

import gc


def main() -> None:
    gc.set_threshold(50_000)  # importing makes many objects and no garbage
    # Every forked process imports this module again, and none of them needs Typer.
    from procs.cli.app import run_app

    try:
        run_app()
    finally:
        gc.freeze()  # or the exit searches all of them for cycles
