"""Ending a long command on a signal, with its clean-up left to run."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from procs.runtime.errors import Failure

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def raise_on_signals(numbers: Sequence[signal.Signals], exception: type[BaseException]) -> None:
    """Only the first one does so, since a second must not cut the clean-up short."""

    def handle_with(handler: Any) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def interrupt(*_: object) -> None:
        handle_with(signal.SIG_IGN)
        raise exception

    def repeat_if_lost(unraisable: sys.UnraisableHookArgs) -> None:
        """Python drops an exception that is raised while a finalizer happens to run."""
        if unraisable.exc_type is exception:
            handle_with(interrupt)
            threading.Timer(0.05, _stop_main_thread).start()
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = repeat_if_lost
    handle_with(interrupt)


def _stop_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


@contextmanager
def stopped_by_signals(*, is_failure: bool) -> Iterator[None]:
    """The death of any thread stops the block too, since another may be waiting for it."""
    deaths: list[str] = []

    def note_death(death: threading.ExceptHookArgs) -> None:
        deaths.append(f"{death.exc_type.__name__} ended the thread {death.thread and death.thread.name}")
        if death.exc_type is not MemoryError:
            threading.__excepthook__(death)
        _stop_main_thread()

    threading.excepthook = note_death
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [each for each in _ENDING_SIGNALS if not (each == signal.SIGHUP and is_under_nohup)]
    raise_on_signals(numbers, KeyboardInterrupt)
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
