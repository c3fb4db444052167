"""JSON lines on stdout, whole however many processes write them."""

import logging
import os
import select
import sys
import threading
from contextlib import suppress
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, FilteringBoundLogger

log: FilteringBoundLogger = structlog.get_logger()


class _LineWriter:
    def msg(self, line: bytes) -> None:
        with suppress(OSError):  # a log reader that went away must not stop the import
            os.write(sys.stdout.fileno(), line + b"\n")

    debug = info = warning = error = critical = msg


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, f"📚 {record.getMessage()}", library=record.name, exc_info=record.exc_info)


def configure_logging(level: str, data_type: str = "all") -> None:
    structlog.configure(
        processors=[
            lambda _logger, _method, event: {"event": "", "data_type": data_type, **event},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level]),
        logger_factory=_LineWriter,
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: log.critical("💥 Crashed", exc_info=error)
    threading.excepthook = lambda failed: sys.excepthook(*failed[:3])  # type: ignore[arg-type]
    silence_libraries()


def silence_libraries() -> None:
    """Their failures reach us as exceptions, and pika would log whole messages."""
    for name in ("pika", "psycopg"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def _render(_logger: Any, _method: str, event: EventDict) -> bytes:
    # Only a write of up to PIPE_BUF bytes is never interleaved with another process's.
    while len(line := msgspec.json.encode(event, enc_hook=str)) >= select.PIPE_BUF:
        longest = max(event, key=lambda key: len(str(event[key])))
        text = str(event[longest])
        kept = len(text) * 2 // 5
        event[longest] = f"{text[:kept]}…{text[len(text) - kept :]}"
    return line
