"""The entry point of a consumer process."""

import asyncio
import faulthandler
import gc
import signal
import sys
from multiprocessing.connection import Connection

from db.data_types import DATA_TYPES
from db.errors import IncompatibleDatabase
from procs.board import Slot
from procs.consumer.consumer import Consumer
from procs.consumer.reporter import Reporter
from procs.forking import die_with_parent
from procs.logs import configure_logging, log
from procs.settings import Settings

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
    reporter = Reporter(slot, stacks.fileno())
    try:
        asyncio.run(_serve(Consumer(settings, DATA_TYPES[type_name], reporter), delay))
    except IncompatibleDatabase as error:
        reporter.give_up(str(error), fatal=True)
    except Exception as error:
        log.critical("💥 Crashed", exc_info=True)
        reporter.give_up(f"crashed: {type(error).__name__}")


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
