"""The catalogue's indexes, and the planner's statistics: what a load sees to after its rows.

Filling a table and then indexing it is several times as fast as the reverse. What is missing is found by
looking, so a load that is killed at any moment is finished by the next.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from db.connection import Connection, Database, one_value
from db.errors import DatabaseUnavailable, NeedsPerson
from db.model.catalogue import Index
from db.model.data_types import DataType, Part
from db.model.tables import LINKS, SCHEMA, TYPES, Table

FOR_SEARCH = "search_"  # begins the name of each index that db/search adds


class TableIndex(NamedTuple):
    name: str
    table: str
    definition: str


def on(table: Table, index: Index) -> TableIndex:
    return TableIndex(f"catalogue_{table.name}_{index.name}", str(table), index.definition)


_BY_URL = on(LINKS, Index("url", "USING hash (url)"))


def for_merging(data_type: DataType) -> list[TableIndex]:
    """The writer needs these, to replace an entity's child rows and to find an embedded entity's holders."""
    needed = [on(table, Index("owner", f"({table.owner_column})")) for table in data_type.child_tables]
    if (copied := data_type.copied) and copied.embedding:
        needed.append(on(copied.embedding.table, Index(copied.entity, f"({copied.embedding.column})")))
    return needed


def of_own_tables(data_type: DataType) -> list[TableIndex]:
    """These can be built as soon as the type's import has ended."""
    if data_type.embedding:
        return []
    own = [on(data_type.table, index) for index in data_type.catalogue_indexes]
    children = [on(table, index) for table in data_type.child_tables for index in table.indexes]
    return [*for_merging(data_type), *children, *own]


def of_type(data_type: DataType) -> list[TableIndex]:
    """Also those of the tables that other types fill too."""
    return [*of_own_tables(data_type), *_of_copies(data_type), _BY_URL]


def _of_copies(data_type: DataType) -> list[TableIndex]:
    if not (copied := data_type.copied):
        return []
    own_lines = Index("lines", "(mbid) WHERE has_line")
    return [on(copied.table, index) for index in (*copied.catalogue_indexes, own_lines)]


def drop_for_filling(database: Database, data_type: DataType) -> None:
    """Only speed is lost if the role may not, or if a reader is in the way."""
    unwanted = [*of_own_tables(data_type), *_of_copies(data_type)]
    with database.reading() as connection:
        query = f"SELECT EXISTS (SELECT FROM {TYPES} WHERE filled = '{Part.CATALOGUE}')"
        if not one_value(connection, query):
            unwanted.append(_BY_URL)
        prefixes = tuple(
            on(table, Index(FOR_SEARCH, "")).name for table in data_type.tables(with_catalogue=True)
        )
        names = {each.name for each in unwanted}
        existing = [name for name in _existing(connection) if name in names or name.startswith(prefixes)]
    if existing:
        with suppress(DatabaseUnavailable), database.writing() as connection:
            connection.execute("SET LOCAL lock_timeout = 400")
            connection.execute(f"DROP INDEX IF EXISTS {', '.join(f'{SCHEMA}.{name}' for name in existing)}")


def _existing(connection: Connection) -> set[str]:
    rows = connection.execute("SELECT indexname::text FROM pg_indexes WHERE schemaname = %s", [SCHEMA])
    return {name for (name,) in rows}


def missing(database: Database, wanted: Iterable[TableIndex]) -> list[TableIndex]:
    with database.reading() as connection:
        existing = _existing(connection)
    return [each for each in dict.fromkeys(wanted) if each.name not in existing]


def require_buildable(database: Database, data_type: DataType) -> None:
    """So that a role which could not finish a load does not begin it."""
    for index in missing(database, [*of_type(data_type), *for_merging(data_type)]):
        with database.reading() as connection:
            _require_ownership(connection, index)


def _require_ownership(connection: Connection, index: TableIndex) -> None:
    query = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = %s::regclass"
    if not one_value(connection, query, [index.table]):
        raise NeedsPerson(
            f"The index {index.name} is missing, and only the owner of {index.table} may build it:"
            " run `brainztableinator migrate` as that role."
        )


def build(database: Database, wanted: list[TableIndex]) -> None:
    for each in wanted:
        with database.reading() as connection:  # apart, or its lock on pg_class would last for the build
            _require_ownership(connection, each)
        with database.writing(is_chore=True) as connection:
            connection.execute("SET LOCAL maintenance_work_mem = '256MB'")
            # Two loads may both want the index of a table that their types share.
            connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [each.name])
            connection.execute(f"CREATE INDEX IF NOT EXISTS {each.name} ON {each.table} {each.definition}")


def with_stale_statistics(database: Database, tables: list[Table]) -> list[str]:
    """Those that have grown by a tenth since they were analyzed, or that never were."""
    query = """
        SELECT name FROM unnest(%s::text[]) AS name JOIN pg_class ON oid = name::regclass,
            pg_relation_size(oid) AS bytes
        WHERE bytes > 0 AND (
            bytes / current_setting('block_size')::integer > relpages * 1.1
            OR NOT EXISTS (SELECT FROM pg_stats WHERE schemaname = %s AND tablename = relname)
        )
    """
    with database.reading() as connection:
        return [name for (name,) in connection.execute(query, [list(map(str, tables)), SCHEMA])]


def analyze(database: Database, table: str) -> None:
    with database.writing(is_chore=True) as connection:
        connection.execute(f"SELECT {SCHEMA}.ingest_analyze(%s)", [table])
