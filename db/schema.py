"""Migrations, and whether a database is fit to be written.

The core and the catalogue are migrated apart, so that the service never depends on the catalogue's tables.
"""

import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.resources import files
from importlib.resources.abc import Traversable

import psycopg
from psycopg import sql
from psycopg.types.json import Jsonb

from db.connection import Connection, Database, one_value
from db.errors import Contention, IncompatibleDatabase, NeedsPerson
from db.model.data_types import ALL_TYPES, QUEUE_TYPES, DataType, possible_types
from db.model.tables import BOOKKEEPING, COPY_RUNS, LINKS, LOOSE, RELATIONSHIPS, RIVALS, SCHEMA
from db.retrying import Retry

OLDEST_SERVER = 15  # the first with UNIQUE NULLS NOT DISTINCT
_WRITING = ["SELECT", "INSERT", "UPDATE", "DELETE"]
_INTERNAL_COLUMNS = ("digest", "mapping", "catalogue_version", "_listing")
_CREATED = re.compile(rf"^CREATE (?:TABLE|VIEW) {SCHEMA}\.(\w+)", re.MULTILINE)


class NameTaken(IncompatibleDatabase):
    """The schema has someone else's table under a name that the catalogue needs."""


@dataclass(frozen=True)
class Part:
    """A sequence of migrations, and the table that lists those applied."""

    folder: Traversable
    applied_table: str

    @cached_property
    def migrations(self) -> list[Traversable]:
        found = [path for path in self.folder.iterdir() if path.name.endswith(".sql")]
        return sorted(found, key=lambda path: path.name)

    @property
    def latest_version(self) -> int:
        return len(self.migrations)


CORE = Part(files("db") / "migrations", "ingest_migrations")
CATALOGUE = Part(files("db") / "migrations" / "catalogue", "ingest_catalogue_migrations")


def current_version(connection: Connection, part: Part = CORE) -> int:
    """Takes no lock on the data tables. Raises if this program must not use the database."""
    if connection.info.server_version < OLDEST_SERVER * 10000:
        raise IncompatibleDatabase(f"PostgreSQL {OLDEST_SERVER} or later is needed: upgrade the server.")
    if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
        raise IncompatibleDatabase(f"The database's encoding is {encoding}: use one with ENCODING 'UTF8'.")
    if not _existing(connection, [part.applied_table]):
        return 0
    version: int = one_value(
        connection, f"SELECT coalesce(max(version), 0) FROM {SCHEMA}.{part.applied_table}"
    )
    if version > part.latest_version:
        raise IncompatibleDatabase(
            f"The database has schema version {version}, newer than this program's {part.latest_version}:"
            " upgrade brainztableinator."
        )
    return version


def has_catalogue(connection: Connection) -> bool:
    return bool(_existing(connection, [CATALOGUE.applied_table]))


def stored_types(connection: Connection) -> list[DataType]:
    """The types that this database has tables for."""
    return list(possible_types(with_catalogue=has_catalogue(connection)).values())


def why_not_latest(connection: Connection) -> str | None:
    parts = [CORE, CATALOGUE] if has_catalogue(connection) else [CORE]
    if any(current_version(connection, part) < part.latest_version for part in parts):
        return "The schema is not up to date: run `brainztableinator migrate`."
    return None


def require_latest(database: Database) -> None:
    with database.reading() as connection:
        if reason := why_not_latest(connection):
            raise IncompatibleDatabase(reason)


def bring_up_to_date(database: Database, say: Callable[[str], None], *, with_catalogue: bool) -> list[str]:
    """For a command. It steps back for a reader that is in the way, says so, and tries again.

    A catalogue that is there already is kept up to date.
    """
    with database.reading() as connection:
        with_catalogue |= has_catalogue(connection)
    parts = [CORE, CATALOGUE] if with_catalogue else [CORE]
    retry = stepping_back(database, say)
    return [name for part in parts for name in retry.call(partial(migrate, database, part))]


def stepping_back(database: Database, say: Callable[[str], None]) -> Retry:
    has_said = False

    def tell(reason: str | None) -> None:
        nonlocal has_said
        if reason and not has_said:
            has_said = True
            say(f"The migration is waiting for another session to end its transaction{_lockers(database)}.")

    return Retry(Contention, tell=tell)


def _lockers(database: Database) -> str:
    query = """
        SELECT string_agg(DISTINCT pid::text, ', ') FROM pg_locks JOIN pg_class ON pg_class.oid = relation
        WHERE relnamespace = to_regnamespace(%s) AND granted AND pid <> pg_backend_pid()
    """
    with database.reading() as connection:
        pids = one_value(connection, query, [SCHEMA])
    return f" (in pg_stat_activity, see pid {pids})" if pids else ""


def migrate(database: Database, part: Part = CORE) -> list[str]:
    """Apply what is missing, all or nothing. Returns the names of the migrations applied."""
    with database.connected() as connection:
        if current_version(connection, part) == part.latest_version:
            return []
    with database.writing(is_chore=True) as connection:
        try:
            return _apply_missing(connection, part)
        except psycopg.errors.DependentObjectsStillExist as error:
            dependents = "; ".join((error.diag.message_detail or "").splitlines())
            raise NeedsPerson(
                f"The migration removes something that you have built on ({dependents}):"
                " drop that, migrate, and make it again as the changelog says."
            ) from error
        except psycopg.errors.InsufficientPrivilege as error:
            command = "brainztableinator migrate" + (" --catalogue" if part is CATALOGUE else "")
            raise NeedsPerson(
                "The schema needs migrating, and this role may not do that"
                f" ({error.diag.message_primary}): run `{command}` as the tables' owner."
            ) from error


def require_writable(connection: Connection, data_type: DataType) -> None:
    """Raise unless a write of this type could go through. Changes nothing."""
    if grants := missing_grants(connection, [data_type]):
        raise NeedsPerson(f"PostgreSQL: the role lacks privileges: {' '.join(grants)}")
    connection.execute(f"SELECT {', '.join(data_type.table.columns)} FROM {data_type.table} LIMIT 0")


def missing_grants(connection: Connection, data_types: Iterable[DataType]) -> list[str]:
    """The statements that would give the role what it lacks for these types."""
    # A relationship that another program made is decided by its other end, which can be of any type.
    needs = {str(data_type.table): ["SELECT"] for data_type in QUEUE_TYPES.values()}
    needs |= dict.fromkeys(_tables_written(data_types), _WRITING)
    rows = connection.execute(
        """
        SELECT format('GRANT %%s ON %%s TO %%I;', string_agg(privilege, ', '), name, current_user)
        FROM jsonb_each(%s) AS need (name, privileges), jsonb_array_elements_text(privileges) AS privilege
        WHERE NOT has_table_privilege(name, privilege) GROUP BY name ORDER BY name
        """,
        [Jsonb(needs)],
    )
    return [statement for (statement,) in rows]


def published_without_identity(connection: Connection) -> list[str]:
    """Our tables in which PostgreSQL would refuse each UPDATE or DELETE, since it cannot replicate those."""
    query = """
        SELECT DISTINCT schemaname || '.' || tablename
        FROM pg_publication_tables JOIN pg_publication USING (pubname)
        JOIN pg_namespace ON nspname = schemaname
        JOIN pg_class ON relnamespace = pg_namespace.oid AND relname = tablename
        WHERE schemaname || '.' || tablename = ANY (%s) AND (pubupdate OR pubdelete) AND relreplident <> 'f'
            AND NOT EXISTS (
                SELECT FROM pg_index WHERE indrelid = pg_class.oid
                    AND (indisreplident OR (indisprimary AND relreplident = 'd'))
            )
        ORDER BY 1
    """
    children = [str(table) for each in ALL_TYPES.values() for table in each.child_tables]
    children += [COPY_RUNS, RIVALS, LOOSE]
    return [name for (name,) in connection.execute(query, [_tables_written(ALL_TYPES.values()) + children])]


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
    parameters = {"schema": SCHEMA, "tables": _tables_written(QUEUE_TYPES.values())}
    return bool(one_value(connection, query, parameters))


def _tables_written(data_types: Iterable[DataType]) -> list[str]:
    tables = [*(data_type.table for data_type in data_types), LINKS, RELATIONSHIPS, *BOOKKEEPING]
    return list(map(str, tables))


def _existing(connection: Connection, names: list[str]) -> list[str]:
    # Not to_regclass, whose cache can miss a table that was made while we waited for a lock.
    query = """
        SELECT relname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE nspname = %s AND relname = ANY (%s) ORDER BY relname
    """
    return [name for (name,) in connection.execute(query, [SCHEMA, names])]


def keep_other_migrations_out(connection: Connection) -> None:
    # Waiting long for a table's lock would make every reader wait behind us.
    connection.execute("SET LOCAL lock_timeout = 800; SET LOCAL maintenance_work_mem = '128MB'")
    connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"{SCHEMA}.{CORE.applied_table}"])


def _apply_missing(connection: Connection, part: Part) -> list[str]:
    keep_other_migrations_out(connection)
    version = current_version(connection, part)
    if not one_value(connection, "SELECT count(*) FROM pg_namespace WHERE nspname = %s", [SCHEMA]):
        connection.execute(f"CREATE SCHEMA {SCHEMA}")
    applied = f"{SCHEMA}.{part.applied_table}"
    if version == 0:
        connection.execute(
            f"CREATE TABLE IF NOT EXISTS {applied} (version integer PRIMARY KEY,"
            " name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())"
        )
    missing = part.migrations[version:]
    for number, migration in enumerate(missing, version + 1):
        statements = migration.read_text(encoding="utf-8")
        if taken := _existing(connection, _CREATED.findall(statements)):
            names = ", ".join(f"{SCHEMA}.{name}" for name in taken)
            raise NameTaken(f"The schema has a table that is not ours where we need one: {names}. Rename it.")
        connection.execute(statements)
        connection.execute(f"INSERT INTO {applied} (version, name) VALUES (%s, %s)", [number, migration.name])
    _add_comments(connection)
    _watch_updates(connection, part)
    return [migration.name for migration in missing]


def _watch_updates(connection: Connection, part: Part) -> None:
    """`UPDATE OF` would keep the pipeline's schema job from altering the columns that it names."""
    tables = [LINKS, RELATIONSHIPS, *(each.table for each in QUEUE_TYPES.values())]
    if part is CATALOGUE or current_version(connection, CATALOGUE) == CATALOGUE.latest_version:
        own = [
            table for each in ALL_TYPES.values() for table in (each.table_with_catalogue, *each.child_tables)
        ]
        tables = [LINKS, RELATIONSHIPS, *own]
    for table in tables:
        columns = ", ".join(f"'{name}'" for name in table.columns if not name.endswith(_INTERNAL_COLUMNS))
        connection.execute(
            f"""
            CREATE OR REPLACE TRIGGER ingest_note_update AFTER UPDATE ON {table} FOR EACH ROW
            WHEN (current_setting('brainztableinator.is_writing', true) IS DISTINCT FROM 'on')
            EXECUTE FUNCTION {SCHEMA}.ingest_note_damage({columns})
            """
        )


def _add_comments(connection: Connection) -> None:
    """To whatever of ours has none yet. Without the catalogue, a table of one of its names is not ours."""
    comments = tomllib.loads((CORE.folder / "comments.toml").read_text(encoding="utf-8"))
    common = comments.pop("any_table")
    own_names = list(comments if has_catalogue(connection) else _core_tables())
    rows = connection.execute(
        """
        SELECT relname::text, attname::text, CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END,
            obj_description(attrelid, 'pg_class'), col_description(attrelid, attnum)
        FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped
        WHERE relnamespace = %s::regnamespace AND relname = ANY (%s) AND relkind IN ('r', 'v')
            AND pg_has_role(relowner, 'USAGE')
        """,
        [SCHEMA, own_names],
    )
    wanted = {}
    for table, column, kind, of_table, of_column in rows:
        if of_table is None:
            wanted[f"{kind} {SCHEMA}.{table}"] = comments[table]["TABLE"]
        if of_column is None and (text := comments[table].get(column) or common.get(column)):
            wanted[f"COLUMN {SCHEMA}.{table}.{column}"] = text
    statements = [f"COMMENT ON {what} IS {sql.quote(text, connection)}" for what, text in wanted.items()]
    connection.execute("; ".join(statements))


def _core_tables() -> set[str]:
    names = [name.removeprefix(f"{SCHEMA}.") for name in _tables_written(QUEUE_TYPES.values())]
    return {*names, CORE.applied_table, "mirror_status"}
