"""Filling a type for the first time: what would land all over a large index is appended, and sorted last.

An entity's own row and its child rows go straight to their tables. Its links, its relationships and its
copies of embedded entities wait in sorted runs, which are committed with it. In the end all types' runs are
merged, a share at a time. That brings a relationship's two ends together, and fills the keys in their order.

Whoever takes a type's lease merges any runs that it has before writing in another way, unless it goes on
filling. Merging can be repeated, so it needs no record of how far it has come.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain

import msgspec

from db import copies
from db.connection import Connection, Database, one_value
from db.errors import DUPLICATE_KEY, WriteFailed
from db.lease import Lease
from db.model.data_types import ALL_TYPES, DataType
from db.model.envelopes import Copy
from db.model.records import Listing, Record, RelationshipKey, link_lines, listing_lines
from db.model.tables import COPY_RUNS, LINKS, RELATIONSHIPS, RUNS, Table
from db.tables import changes, relationships, runs
from db.tables.bulk import array, copy_json_lines, select_from_json
from db.tables.changes import Log
from db.tables.runs import Share

Chore = Callable[[Database], None]

_OUR_UNIQUE_KEYS = ["relationships_natural_key", "external_links_mbid_entity_type_service_name_url_key"]
_NEVER_NULL = ["id", "name", "has_line", *LINKS.columns, *list(RELATIONSHIPS.columns)[:5]]
_LINES_A_TRANSACTION = 20_000
_LONGEST_SURELY_INDEXED = 2000
# A line begins with its MBID, or with a relationship's two.
_FIRST_MBID = slice(2, 38)
_BOTH_MBIDS = slice(2, 77)
# A relationship's line ends with its two listings, as in `,2,0]` and a line's end.
_KEY, _LISTINGS = slice(None, -6), slice(-6, None)
_PAIRS = [(source, target) for source in Listing for target in Listing]
_AS_TEXT = {pair: b",%d,%d]\n" % pair for pair in _PAIRS}
_TOGETHER = {
    (_AS_TEXT[one], _AS_TEXT[other]): _AS_TEXT[max(one[0], other[0]), max(one[1], other[1])]
    for one in _PAIRS
    for other in _PAIRS
}
_WITH_ENDED = {
    text: text[:-2] + (b",true]\n" if Listing.ENDED in pair else b",false]\n")
    for pair, text in _AS_TEXT.items()
}
# Between the parts of a copy, and in place of their line ends. JSON has neither.
_NEXT_PART, _NEXT_LINE = b"\x1f", b"\x1e"
_AS_BEFORE = b"~\x1f"  # for what a copy lists; it sorts after the same copy in full
_LONG_COPY_BYTES, _MOST_LONG_COPIES = 400, 100_000
_decode_lines = msgspec.json.Decoder().decode_lines


def defer_listed(connection: Connection, data_type: DataType, records: Sequence[Record]) -> bool:
    """Their links and relationships. False if they must be written now, to learn whether they are refused."""
    links = link_lines(records, data_type.entity).splitlines(keepends=True)
    listings = listing_lines(records).splitlines(keepends=True)
    if _may_be_too_long(links + listings) or _has_users_rules(connection, [LINKS, RELATIONSHIPS]):
        return False
    runs.add(connection, data_type, LINKS, links)
    runs.add(connection, data_type, RELATIONSHIPS, listings)
    return True


def defer_copies(
    connection: Connection, host: DataType, held: Sequence[Copy], import_id: int, key: str
) -> bool:
    """The same for the copies in a host's lines. `key` is that of their import's origin."""
    assert host.embedded
    # The entities that list the most are also those that come again and again.
    run_by_digest = _runs_of_long_copies(connection, key)
    earlier = {run_by_digest[copy.digest] for copy in held if copy.digest in run_by_digest}
    waiting = runs.existing(connection, COPY_RUNS, earlier)
    lines, long_copies = [], set()
    for copy in held:
        listed = b"%b\x1f%b" % (copy.links, copy.relationships)
        if len(listed) > _LONG_COPY_BYTES:
            if copy.digest in long_copies or run_by_digest.get(copy.digest) in waiting:
                listed = _AS_BEFORE
            elif _may_be_too_long((copy.links + copy.relationships).splitlines()):
                return False
            else:
                long_copies.add(copy.digest)
        line = b"%b\x1f%b\x1f%d\x1f%b" % (copy.row[:-1], listed, import_id, copy.holder.encode())
        lines.append(line.replace(b"\n", _NEXT_LINE) + b"\n")
    if b"\\u0000" in b"".join(lines) or not may_defer_copies(connection, host):
        return False
    run_id = runs.add(connection, host, host.embedded.table, lines)
    if len(run_by_digest) > _MOST_LONG_COPIES:
        run_by_digest.clear()
    run_by_digest |= dict.fromkeys(long_copies, run_id)
    return True


@lru_cache(1)
def _runs_of_long_copies(_connection: Connection, _key: str) -> dict[int, int]:
    """A run may have been rolled back since, or merged. After a crash, another could even have its id."""
    return {}


def shares_to_merge(database: Database, leases: Sequence[Lease], home: str) -> list[Chore]:
    """Do them all, and then `clear_runs`. Merging copies makes more runs, so `COPY_RUNS` comes first."""
    with database.reading() as connection:
        shares = runs.shares(connection, home, [lease.data_type.name for lease in leases])
    return [partial(_merge_share, leases=leases, share=share) for share in shares]


def clear_runs(database: Database, leases: Sequence[Lease], home: str) -> None:
    with _writing(database, leases) as connection:
        runs.clear(connection, home, [lease.data_type.name for lease in leases])


def merge_own_runs(database: Database, lease: Lease) -> None:
    """For a writer of the core, which finds that a load was stopped before it had finished."""
    if chores := shares_to_merge(database, [lease], RUNS):
        for chore in chores:
            chore(database)
        clear_runs(database, [lease], RUNS)


def may_defer_copies(connection: Connection, host: DataType) -> bool:
    return not (host.embedded and _has_users_rules(connection, [host.embedded.table, LINKS, RELATIONSHIPS]))


def _may_be_too_long(lines: list[bytes]) -> bool:
    return max(map(len, lines), default=0) > _LONGEST_SURELY_INDEXED


def _has_users_rules(connection: Connection, tables: list[Table]) -> bool:
    """A row that one of those refuses must cost its own record, and so cannot wait."""
    query = """
        SELECT EXISTS (
            SELECT FROM pg_constraint WHERE contype IN ('c', 'f', 'x') AND own IN (conrelid, confrelid)
            UNION ALL SELECT FROM pg_trigger WHERE tgrelid = own AND NOT starts_with(tgname, 'ingest_')
            UNION ALL SELECT FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid WHERE indrelid = own
                AND NOT starts_with(relname, 'catalogue_')
                AND (indexprs IS NOT NULL OR (indisunique AND NOT indisprimary AND relname <> ALL (%s)))
            UNION ALL SELECT FROM pg_attribute WHERE attrelid = own AND attnum > 0
                AND (attgenerated <> '' OR (attnotnull AND attname <> ALL (%s)))
        ) AS has_rule FROM unnest(%s::regclass[]) AS own ORDER BY 1 DESC LIMIT 1
    """
    return bool(one_value(connection, query, [_OUR_UNIQUE_KEYS, _NEVER_NULL, list(map(str, tables))]))


@contextmanager
def _writing(database: Database, leases: Sequence[Lease]) -> Iterator[Connection]:
    with database.writing([LINKS, RELATIONSHIPS], is_chore=True) as connection:
        connection.execute("SET LOCAL enable_seqscan = off")
        for lease in leases:
            lease.require(connection)
        yield connection


def _merge_share(database: Database, leases: Sequence[Lease], share: Share) -> None:
    data_types = [lease.data_type for lease in leases]
    with database.reading() as connection:
        stretches = runs.read(connection, share, [each.name for each in data_types])
        filled = changes.filled_entities(connection, data_types) - _entities_in_runs(connection, leases)
    merge = {LINKS.name: _merge_links, RELATIONSHIPS.name: _merge_relationships}.get(share.table_name)
    merge = merge or partial(_merge_copies, ALL_TYPES[share.table_name])

    def commit(part: list[bytes], *, is_cautious: bool) -> None:
        with _writing(database, leases) as connection:
            log = Log(filled=filled)
            merge(connection, part, log, is_cautious)
            log.note_touched(connection)

    for part in chain.from_iterable(map(_parts, stretches)):
        try:
            commit(part, is_cautious=False)
        except WriteFailed as failure:
            if failure.signature.sqlstate != DUPLICATE_KEY:
                raise
            commit(part, is_cautious=True)  # another type's writer has just added one of these


def _entities_in_runs(connection: Connection, leases: Sequence[Lease]) -> set[str]:
    """Their first load is not over, whatever has come after it."""
    data_types = [lease.data_type for lease in leases] + [
        ALL_TYPES[name] for name in runs.types_with(connection, RUNS)
    ]
    return {each.entity for data_type in data_types for each in (data_type, data_type.embedded) if each}


def _parts(lines: list[bytes]) -> Iterator[list[bytes]]:
    """The lines of one relationship, or of one entity's copies, stay together."""
    first = 0
    while first < len(lines):
        end = first + _LINES_A_TRANSACTION
        while end < len(lines) and lines[end][_FIRST_MBID] == lines[end - 1][_FIRST_MBID]:
            end += 1
        yield lines[first:end]
        first = end


def _stored_keys(connection: Connection, table: Table, lines: list[bytes], key: str = "") -> set[bytes]:
    """Those that the table has for these lines' MBIDs, spelled as a line begins. Mostly there are none."""
    first_column = next(iter(table.columns))
    query = f"SELECT {key or first_column} FROM {table} WHERE {first_column}"
    bounds = [lines[0][_FIRST_MBID], lines[-1][_FIRST_MBID]]
    rows = connection.execute(f"{query} BETWEEN %s::uuid AND %s::uuid LIMIT {len(lines)}", bounds).fetchall()
    if len(rows) == len(lines):  # a few lines can span all of a full table
        mbids = {line[_FIRST_MBID].decode() for line in lines}
        rows = connection.execute(f"{query} = ANY (%s::uuid[])", [array(mbids)]).fetchall()
    return {text.encode() for (text,) in rows}


def _copy_in(connection: Connection, table: Table, lines: list[bytes]) -> None:
    copy_json_lines(connection, table, [b"".join(lines[at : at + 1000]) for at in range(0, len(lines), 1000)])


def _merge_links(connection: Connection, lines: list[bytes], _log: Log, is_cautious: bool) -> None:
    new, known = _new_and_known(
        lines, _FIRST_MBID, None if is_cautious else _stored_keys(connection, LINKS, lines)
    )
    _copy_in(connection, LINKS, new)
    if known:
        statement = f"INSERT INTO {LINKS} ({', '.join(LINKS.columns)}) {select_from_json(LINKS.columns)}"
        connection.execute(f"{statement} ON CONFLICT DO NOTHING", [b"[%b]" % b",".join(known)])


def _new_and_known(
    lines: list[bytes], key: slice, stored: set[bytes] | None
) -> tuple[list[bytes], list[bytes]]:
    """If it is not known which are stored, any may be."""
    if stored is None:
        return [], lines
    if not stored:
        return lines, []
    new = [line for line in lines if line[key] not in stored]
    known = [line for line in lines if line[key] in stored]
    return new, known


def _merge_relationships(connection: Connection, lines: list[bytes], log: Log, is_cautious: bool) -> None:
    listings: dict[bytes, bytes] = {}
    for line in lines:
        key, own = line[_KEY], line[_LISTINGS]
        listings[key] = _TOGETHER[listings[key], own] if key in listings else own
    rows = [key + _WITH_ENDED[both] for key, both in listings.items()]
    stored = _stored_keys(connection, RELATIONSHIPS, lines, """source_mbid || '","' || target_mbid""")
    new, known = _new_and_known(rows, _BOTH_MBIDS, None if is_cautious else stored)

    wanted_ends = log.wanted_ends(None)
    _copy_in(connection, RELATIONSHIPS, new)
    if wanted_ends:
        log.touched |= relationships.ends_of(_decode_lines(b"".join(new)), wanted_ends)
    sources, targets = {}, {}
    for *parts, of_source, of_target, _ended in _decode_lines(b"".join(known)):
        sources[RelationshipKey(*parts)] = Listing(of_source)
        targets[RelationshipKey(*parts)] = Listing(of_target)
    log.touched |= relationships.merge(connection, sources, targets, wanted_ends)


def _merge_copies(data_type: DataType, connection: Connection, lines: list[bytes], log: Log, _: bool) -> None:
    """Of a new entity's copies the first wins. What it lists goes into further runs."""
    table = data_type.table_with_catalogue
    stored = _stored_keys(connection, table, lines)  # we hold the leases of all who could add one
    rows, links, listings, losers = [], [], [], []
    known: dict[int, list[Copy]] = defaultdict(list)
    last_mbid = winner = own_links = own_listings = b""
    for line in lines:
        row, first_links, first_listings, import_id, holder = line[:-1].split(_NEXT_PART)
        if first_links != _AS_BEFORE[:1]:
            own_links, own_listings = first_links, first_listings
        mbid = row[_FIRST_MBID]
        if mbid in stored:
            known[int(import_id)].append(_as_copy(row, holder, own_links, own_listings))
        elif mbid != last_mbid:
            last_mbid, winner = mbid, row
            rows.append(row + b"\n")
            links.append(own_links)
            listings.append(own_listings)
        elif row != winner:
            losers.append(_as_copy(row, holder, own_links, own_listings))

    _copy_in(connection, table, rows)
    runs.add(connection, data_type, LINKS, _restored(b"".join(links)).splitlines(keepends=True))
    runs.add(connection, data_type, RELATIONSHIPS, _restored(b"".join(listings)).splitlines(keepends=True))
    copies.note_rivals(connection, losers, None)
    for import_number, held in known.items():
        copies.store(connection, data_type, held, copies.Offer(import_number), log)


def _restored(part: bytes) -> bytes:
    return part.replace(_NEXT_LINE, b"\n")


def _as_copy(row: bytes, holder: bytes, links: bytes, listings: bytes) -> Copy:
    digest = int(row[row.rindex(b",") + 1 : -1])
    return Copy(
        row[_FIRST_MBID].decode(), holder.decode(), digest, row + b"\n", _restored(links), _restored(listings)
    )
