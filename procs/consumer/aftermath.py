"""What follows the end of an import: its verdict, and pruning if the settings ask for it."""

import time

from db.imports import pruning, verdicts
from db.model.imports import Import, ImportState, last_full
from procs.consumer.storage import Storage
from procs.runtime.logs import log
from procs.runtime.reporter import Reporter

# Entities that could not be pruned are tried again, at longer and longer intervals.
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 3600


class Aftermath:
    def __init__(self, storage: Storage, reporter: Reporter, *, prunes: bool) -> None:
        self._storage = storage
        self._reporter = reporter
        self._prunes = prunes
        self._prune_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.is_due = True

    async def catch_up(self, *, is_idle: bool) -> None:
        """Also reads the imports anew."""
        storage, self.is_due = self._storage, False
        await storage.look()
        judged: list[Import] = []
        if any(each.state is ImportState.COUNTING for each in self._reporter.tally.imports or ()):
            judged = await storage.persist(
                lambda: verdicts.give_verdicts(storage.database, storage.data_type)
            )
            for entry in judged:
                _log_verdict(entry)
            await storage.look()

        has_new_dump = last_full(judged) is not None
        if has_new_dump:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        whole = last_full(self._reporter.tally.imports or ())
        if not (self._prunes and whole and whole.vanished):
            self._reporter.report.prune_problem = None
        elif has_new_dump or (is_idle and time.monotonic() >= self._prune_at):
            await storage.persist(self._prune)
            self._prune_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(self._retry_seconds * 2, _LONGEST_RETRY_SECONDS)
            await storage.look()

    def _prune(self) -> None:
        outcome = pruning.prune(self._storage.database, self._storage.data_type)
        if outcome.removed:
            log.info("✂️ Pruned", removed=outcome.removed)
        problem = outcome.problem
        if problem and problem != self._reporter.report.prune_problem:
            log.warning("✂️ Not pruning", reason=problem)
        if outcome.refusal:
            self._retry_seconds = _LONGEST_RETRY_SECONDS
        self._reporter.report.prune_problem = problem


def _log_verdict(entry: Import) -> None:
    figures = {
        "import_id": entry.id,
        "dump": entry.version,
        "expected": entry.expected,
        "shortfall": entry.shortfall,
    }
    if entry.shortfall:
        log.warning("🕳️ Records were announced that never reached us", **figures)
    else:
        log.info(
            "🏁 Import complete", **figures, verdict=entry.state, reason=entry.reason, vanished=entry.vanished
        )
