"""The entry point of a consumer process."""

import asyncio
import faulthandler
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection

from db.errors import IncompatibleDatabase
from db.model.data_types import QUEUE_TYPES
from procs.consumer.consumer import Consumer, WriteHung
from procs.runtime.board import Slot
from procs.runtime.forking import die_with_parent
from procs.runtime.logs import configure_logging, flush_log, log
from procs.runtime.reporter import Reporter
from procs.runtime.settings import Settings

WAKE_SIGNAL = signal.SIGUSR2
STACKS_SIGNAL = signal.SIGUSR1
SIGNALS = (signal.SIGTERM, signal.SIGINT, WAKE_SIGNAL, STACKS_SIGNAL)


def run_consumer(settings: Settings, type_name: str, slot: Slot, stacks: Connection, delay: float) -> None:
    die_with_parent()
    configure_logging(settings.log_level, type_name)
    faulthandler.enable(stacks.fileno())
    faulthandler.register(STACKS_SIGNAL, stacks.fileno())
    # A writer that waits for the interpreter leaves PostgreSQL idle.
    sys.setswitchinterval(0.001)
    reporter = Reporter(slot)
    status = 1
    try:
        asyncio.run(_serve(Consumer(settings, QUEUE_TYPES[type_name], reporter), delay))
        status = 0
    except IncompatibleDatabase as error:
        reporter.note_exit(str(error), is_fatal=True)
    except WriteHung as error:
        faulthandler.dump_traceback(stacks.fileno())
        reporter.note_exit(str(error), is_fatal=False)
    except Exception as error:
        log.critical("💥 Crashed", exc_info=True)
        reporter.note_exit(f"crashed: {type(error).__name__}", is_fatal=False)
    finally:
        flush_log()
        os._exit(status)  # without waiting for a thread that may never return


async def _serve(consumer: Consumer, delay: float) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, consumer.stop)
    loop.add_signal_handler(signal.SIGINT, consumer.stop)
    loop.add_signal_handler(WAKE_SIGNAL, consumer.wake)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    _collect_garbage()
    await consumer.run(delay)


def _collect_garbage() -> None:
    """By the clock: a closed connection is a cycle of few objects, which can hold megabytes of messages."""
    gc.collect()
    asyncio.get_running_loop().call_later(10, _collect_garbage)
