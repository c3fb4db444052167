import os
import signal
from pathlib import Path
from typing import Annotated
lazy import asyncio

from typer import Option

from procs.runtime.errors import Failure, UsageError
from procs.runtime.setting_kinds import log_level as parse_log_level
from procs.runtime.settings import load_settings
from procs.runtime.signals import raising_on_signals
lazy from procs.parent.listeners import listen_for_control, listen_for_http
lazy from procs.parent.service import serve
lazy from procs.runtime.forking import fork_server
lazy from procs.runtime.logs import configure_logging


def run(
    log_level: Annotated[str | None, Option(metavar="LEVEL", help="In place of LOG_LEVEL.")] = None,
) -> None:
    """Consume the queues into PostgreSQL, until SIGTERM.

    Example: POSTGRES_HOST=db POSTGRES_DATABASE=music POSTGRES_USERNAME=ingest
    POSTGRES_PASSWORD_FILE=/run/secrets/db brainztableinator run
    """
    # Until the service takes them over. Nothing is in hand yet, and PID 1 has no default.
    with raising_on_signals((signal.SIGTERM, signal.SIGINT), SystemExit):
        _run(log_level)


def _run(log_level: str | None) -> None:
    try:
        overrides = {"LOG_LEVEL": parse_log_level(log_level)} if log_level else {}
    except ValueError as error:
        raise UsageError(f"--log-level should be {error}") from None
    settings = load_settings(os.environ | overrides)

    with (
        listen_for_http(settings) as http,
        listen_for_control(Path(settings.control_socket)) as control,
        fork_server("procs.consumer.preload"),  # first, so that its imports run beside ours
    ):
        configure_logging(settings.log_level)
        if reason := asyncio.run(serve(settings, http, control)):
            raise Failure(reason)
