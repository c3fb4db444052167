"""A thread of a load. It imports one type after another, while the other lanes do the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from db import statistics
from db.connection import Database
from db.model.tables import Table
from procs.dumps.loading.options import LoadOptions
from procs.dumps.loading.persistence import persist
from procs.dumps.loading.reporting import Reporting
from procs.dumps.loading.workers import Workers


@dataclass
class Lane:
    options: LoadOptions
    workers: Workers
    reporting: Reporting
    new_database: Callable[[], Database]
    unwritten_entities: set[str]  # all lanes share it, and take out each type as they begin it

    def __post_init__(self) -> None:
        self.database = self.new_database()
        self.turn_database = self.new_database()  # its open transaction holds the type's turn

    def analyze(self, tables: list[Table]) -> None:
        stale = persist(partial(statistics.stale, self.database, tables), self.reporting.note_outage)
        self.workers.do_chores([partial(statistics.analyze, table=table) for table in stale])
