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
    lines = ["## Columns that several tables have", "", *_heading("Column"), *map(_row, shared)]
    lines += ["", "## The tables", "", *_heading("Table or column")]
    for (table, about), columns in tables.items():
        names = ", ".join(f"`{column[0]}`" for column in columns if column in shared)
        lines.append(f"| **{table}** | | {about}{f' Of the above it has {names}.' if names else ''} |")
        lines += [_row(column) for column in columns if column not in shared]
    return START + "\n".join(lines) + "\n" + END


def _heading(first):
    return [f"| {first} | Type | Meaning |", "|---|---|---|"]


def _row(column):
    name, sql_type, comment = column
    return f"| `{name}` | {sql_type} | {comment} |"
