"""A consumer's voice: its report in shared memory, and the log lines for changes in it."""

import faulthandler
import os
import time
from typing import NoReturn

from procs.board import Slot
from procs.logs import log


class Reporter:
    def __init__(self, slot: Slot, stacks_descriptor: int) -> None:
        self._slot = slot
        self._stacks_descriptor = stacks_descriptor
        self.report = slot.read()
        self.tally = self.report.tally

    def publish(self) -> None:
        self.report.heartbeat = time.monotonic()
        self._slot.write(self.report)

    def enter(self, state: str) -> None:
        self.report.state = state
        self.publish()

    def waiting(self, dependency: str, reason: object) -> None:
        reason = str(reason)[:1000]
        self.report.connected_to.discard(dependency)
        if self.report.waiting_for.get(dependency) != reason:
            log.warning(f"⏳ Waiting for the {dependency}", reason=reason)
            self.report.waiting_for[dependency] = reason
            self.publish()

    def reached(self, dependency: str) -> None:
        self.report.connected_to.add(dependency)
        if self.report.waiting_for.pop(dependency, None):
            log.info(f"✅ No longer waiting for the {dependency}")
            self.publish()

    def give_up(self, reason: str, *, fatal: bool = False) -> NoReturn:
        """End the process, which is the only way to be rid of a thread. The parent logs the reason."""
        if not fatal:
            faulthandler.dump_traceback(self._stacks_descriptor)
        self.report.last_words, self.report.fatal = reason[:1000], fatal
        self.publish()
        os._exit(1)
