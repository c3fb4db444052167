"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from db.data_types import DATA_TYPES, DataType, find_data_type
from procs.errors import UsageError

_NAMES = ", ".join(DATA_TYPES)

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would happen.")]
TypeArgument = Annotated[str | None, Argument(metavar="TYPE", help=f"One of {_NAMES}; all if left out.")]
TypeOption = Annotated[
    str | None, Option("--type", metavar="TYPE", help=f"One of {_NAMES}, where a file's name does not say.")
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Take only the first N records of each type.")]


def named_type(name: str | None) -> DataType | None:
    if name is None:
        return None
    if data_type := find_data_type(name):
        return data_type
    raise UsageError(f"{name!r} is not a data type: use one of {_NAMES}")


def named_or_all(name: str | None) -> list[DataType]:
    return [data_type] if (data_type := named_type(name)) else list(DATA_TYPES.values())
