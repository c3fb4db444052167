"""What is noted of a type for its standing: that it is filled, finished, damaged or mended."""

from collections.abc import Iterable

from db.connection import Connection
from db.model.data_types import DataType, Part
from db.model.imports import FULL_STATES, Import
from db.model.tables import DAMAGE, IMPORTS, TYPES, Table
from db.tables.bulk import array


def note_filled(connection: Connection, data_type: DataType, unless_finishing: Import | None = None) -> None:
    """If it has had a full import. A load's counts only once that has merged the runs of all its types."""
    connection.execute(
        f"""
        UPDATE {TYPES} SET filled = part FROM (
            SELECT CASE WHEN bool_or(has_catalogue) THEN '{Part.CATALOGUE}' ELSE '{Part.CORE}' END
            FROM {IMPORTS} WHERE data_type = %(type)s AND state = ANY (%(full)s::text[]) HAVING count(*) > 0
        ) AS full_imports (part)
        WHERE data_type = %(type)s
            AND (filled IN (part, '{Part.CATALOGUE}') OR unfinished = %(import)s) IS NOT TRUE
        """,
        {
            "type": data_type.name,
            "full": array(FULL_STATES),
            "import": unless_finishing and unless_finishing.id,
        },
    )


def note_unfinished(connection: Connection, data_type: DataType, import_id: int) -> None:
    connection.execute(
        f"UPDATE {TYPES} SET unfinished = %s WHERE data_type = %s", [import_id, data_type.name]
    )


def note_finished(connection: Connection, data_type: DataType, import_id: int) -> None:
    """Another load may have begun since."""
    query = f"UPDATE {TYPES} SET unfinished = NULL WHERE data_type = %s AND unfinished = %s"
    connection.execute(query, [data_type.name, import_id])
    note_filled(connection, data_type)


def note_damage(connection: Connection, data_types: Iterable[DataType], table: Table) -> None:
    """As the triggers do."""
    connection.execute(
        f"""
        INSERT INTO {DAMAGE} (data_type, table_name, after_import)
        SELECT unnest(%s::text[]), %s, (SELECT coalesce(max(id), 0) FROM {IMPORTS})
        EXCEPT SELECT data_type, table_name, after_import FROM {DAMAGE}
        """,
        [array(each.name for each in data_types), table.name],
    )


def note_mended(connection: Connection, data_type: DataType, entry: Import, tables: Iterable[str]) -> None:
    """That import has read a full dump, and has made good the damage to these tables that came before it."""
    connection.execute(
        f"DELETE FROM {DAMAGE} WHERE data_type = %s AND after_import < %s AND table_name = ANY (%s::text[])",
        [data_type.name, entry.id, array(tables)],
    )
