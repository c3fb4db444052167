"""Ending a long command on a signal, with its clean-up left to run."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from procs.runtime.errors import Failure

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPEAT_SECONDS = 0.05


@contextmanager
def raising_on_signals(numbers: Sequence[signal.Signals], exception: type[BaseException]) -> Iterator[None]:
    """Only the first one raises, since a second must not cut the clean-up short."""
    is_lost = False

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise exception

    def note_loss(unraisable: sys.UnraisableHookArgs) -> None:
        """Python drops an exception that is raised while a finalizer happens to run."""
        nonlocal is_lost
        if unraisable.exc_type is exception:
            signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
            is_lost = True  # last, or the repeat could be dropped in here
        else:
            sys.__unraisablehook__(unraisable)

    def repeat(*_: object) -> None:
        nonlocal is_lost
        if is_lost:
            is_lost = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise exception

    sys.unraisablehook = note_loss
    signal.signal(signal.SIGALRM, repeat)
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        sys.unraisablehook = sys.__unraisablehook__
        signal.setitimer(signal.ITIMER_REAL, 0)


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
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [each for each in _ENDING_SIGNALS if not (each == signal.SIGHUP and is_under_nohup)]
    try:
        with raising_on_signals(numbers, KeyboardInterrupt):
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
