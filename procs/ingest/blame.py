"""Whose fault a failed write is. This is the only place that decides it, and it does so by experiment.

A record is at fault only if it fails alone, for a reason that a record can cause (see `db.errors.classify`),
while other writes succeed. The verdict counts only once its transaction has committed.
"""

from collections.abc import Callable, Iterable

from db.connection import Connection, Database
from db.errors import TimedOut, WriteFailed
from db.experiments import fails_by_itself
from db.model.envelopes import BadMessage, Counts, Envelope
from db.model.messages import overlong_field
from db.model.tables import Table


def try_again_alone(
    database: Database,
    connection: Connection,
    tables: Iterable[Table],
    write: Callable[[], Counts],
    failure: WriteFailed,
) -> Counts | None:
    """For a record that has failed alone. None if it is at fault; raises WriteFailed if the database is."""
    if fails_by_itself(database, connection, tables, failure):
        raise failure
    # The database may have recovered only now, so the record gets one more chance.
    try:
        with database.savepoint():
            counts = write()
            connection.execute("SET CONSTRAINTS ALL IMMEDIATE")  # or it could still fail in the commit
    except WriteFailed as again:
        if again.signature != failure.signature:
            raise
        return None
    return counts


def refusal_for(envelope: Envelope, failure: WriteFailed) -> BadMessage:
    if isinstance(failure, TimedOut):
        return BadMessage(f"too large to store in time: {failure.problem}")
    field = failure.signature.column or overlong_field(envelope.body)
    return BadMessage(f"PostgreSQL refused it: {failure.problem}", field)
