"""The jobs of a `verify`, each for a process of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from db import orphans, schema, verify
from db.connection import Database
from db.model.data_types import DataType
from db.model.tables import COPY_RUNS, RUNS
from db.tables import runs
from db.verify import Page
from procs.runtime.database import open_database
from procs.runtime.errors import Failure
from procs.runtime.forking import Emit, fork_server, side_by_side
from procs.runtime.settings import Settings

_MOST_PROCESSES = 4


@dataclass
class VerifyJob:
    settings: Settings
    subject: DataType | str  # a type's records, or the orphans in a table
    repair: bool


@dataclass
class Finding:
    job: VerifyJob
    page: Page | None = None  # of a type
    orphans: int = 0  # of a table


def require_merged(database: Database) -> None:
    with database.reading() as connection:
        homes = [RUNS, COPY_RUNS] if schema.has_catalogue(connection) else [RUNS]
        if names := sorted({name for home in homes for name in runs.types_with(connection, home)}):
            raise Failure(f"The first load of {', '.join(names)} has not finished: let it, or run it again.")


def verify_all(
    settings: Settings, data_types: Sequence[DataType], orphan_tables: Sequence[str], *, repair: bool
) -> Iterator[Finding]:
    """Orphans come last, because mending a record can give one its owner back."""
    subjects: list[Sequence[DataType | str]] = [data_types, *orphans.in_stages(orphan_tables)]
    with fork_server(__name__):
        for stage in subjects:
            jobs = [VerifyJob(settings, subject, repair) for subject in stage]
            for first in range(0, len(jobs), _MOST_PROCESSES):
                for finding in side_by_side(_verify, jobs[first : first + _MOST_PROCESSES]):
                    if isinstance(finding, Failure):
                        raise finding
                    yield finding


def _verify(job: VerifyJob, emit: Emit) -> None:
    with open_database(job.settings) as database:
        if isinstance(job.subject, str):
            emit(Finding(job, orphans=orphans.verify(database, job.subject, repair=job.repair)))
        else:
            for page in verify.verify_records(database, job.subject, repair=job.repair):
                emit(Finding(job, page))
