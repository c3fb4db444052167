"""The jobs of a `verify`, each for a process of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from db import verify
from db.connection import LINKS, RELATIONSHIPS
from db.data_types import DataType
from procs.database import open_database
from procs.forking import Emit, side_by_side
from procs.settings import Settings


@dataclass
class Job:
    settings: Settings
    subject: DataType | str  # a type's records, or the orphans in a table
    repair: bool


def verify_all(
    settings: Settings, data_types: Sequence[DataType], *, repair: bool, with_orphans: bool
) -> Iterator[Any]:
    """Yields each subject with a Page or with its count of orphans, and the exception of a job that fails."""
    for subjects in (data_types, (LINKS, RELATIONSHIPS) if with_orphans else ()):
        yield from side_by_side(_verify, [Job(settings, subject, repair) for subject in subjects])


def _verify(job: Job, emit: Emit) -> None:
    with open_database(job.settings) as database:
        if isinstance(job.subject, str):
            emit((job.subject, verify.verify_orphans(database, job.subject, repair=job.repair)))
        else:
            for page in verify.verify_records(database, job.subject, repair=job.repair):
                emit((job.subject.name, page))
