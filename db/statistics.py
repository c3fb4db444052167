"""The planner's statistics. A load renews them, so that the first query after it is as fast as the rest."""

from db.connection import Database
from db.model.tables import SCHEMA, Table


def stale(database: Database, tables: list[Table]) -> list[str]:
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
        # Our columns are MBIDs, names and a few codes, of which a small sample shows all there is.
        connection.execute(f"SET LOCAL default_statistics_target = 20; ANALYZE {table}")
