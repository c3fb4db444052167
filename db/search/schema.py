"""Switching search on and off. Its indexes are on expressions, so no way in has to know of it."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from importlib.resources import files
from typing import NamedTuple

import psycopg

from db import extras, indexes, schema
from db.connection import Connection, Database, one_value
from db.errors import NeedsPerson
from db.extras import Extra
from db.indexes import TableIndex
from db.model.catalogue import Index
from db.model.data_types import ALL_TYPES, DataType
from db.model.tables import SCHEMA

_SCRIPTS = ("folding.sql", "search.sql", "match.sql")
# Each plan is made once, and must use the indexes whatever the statistics and the caller's settings say.
_PLANNING = (
    "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_indexscan = on"
    " SET jit = off SET max_parallel_workers_per_gather = 0"
)
# The first that the server has tells the small letters of every script.
_UNICODE_COLLATIONS = ["pg_c_utf8", "und-x-icu", "C.utf8", "C"]
# docs/performance.md has the measurements.
_BYTES_A_ROW = 115
_SECONDS_A_ROW = 20e-6


class Wish(Enum):
    AS_IT_IS = auto()
    ON = auto()
    OFF = auto()
    ON_UNLESS_REFUSED = auto()

    @classmethod
    def of(cls, option: bool | None, *, is_default: bool = False) -> Wish:
        if option is None:
            return cls.ON_UNLESS_REFUSED if is_default else cls.AS_IT_IS
        return cls.ON if option else cls.OFF


class Cost(NamedTuple):
    bytes: float
    seconds: float


def is_on(connection: Connection) -> bool:
    return extras.is_wanted(connection, Extra.SEARCH) is True


def switch(database: Database, wish: Wish, say: Callable[[str], None]) -> None:
    """The indexes are left to `missing_indexes`. Only a change needs the rights of the tables' owner."""
    with database.reading() as connection:
        chosen = extras.is_wanted(connection, Extra.SEARCH)
        has_catalogue = schema.has_catalogue(connection)
    if (wish is Wish.ON and not chosen) or (wish is Wish.ON_UNLESS_REFUSED and chosen is None):
        schema.bring_up_to_date(database, say, with_catalogue=True)
        schema.stepping_back(database, say).call(partial(_change, database, is_wanted=True))
    elif wish is Wish.OFF and chosen is not False and has_catalogue:
        schema.stepping_back(database, say).call(partial(_change, database, is_wanted=False))


def missing_indexes(database: Database, data_types: Iterable[DataType]) -> list[TableIndex]:
    """Search uses the catalogue's too. The largest tables' come first, as they take longest."""
    with database.reading() as connection:
        if not is_on(connection):
            return []
    wanted = [index for each in data_types for index in (*_indexes_of(each), *indexes.of_type(each))]
    missing = indexes.missing(database, wanted)
    with database.reading() as connection:
        return sorted(missing, key=lambda index: -_rows_of(connection, index.table))


def cost_of(connection: Connection, missing: list[TableIndex]) -> Cost:
    rows = sum(_rows_of(connection, table) for table in {index.table for index in missing})
    return Cost(rows * _BYTES_A_ROW, rows * _SECONDS_A_ROW)


def _rows_of(connection: Connection, table: str) -> float:
    query = "SELECT greatest(reltuples, 0)::bigint FROM pg_class WHERE oid = %s::regclass"
    return float(one_value(connection, query, [table]))


def _change(database: Database, *, is_wanted: bool) -> None:
    with database.writing(is_chore=True) as connection:
        try:
            schema.keep_other_migrations_out(connection)
            if is_wanted != is_on(connection):
                (_create if is_wanted else _drop)(connection)
            extras.choose(connection, Extra.SEARCH, is_wanted=is_wanted)
        except psycopg.errors.DependentObjectsStillExist as error:
            dependents = "; ".join((error.diag.message_detail or "").splitlines())
            raise NeedsPerson(f"You have built on search ({dependents}): drop that first.") from error
        except psycopg.errors.InsufficientPrivilege as error:
            command = f"brainztableinator migrate {'--search' if is_wanted else '--no-search'}"
            raise NeedsPerson(
                f"This role may not switch search: run `{command}` as the tables' owner."
            ) from error


def _create(connection: Connection) -> None:
    collation = one_value(
        connection,
        """
        SELECT quote_ident(collname) FROM pg_collation WHERE collname = ANY (%(names)s)
        ORDER BY array_position(%(names)s, collname::text) LIMIT 1
        """,
        {"names": _UNICODE_COLLATIONS},
    )
    parts = {
        ":unicode_collation": f"pg_catalog.{collation}",
        ":entities": "\n    UNION ALL ".join(map(_as_entities, ALL_TYPES.values())),
        ":kinds": "'{" + ",".join(each.entity for each in _in_order_of_interest()) + "}'",
        ":planning": _PLANNING,
    }
    script = _script()
    for name, text in parts.items():
        script = script.replace(name, text)
    connection.execute(script)
    # Writers call them too, through the indexes. They show nothing that their caller may not read.
    connection.execute(f"GRANT EXECUTE ON FUNCTION {_functions(connection)} TO PUBLIC")


def _drop(connection: Connection) -> None:
    names = [f"{SCHEMA}.{index.name}" for each in ALL_TYPES.values() for index in _indexes_of(each)]
    connection.execute(f"DROP INDEX IF EXISTS {', '.join(names)}")
    if functions := _functions(connection):
        connection.execute(f"DROP FUNCTION {functions}")
    connection.execute(f"DROP TYPE IF EXISTS {SCHEMA}.search_hit")


def _script() -> str:
    return "".join((files("db") / "search" / name).read_text(encoding="utf-8") for name in _SCRIPTS)


def _functions(connection: Connection) -> str | None:
    names = [rest.partition("(")[0] for rest in _script().split(f"CREATE FUNCTION {SCHEMA}.")[1:]]
    query = """
        SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE pronamespace = %s::regnamespace AND proname = ANY (%s)
    """
    functions: str | None = one_value(connection, query, [SCHEMA, names])
    return functions


def _in_order_of_interest() -> list[DataType]:
    """For namesakes with as many releases: an album comes before its edition, and a song before its work."""
    return sorted(ALL_TYPES.values(), key=lambda each: not (each.has_queue or each.embedding))


class _Expressions(NamedTuple):
    """Of one table, in the order of the columns of `search_entities`."""

    artist_credit: str
    disambiguation: str
    aliases: str
    first_artist: str
    name_key: str
    credit_key: str
    obscurity: str  # from 0 to 2. Where there are too many namesakes to weigh, it says which to take.
    words: str


def _expressions(data_type: DataType) -> _Expressions:
    def column(name: str, sql_type: str = "text") -> str:
        return name if name in data_type.table_with_catalogue.columns else f"NULL::{sql_type}"

    credit, aliases, tags = column("artist_credit"), column("aliases", "jsonb"), column("tags", "jsonb")
    obscurity = f"CASE WHEN {tags} <> '[]' THEN 0 ELSE 1 END"
    if _is_matched(data_type):  # whose disambiguation mostly says that it is live, or a demo
        obscurity = (
            "CASE WHEN disambiguation <> '' OR video THEN 2"
            " WHEN tags <> '[]' OR cardinality(isrcs) > 0 THEN 0 ELSE 1 END"
        )
    return _Expressions(
        artist_credit=credit,
        disambiguation=column("disambiguation"),
        aliases=aliases,
        first_artist=f"{column('artist_credit_parts', 'jsonb')} -> 0 ->> 'name'",
        name_key=_key("name"),
        credit_key=_key(credit),
        obscurity=obscurity,
        words=f'{SCHEMA}.search_words(name, {credit}, {aliases}) COLLATE "C"',
    )


def _key(text: str) -> str:
    return f'{SCHEMA}.search_key({text}) COLLATE "C"'


def _is_matched(data_type: DataType) -> bool:
    return "isrcs" in data_type.table_with_catalogue.columns


def _as_entities(data_type: DataType) -> str:
    columns = ", ".join(_expressions(data_type))
    return f"SELECT '{data_type.entity}', mbid, name, {columns} FROM {data_type.table}"


def _indexes_of(data_type: DataType) -> list[TableIndex]:
    own, columns = _expressions(data_type), data_type.table_with_catalogue.columns
    credit = [own.credit_key] if "artist_credit" in columns else []
    # A query would have to read a GIN index's whole list of pending rows.
    at_once = "WITH (fastupdate = off)"
    definitions = {
        "words": f"USING gin ({own.words}) {at_once}",
        "name": f"({', '.join([own.name_key, *credit])}, ({own.obscurity}))",
    }
    if "aliases" in columns:
        keys = f'{SCHEMA}.search_alias_keys(aliases) COLLATE "C"'
        definitions["aliases"] = f"USING gin ({keys}) {at_once} WHERE aliases <> '[]'"
    if _is_matched(data_type):
        bare = f"{SCHEMA}.search_bare_title(name)"
        definitions["bare_name"] = f"({_key(bare)}, {own.credit_key}) WHERE {bare} <> name"
    if "iswcs" in columns:
        definitions["iswcs"] = "USING gin (iswcs)"
    return [
        indexes.on(data_type.table, Index(f"{indexes.FOR_SEARCH}{name}", definition))
        for name, definition in definitions.items()
    ]
