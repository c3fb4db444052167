"""JSON lines on stdout, whole however many processes write them. Logging never waits for the reader."""

import atexit
import logging
import os
import queue
import select
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, FilteringBoundLogger

log: FilteringBoundLogger = structlog.get_logger()

_STDOUT = 1
_MOST_WAITING_LINES = 1000
_FLUSH_SECONDS = 1


class _LineWriter:
    """Writes from a thread, and drops what does not fit while the reader is stuck."""

    def __init__(self) -> None:
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_WAITING_LINES)
        self._thread: threading.Thread | None = None
        self._reported = 0
        self.dropped = 0

    def start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._write_all, name="log", daemon=True)
            self._thread.start()
            atexit.register(self.flush)

    def msg(self, line: bytes) -> None:
        try:
            self._lines.put_nowait(line + b"\n")
        except queue.Full:
            self.dropped += 1

    debug = info = warning = error = critical = msg

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.002)

    def _write_all(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):  # a reader that went away must not stop the import
                select.select([], [_STDOUT], [])  # someone else may have made it non-blocking
                os.write(_STDOUT, line)
            if self.dropped > self._reported and self._lines.empty():
                count, self._reported = self.dropped - self._reported, self.dropped
                log.warning("🙊 Log lines were dropped, because nobody was reading them", count=count)
            self._lines.task_done()


_writer = _LineWriter()
flush_log = _writer.flush


def dropped_log_lines() -> int:
    return _writer.dropped


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, f"📚 {record.getMessage()}", library=record.name, exc_info=record.exc_info)


def configure_logging(level: str, data_type: str = "all") -> None:
    _writer.start()
    structlog.configure(
        processors=[
            lambda _logger, _method, event: {"event": "", "data_type": data_type, **event},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level]),
        logger_factory=lambda *_: _writer,
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: log.critical("💥 Crashed", exc_info=error)
    threading.excepthook = _die_with_thread


def _die_with_thread(death: threading.ExceptHookArgs) -> None:
    """A process that ends is started again, but one that lacks a thread could hang unnoticed."""
    try:
        log.critical("💥 Crashed", exc_info=death.exc_value)
        flush_log()
    finally:
        os._exit(1)


def _render(_logger: Any, _method: str, event: EventDict) -> bytes:
    # Only a write of up to PIPE_BUF bytes is never interleaved with another process's.
    while len(line := msgspec.json.encode(event, enc_hook=str)) >= select.PIPE_BUF:
        longest = max(event, key=lambda key: len(str(event[key])))
        text = str(event[longest])
        kept = len(text) * 2 // 5
        event[longest] = f"{text[:kept]}…{text[len(text) - kept :]}"
    return line
