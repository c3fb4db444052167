"""The one place that decides whose fault a failure is. Each class is named for what the caller must do."""

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

if TYPE_CHECKING:  # reading a dump needs BadMessage, and not psycopg's start-up time
    import psycopg

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class BadMessage(Exception):
    """Set this message aside. `reason` is the same for all messages with the same fault."""

    def __init__(self, problem: str, field: str = "") -> None:
        self.field = field
        without_positions = re.sub(r"\[\d+\]", "[]", field)
        self.reason = f"{without_positions}: {problem}" if field else problem
        super().__init__(self.reason)


class DatabaseUnavailable(Exception):
    """Hold the batch and try again: no message is at fault."""


class Contention(DatabaseUnavailable):
    """Try again at once: another transaction was in the way."""


class IncompatibleDatabase(Exception):
    """Give up: waiting cannot help."""


_CONTENTION = {"40001", "40P01", "55P03"}
_ADVICE = {
    "25006": "the database is read-only",
    "42501": "the role needs USAGE on the schema, and SELECT, INSERT, UPDATE and DELETE on its tables",
    "42P01": "a table is missing: restore it",
    "55P03": "another session holds a lock on our tables",
    "57014": "the write took longer than BATCH_TIMEOUT, or someone cancelled it",
}


def is_refusal(error: "psycopg.Error") -> bool:
    """Whether PostgreSQL refused a value. Goes by SQLSTATE, because psycopg's classes mix the kinds."""
    return (error.sqlstate or "").startswith(("22", "23", "54"))


def as_bad_message(error: "psycopg.Error", field: str) -> BadMessage:
    # Sizes and quoted values would make every refusal a group of its own.
    problem = re.sub(r"(?<=size )\d+ |(?<=requires )\d+ |: \".*\"$", "", _message(error), flags=re.DOTALL)
    constraint = error.diag.constraint_name
    if constraint and constraint not in problem:
        problem += f" ({constraint})"
    return BadMessage(f"PostgreSQL refused it: {problem}", error.diag.column_name or field)


def as_unavailable(error: "psycopg.Error") -> DatabaseUnavailable:
    message = _message(error)
    advice = _ADVICE.get(error.sqlstate or "")
    if "authentication failed" in message:
        advice = "check POSTGRES_USERNAME and POSTGRES_PASSWORD"
    elif "certificate" in message:
        advice = "check POSTGRES_HOST and POSTGRES_CA_FILE"
    elif advice is None and message.startswith(("connection", "failed to resolve")):
        advice = "check that the server is up, and POSTGRES_HOST and POSTGRES_DATABASE"
    kind = Contention if error.sqlstate in _CONTENTION else DatabaseUnavailable
    return kind(f"PostgreSQL: {message}" + (f" ({advice})" if advice else ""))


def retrying_contention(transaction: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For commands that work beside a running service. Gives up after half a minute."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return transaction(*arguments)
        except Contention:
            if time.monotonic() > deadline:
                raise


def _message(error: "psycopg.Error") -> str:
    return error.diag.message_primary or str(error).partition("\n")[0]
