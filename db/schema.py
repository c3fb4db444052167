"""Migrations, and whether a database is fit to be written."""

from collections.abc import Iterable
from importlib.resources import files

import psycopg
from psycopg.types.json import Jsonb

from db.connection import Connection, Database, one_value, tables_of
from db.data_types import DATA_TYPES, SCHEMA, DataType
from db.errors import DatabaseUnavailable, IncompatibleDatabase

OLDEST_SERVER = 15  # the first with UNIQUE NULLS NOT DISTINCT
MIGRATIONS = sorted(
    (path for path in (files("db") / "migrations").iterdir() if path.name.endswith(".sql")),
    key=lambda path: path.name,
)
LATEST_VERSION = len(MIGRATIONS)
_WRITING = ["SELECT", "INSERT", "UPDATE", "DELETE"]
_APPLIED = f"{SCHEMA}.ingest_migrations"


def current_version(connection: Connection) -> int:
    """Takes no lock on the data tables. Raises if this program must not use the database."""
    if connection.info.server_version < OLDEST_SERVER * 10000:
        raise IncompatibleDatabase(f"PostgreSQL {OLDEST_SERVER} or later is needed: upgrade the server.")
    if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
        raise IncompatibleDatabase(f"The database's encoding is {encoding}: use one with ENCODING 'UTF8'.")
    # Not to_regclass, whose cache can miss a table that was made while we waited for the lock.
    if not one_value(
        connection, "SELECT count(*) FROM pg_tables WHERE schemaname || '.' || tablename = %s", [_APPLIED]
    ):
        return 0
    version: int = one_value(connection, f"SELECT coalesce(max(version), 0) FROM {_APPLIED}")
    if version > LATEST_VERSION:
        raise IncompatibleDatabase(
            f"The database has schema version {version}, newer than this program's {LATEST_VERSION}:"
            " upgrade brainztableinator."
        )
    return version


def require_latest(database: Database) -> None:
    with database.reading() as connection:
        if current_version(connection) < LATEST_VERSION:
            raise IncompatibleDatabase("The schema is not up to date: run `brainztableinator migrate`.")


def migrate(database: Database) -> list[str]:
    """Apply what is missing, all or nothing. Returns the names of the migrations applied."""
    with database.connected() as connection:
        if current_version(connection) == LATEST_VERSION:
            return []
        try:
            with connection.transaction():
                return _apply_missing(connection)
        except psycopg.errors.InsufficientPrivilege as error:
            raise DatabaseUnavailable(
                f"The schema needs migrating to version {LATEST_VERSION}, and this role may not do that"
                f" ({error.diag.message_primary}): run `brainztableinator migrate` as the tables' owner."
            ) from error


def require_writable(connection: Connection, data_type: DataType) -> None:
    """Raise unless a write of this type could go through. Changes nothing."""
    if grants := missing_grants(connection, [data_type]):
        raise DatabaseUnavailable(f"PostgreSQL: the role lacks privileges: {' '.join(grants)}")
    connection.execute(
        f"SELECT {', '.join(data_type.columns)}, data, digest, mapping FROM {data_type.table} LIMIT 0"
    )


def missing_grants(connection: Connection, data_types: Iterable[DataType]) -> list[str]:
    """The statements that would give the role what it lacks for these types."""
    # A relationship in doubt is decided by its other end, which can be of any type.
    needs = {data_type.table: ["SELECT"] for data_type in DATA_TYPES.values()}
    needs |= {table: _WRITING for data_type in data_types for table in tables_of(data_type)}
    rows = connection.execute(
        """
        SELECT format('GRANT %%s ON %%s TO %%I;', string_agg(privilege, ', '), name, current_user)
        FROM jsonb_each(%s) AS need (name, privileges), jsonb_array_elements_text(privileges) AS privilege
        WHERE NOT has_table_privilege(name, privilege) GROUP BY name ORDER BY name
        """,
        [Jsonb(needs)],
    )
    return [statement for (statement,) in rows]


def may_migrate(connection: Connection) -> bool:
    query = """
        SELECT coalesce(
            (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = %(schema)s),
            has_database_privilege(current_database(), 'CREATE')
        ) AND NOT EXISTS (
            SELECT FROM pg_tables WHERE schemaname || '.' || tablename = ANY (%(tables)s)
                AND NOT pg_has_role(tableowner, 'USAGE')
        )
    """
    tables = [table for data_type in DATA_TYPES.values() for table in tables_of(data_type)]
    return bool(one_value(connection, query, {"schema": SCHEMA, "tables": tables}))


def _apply_missing(connection: Connection) -> list[str]:
    connection.execute("SET LOCAL statement_timeout = 0; SET LOCAL client_connection_check_interval = 1000")
    connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [_APPLIED])
    # Waiting for a table lock would make every reader wait behind us.
    connection.execute("SET LOCAL lock_timeout = 800")
    version = current_version(connection)
    if not one_value(connection, "SELECT count(*) FROM pg_namespace WHERE nspname = %s", [SCHEMA]):
        connection.execute(f"CREATE SCHEMA {SCHEMA}")
    if version == 0:
        connection.execute(
            f"CREATE TABLE IF NOT EXISTS {_APPLIED} (version integer PRIMARY KEY,"
            " name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())"
        )
    for number, migration in enumerate(MIGRATIONS[version:], version + 1):
        connection.execute(migration.read_text(encoding="utf-8"))
        connection.execute(
            f"INSERT INTO {_APPLIED} (version, name) VALUES (%s, %s)", [number, migration.name]
        )
    return [migration.name for migration in MIGRATIONS[version:]]
