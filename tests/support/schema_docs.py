"""The part of docs/schema.md that repeats the database's comments."""

from collections import defaultdict

START, END = "<!-- From the comments: start -->\n", "<!-- From the comments: end -->\n"
COLUMNS = """
    SELECT relname, obj_description(attrelid, 'pg_class'), attname, format_type(atttypid, NULL),
        col_description(attrelid, attnum)
    FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped
    WHERE relnamespace = 'musicbrainz'::regnamespace AND relkind IN ('r', 'v') ORDER BY relname, attnum
"""


def render(rows):
    """A column that several tables have alike is described once, under the first heading."""
    tables, users = defaultdict(list), defaultdict(list)
    for table, about, name, sql_type, comment in rows:
        if not comment.startswith("Internal") and not about.startswith("Internal"):
            column = (name, sql_type.replace("timestamp with time zone", "timestamptz"), comment)
            tables[table, about].append(column)
            users[column].append(table)
    shared = sorted(column for column, its_tables in users.items() if len(its_tables) > 1)
    parts = ["## Columns that several tables have", _table(shared), "## The tables"]
    for (table, about), columns in tables.items():
        names = ", ".join(f"`{column[0]}`" for column in columns if column in shared)
        own = [column for column in columns if column not in shared]
        parts += [
            f"### {table}",
            f"{about}\nIt has {names}{', and these:' if own else '.'}",
            *[_table(own)] * bool(own),
        ]
    return START + "\n\n".join(parts) + "\n" + END


def _table(columns):
    rows = [f"| `{name}` | {sql_type} | {comment} |" for name, sql_type, comment in columns]
    return "\n".join(["| Column | Type | Meaning |", "|---|---|---|", *rows])
