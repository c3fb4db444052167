"""Arguments and options that several commands share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option
lazy from psycopg import ProgrammingError
lazy from psycopg.conninfo import conninfo_to_dict, make_conninfo

from db.model.data_types import QUEUE_TYPES, DataType, find_any_type
from db.model.envelopes import Scope
from procs.runtime.errors import UsageError
from procs.runtime.settings import DatabaseNotNamed, Settings, load_settings

PATHS_HELP = "Dump folders, archives, files of JSON lines, their https:// addresses, or - for standard input."

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would happen.")]
CheckOnly = Annotated[bool, Option("--dry-run", help="Only check the files.")]
Paths = Annotated[list[str], Argument(metavar="PATH...", help=PATHS_HELP)]
TypeArgument = Annotated[str | None, Argument(metavar="[TYPE]", help="Such as artists; all if left out.")]
Types = Annotated[
    list[str] | None,
    Option("--type", metavar="TYPE", help="Only this type; may be repeated. It also names a pipe's type."),
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Take only the first N records of each type.")]
Partial = Annotated[bool, Option("--partial", help="This is an update: nothing is pruned because of it.")]
Whole = Annotated[bool, Option("--whole", help="This is all of MusicBrainz, however small it is.")]
AllowOlder = Annotated[
    bool, Option("--allow-older", help="Go back to a dump that is older than the stored one.")
]
Rewrite = Annotated[bool, Option("--rewrite", help="Write even what is unchanged, to mend damaged rows.")]
Search = Annotated[
    bool | None, Option("--search/--no-search", help="Switch search on, or remove it. This is remembered.")
]
Workers = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Use N worker processes.  [default: one for each core]"),
]
DatabaseUrl = Annotated[
    str | None,
    Option("--database", metavar="URL", help="In any form that libpq takes, in place of POSTGRES_*."),
]


def named_types(names: Sequence[str] | None, possible: Mapping[str, DataType]) -> list[DataType]:
    found: list[DataType] = []
    for name in (part for text in names or () for part in text.split(",")):
        data_type = find_any_type(name)
        if name.strip().lower() == "all":
            found += possible.values()
        elif data_type and data_type.name in possible:
            found.append(data_type)
        else:
            raise UsageError(f"{name!r} is not a data type here: use one of {', '.join(possible)}")
    return list(dict.fromkeys(found))


def named_or_all(name: str | None, possible: Mapping[str, DataType] = QUEUE_TYPES) -> list[DataType]:
    return list(possible.values()) if name is None else named_types([name], possible)


def scope_of(*, partial: bool, whole: bool) -> Scope:
    if partial and whole:
        raise UsageError("--partial and --whole contradict each other")
    if whole:
        return Scope.WHOLE
    return Scope.UPDATE if partial else Scope.UNSTATED


def settings_for(database_url: str | None, *, with_database: bool = True) -> Settings:
    if database_url is None:
        try:
            return load_settings(with_database=with_database)
        except DatabaseNotNamed as error:
            raise UsageError(
                f"{error}\nOr name the database with --database postgresql://HOST/NAME."
            ) from None
    text = database_url.strip()
    try:
        if "=" not in text and "://" not in text:
            text = make_conninfo(dbname=text)  # as for psql, a bare word is the name of a database
        conninfo_to_dict(text)
    except ProgrammingError:  # whose message quotes the password
        raise UsageError("--database should be such as postgresql://user@host/name, or dbname=name") from None
    return replace(load_settings(with_database=False), database_url=text)
