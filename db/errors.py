"""The failures of PostgreSQL and of other servers, each in a class that says what the caller must do."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import psycopg
lazy from psycopg import DataError


class Outage(Exception):
    """Wait it out. `Retry` goes by these."""

    longest_delay = 1.5  # so that work resumes within a few seconds of a server's return
    quiet_seconds = 0.0  # a first failure, and those that follow within this time, are not worth telling of
    retry_after = 0.0  # how long the server has asked us to wait
    was_connected = False  # for the whole try, so a long one shows that the last outage was over
    # After how long a run of these shows that only a person can mend it. A service waits for that person.
    hopeless_after = math.inf


class DatabaseUnavailable(Outage):
    """Hold the batch and try again: no record is known to be at fault."""

    may_have_committed = True  # the connection is gone, and with it the answer


class Contention(DatabaseUnavailable):
    """Try again at once: another transaction was in the way."""

    may_have_committed = False
    longest_delay = 0.2
    quiet_seconds = 3.0


class NeedsPerson(DatabaseUnavailable):
    """Tell someone: a privilege, a setting or a table is not as it must be."""

    hopeless_after = 0.0


class Persistent(DatabaseUnavailable):
    """It may pass by itself. If it does not, only a person can mend it."""

    hopeless_after = 10.0


class TooManyConnections(DatabaseUnavailable):
    """The server is up, but has no connection to spare."""


class Replaced(Outage):
    """Write no more until the type is ours again: another writer has taken it over."""


class IncompatibleDatabase(Exception):
    """Give up: waiting cannot help."""


class Signature(NamedTuple):
    """What two failures with one cause have in common."""

    sqlstate: str | None
    constraint: str | None = None
    column: str | None = None
    trigger_line: str | None = None


class WriteFailed(DatabaseUnavailable):
    """Find out whose fault it is: a record can cause this, but so can the database."""

    may_have_committed = False
    hopeless_after = 2.0

    def __init__(self, problem: str, advice: str, signature: Signature, row: Sequence[Any] = ()) -> None:
        super().__init__(f"PostgreSQL: {problem} ({advice})")
        self.problem = problem
        self.signature = signature
        self.row = row  # the one that a COPY stopped at, if PostgreSQL said


class TimedOut(WriteFailed):
    """Write less at a time."""

    hopeless_after = math.inf

    def __init__(self, limit_name: str, seconds: float) -> None:
        problem = f"a write took longer than {limit_name}, {seconds:g} s"
        super().__init__(problem, "it is tried again in smaller parts", Signature(CANCELLED))
        self.seconds = seconds

    def for_any_write(self) -> Persistent:
        return Persistent(f"PostgreSQL: {self.problem} (even a harmless one does: raise that limit)")


CANCELLED = "57014"
DUPLICATE_KEY = "23505"
_CONTENTION = ("40001", "40P01", "55P03")
# Connections, transaction state, logins, resources, the catalog, the operator, and corruption.
_NEVER_A_RECORD = ("08", "25", "28", "3D", "3F", "42", "53", "55", "57", "58", "F0", "XX001", "XX002")
# Of those: logins, the catalog, privileges, a full disk, a configured limit, a missing key, and corruption.
_NEEDS_PERSON = ("28", "3D", "3F", "42", "53100", "53400", "55000", "F0", "XX001", "XX002")
_PERSISTENT = ("53200", "58")  # the server's memory, and its files
# libpq gives a failure to connect no SQLSTATE.
_REFUSED_LOGIN = re.compile(
    "authentication failed|no password supplied|does not exist|no such (database|user)|pg_hba.conf"
    "|permission denied for database|not permitted to log in|does not support SSL|certificate"
)
_ADVICE = {
    "53100": "make room on the server's disk",
    "53200": "give the server more memory, or use fewer --workers",
    "53400": "raise that limit for our role, with ALTER ROLE … SET",
    "55000": "`brainztableinator check` names any table that lacks a replica identity",
    "25006": "the database is read-only",
    "42501": "the role needs USAGE on the schema, and SELECT, INSERT, UPDATE and DELETE on its tables",
    "42P01": "a table is missing: restore it",
    "55P03": "another session holds a lock on our tables",
    CANCELLED: "someone cancelled it",
}
_FAILS_FOR_ALL = "good records fail in this way too, so nothing is set aside: mend the database"
_NO_CONNECTION_LEFT = re.compile("too many (connections|clients)|connection slots are reserved")
_SIZES_AND_VALUES = re.compile(r"(?<=size )\d+ |(?<=requires )\d+ |: \".*\"$", re.DOTALL)


def classify(error: psycopg.Error, connection_advice: dict[str, str]) -> DatabaseUnavailable:
    """`connection_advice` says what to check when a failure to connect holds one of its keys."""
    message = error.diag.message_primary or str(error).partition("\n")[0]
    sqlstate = error.sqlstate or ""
    if sqlstate in _CONTENTION:
        return Contention(_with_advice(message, _ADVICE.get(sqlstate)))
    # psycopg itself refuses some values, such as text with a NUL, and gives them no SQLSTATE.
    if isinstance(error, DataError) or (sqlstate and not sqlstate.startswith(_NEVER_A_RECORD)):
        return _write_failure(error, message)
    if _NO_CONNECTION_LEFT.search(message):
        return TooManyConnections(_with_advice(message, "raise the limit, or close other connections"))
    if sqlstate:
        kind = Persistent if sqlstate.startswith(_PERSISTENT) else DatabaseUnavailable
        if sqlstate.startswith(_NEEDS_PERSON):
            kind = NeedsPerson
        return kind(_with_advice(message, _ADVICE.get(sqlstate)))
    advice = next((advice for sign, advice in connection_advice.items() if sign in message), None)
    kind = NeedsPerson if _REFUSED_LOGIN.search(message) else DatabaseUnavailable
    return kind(_with_advice(message, advice))


def _write_failure(error: psycopg.Error, message: str) -> WriteFailed:
    diagnosis = error.diag
    trigger_line = re.search(r"^.*\bPL/.*$", diagnosis.context or "", re.MULTILINE)
    signature = Signature(
        error.sqlstate, diagnosis.constraint_name, diagnosis.column_name, trigger_line and trigger_line[0]
    )
    problem = _SIZES_AND_VALUES.sub("", message)[:500]  # or every refusal would be a group of its own
    if signature.constraint and signature.constraint not in problem:
        problem += f" ({signature.constraint})"
    return WriteFailed(problem, _FAILS_FOR_ALL, signature, getattr(error, "row", ()))


def _with_advice(message: str, advice: str | None) -> str:
    return f"PostgreSQL: {message}" + (f" ({advice})" if advice else "")
