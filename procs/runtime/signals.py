"""Ending a long command on a signal, with its clean-up left to run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from procs.runtime.errors import Failure

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopped_by_signals(*, is_failure: bool) -> Iterator[None]:
    """The death of any thread stops the block too, since another may be waiting for it."""
    deaths: list[str] = []

    def note_death(death: threading.ExceptHookArgs) -> None:
        deaths.append(f"{death.exc_type.__name__} ended the thread {death.thread and death.thread.name}")
        if death.exc_type is not MemoryError:
            threading.__excepthook__(death)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    main_thread = threading.get_ident()
    threading.excepthook = note_death

    def interrupt(*_: object) -> None:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
        raise KeyboardInterrupt

    for number in _ENDING_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if deaths:
            raise Failure(f"{deaths[0]}. The same command finishes the job.") from None
        if is_failure:
            raise Failure(
                "Stopped before everything was stored. The same command finishes the job."
            ) from None


@contextmanager
def signals_deferred() -> Iterator[None]:
    """A signal that would interrupt the block does so at its end. A mask would be inherited by children."""
    arrived: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other is ever interrupted
        for number in _ENDING_SIGNALS:
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda number, _frame: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
