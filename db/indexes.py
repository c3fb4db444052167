"""The catalogue's indexes, and the planner's statistics: what a load sees to after its rows.

Filling a table and then indexing it is several times as fast as the reverse. What is missing is found by
looking, so a load that is killed at any moment is finished by the next.
"""

from contextlib import suppress
from typing import NamedTuple

from db.connection import Connection, Database, has_rows, one_value
from db.errors import DatabaseUnavailable, NeedsPerson
from db.model.catalogue import Index
from db.model.data_types import DataType
from db.model.tables import SCHEMA, Table


class TableIndex(NamedTuple):
    name: str
    table: str
    definition: str


def _on(table: Table, index: Index) -> TableIndex:
    return TableIndex(f"catalogue_{table.name}_{index.name}", str(table), index.definition)


def _owner_indexes(data_type: DataType) -> list[TableIndex]:
    """The writer needs these, to replace an entity's child rows."""
    return [_on(table, Index("owner", f"({table.owner_column})")) for table in data_type.child_tables]


def _all_indexes(data_type: DataType) -> list[TableIndex]:
    own = [_on(data_type.table, index) for index in data_type.catalogue_indexes]
    children = [_on(table, index) for table in data_type.child_tables for index in table.indexes]
    return [*_owner_indexes(data_type), *children, *own]


def prepare_for_load(database: Database, data_type: DataType) -> bool:
    """Drops the indexes of empty tables. Returns whether the type's child tables are all empty."""
    with database.reading() as connection:
        tables = [data_type.table, *data_type.child_tables]
        empty = [each for each in tables if not has_rows(connection, each)]
    children_are_empty = all(table in empty for table in data_type.child_tables)
    if not children_are_empty:
        build(database, _missing(database, _owner_indexes(data_type)))
        return False
    on_empty_tables = [each for each in _all_indexes(data_type) if each.table in map(str, empty)]
    existing = set(on_empty_tables) - set(_missing(database, on_empty_tables))
    if existing:
        # Only speed is lost if the role may not, or if a reader is in the way.
        with suppress(DatabaseUnavailable), database.writing() as connection:
            connection.execute("SET LOCAL lock_timeout = 400")
            connection.execute(f"DROP INDEX {', '.join(f'{SCHEMA}.{each.name}' for each in existing)}")
    return True


def missing(database: Database, data_type: DataType) -> list[TableIndex]:
    return _missing(database, _all_indexes(data_type))


def _missing(database: Database, wanted: list[TableIndex]) -> list[TableIndex]:
    with database.reading() as connection:
        rows = connection.execute("SELECT indexname::text FROM pg_indexes WHERE schemaname = %s", [SCHEMA])
        existing = {name for (name,) in rows}
    return [each for each in wanted if each.name not in existing]


def require_buildable(database: Database, data_type: DataType) -> None:
    """So that a role which could not finish a load does not begin it."""
    for index in missing(database, data_type):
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
        with database.writing(is_chore=True) as connection:
            _require_ownership(connection, each)
            connection.execute("SET LOCAL maintenance_work_mem = '256MB'")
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
