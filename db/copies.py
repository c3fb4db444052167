"""Entities that many lines can hold: a recording is on any number of releases, and may have its own line.

It has one row, which is one of its *copies*, for as long as some line holds it. A copy that has changed wins
at once, unless a newer dump upholds the stored one. Each holder whose copy differs from the row is noted as a
*rival*, and its line never passes for unchanged. So it offers that copy with each dump. When a dump has been
read, an offer wins if no line of that dump upheld the stored copy.

An entity that has lost a holder is *loose*. It is removed only when the whole dump has been read, because it
may have moved to a line that comes later.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec

from db import ordering
from db.connection import Connection
from db.model.data_types import DataType
from db.model.envelopes import Copy
from db.model.records import record_from_lines
from db.model.tables import IMPORTS, LOOSE, RIVALS
from db.tables import links, relationships, upgrading
from db.tables.bulk import array, copy_json_lines, select_from_json
from db.tables.changes import ChangeKind, Entity, Log
from db.tables.children import Holding
from db.tables.entities import Written

_OFFERS_A_TRANSACTION = 10_000


class Offer(NamedTuple):
    """How some copies have come."""

    import_id: int
    goes_back: bool = False  # to an older dump, on purpose
    rewrite: bool = False


class _Stored(NamedTuple):
    digest: int | None  # None if the catalogue's first version wrote it
    has_line: bool


def is_on_host(data_type: DataType, mbid: str) -> str:
    """A condition in SQL, given an expression."""
    assert data_type.embedding
    return f"EXISTS (SELECT FROM {data_type.embedding.table} WHERE {data_type.embedding.column} = {mbid})"


def store(
    connection: Connection, data_type: DataType, offered: Sequence[Copy], offer: Offer, log: Log
) -> Written:
    if not offered:
        return Written()
    _keep_others_out(connection)
    mbids = {copy.mbid for copy in offered}
    stored = _look_up(connection, data_type, mbids)
    rows = connection.execute(
        f"SELECT mbid, holder, digest FROM {RIVALS} WHERE holder = ANY (%s::uuid[])",
        [array({copy.holder for copy in offered})],
    )
    lost_before = {Holding(mbid, holder): digest for mbid, holder, digest in rows}

    winners: dict[str, Copy] = {}
    challengers: dict[str, Copy] = {}
    for copy in offered:
        row = stored.get(copy.mbid)
        if row is None or (offer.rewrite and row.digest == copy.digest):
            winners.setdefault(copy.mbid, copy)
        elif row.digest != copy.digest and lost_before.get(Holding(copy.mbid, copy.holder)) != copy.digest:
            challengers.setdefault(copy.mbid, copy)
    if challengers:
        newer = ordering.newer_imports(connection, data_type, offer.import_id, goes_back=offer.goes_back)
        upheld = _upheld(connection, data_type, challengers, newer)
        winners |= {mbid: copy for mbid, copy in challengers.items() if mbid not in upheld}
    written = _write(connection, data_type, list(winners.values()), stored, log)

    digests = {mbid: row.digest for mbid, row in stored.items()} | {
        mbid: copy.digest for mbid, copy in winners.items()
    }
    note_rivals(connection, [copy for copy in offered if copy.digest != digests[copy.mbid]], offer.import_id)
    agreeing = {Holding(copy.mbid, copy.holder) for copy in offered if copy.digest == digests[copy.mbid]}
    _forget_rivals(connection, [each for each in agreeing if each in lost_before or each.mbid in challengers])
    if own_lines := [copy.mbid for copy in offered if copy.holder == copy.mbid]:
        connection.execute(
            f"UPDATE {data_type.table} SET has_line = true WHERE mbid = ANY (%s::uuid[]) AND NOT has_line",
            [array(own_lines)],
        )
    return written


def note_rivals(connection: Connection, losers: Sequence[Copy], import_id: int | None) -> None:
    """With an import, they are offers that `settle_some` will weigh."""
    if not losers:
        return
    rows = [
        (copy.mbid, copy.holder, copy.digest, import_id and msgspec.msgpack.encode(copy)) for copy in losers
    ]
    columns = {"mbid": "uuid", "holder": "uuid", "digest": "bigint", "copy": "text"}
    connection.execute(
        f"""
        INSERT INTO {RIVALS} (mbid, holder, digest, import_id, copy)
        SELECT DISTINCT ON (mbid, holder) mbid, holder, digest, %s::bigint, decode(copy, 'base64')
        FROM ({select_from_json(columns)}) AS loser
        ON CONFLICT (mbid, holder) DO UPDATE
        SET digest = excluded.digest, import_id = excluded.import_id, copy = excluded.copy
        """,
        [import_id, msgspec.json.encode(rows)],
    )


def let_go(connection: Connection, dropped: Collection[Holding]) -> None:
    """These lines no longer hold those entities."""
    if dropped:
        _keep_others_out(connection)
        _forget_rivals(connection, dropped)
        connection.execute(
            f"INSERT INTO {LOOSE} SELECT unnest(%s::uuid[]) ON CONFLICT DO NOTHING",
            [array({each.mbid for each in dropped})],
        )


def delete_unheld(connection: Connection, data_type: DataType, loose: Collection[str]) -> list[str]:
    """Returns those that have gone. The caller sees to their links and relationships."""
    _keep_others_out(connection)
    connection.execute(f"DELETE FROM {LOOSE} WHERE mbid = ANY (%s::uuid[])", [array(loose)])
    rows = connection.execute(
        f"DELETE FROM {data_type.table} AS entity WHERE mbid = ANY (%s::uuid[])"
        f" AND NOT has_line AND NOT {is_on_host(data_type, 'entity.mbid')} RETURNING mbid",
        [array(loose)],
    )
    return [mbid for (mbid,) in rows]


def settle_some(connection: Connection, data_type: DataType) -> bool:
    """Weigh some offers of imports that have ended, the newest first. Returns whether there were any."""
    _keep_others_out(connection)
    rows = connection.execute(
        f"""
        SELECT import_id, copy FROM {RIVALS} WHERE import_id = (
            SELECT max(import_id) FROM {RIVALS}
            WHERE import_id IS NOT NULL
                AND import_id IN (SELECT id FROM {IMPORTS} WHERE completed_at IS NOT NULL)
        ) LIMIT {_OFFERS_A_TRANSACTION}
        """,
        binary=True,
    ).fetchall()
    if not rows:
        return False
    [import_id] = {import_id for import_id, _ in rows}
    offers = [msgspec.msgpack.decode(packed, type=Copy) for _, packed in rows]
    note_rivals(connection, offers, None)
    as_new = ordering.imports_as_new_as(connection, data_type, import_id)
    upheld = _upheld(connection, data_type, {copy.mbid for copy in offers}, as_new)
    winners = {copy.mbid: copy for copy in offers if copy.mbid not in upheld}
    log = Log(import_id)
    _write(connection, data_type, list(winners.values()), _look_up(connection, data_type, winners), log)
    log.note_touched(connection)
    return True


def _keep_others_out(connection: Connection) -> None:
    """One writer at a time decides between copies, from here until its commit."""
    connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [RIVALS])


def _look_up(connection: Connection, data_type: DataType, mbids: Iterable[str]) -> dict[str, _Stored]:
    query = f"SELECT mbid, digest, has_line FROM {data_type.table} WHERE mbid = ANY (%s::uuid[])"
    rows = connection.execute(query, [array(mbids)]).fetchall()
    return {mbid: _Stored(digest, has_line) for mbid, digest, has_line in rows}


def _holdings(data_type: DataType) -> str:
    """For a FROM clause, with the parameter `mbids`. It costs one scan while the host has no index yet."""
    assert data_type.embedding
    table, column = data_type.embedding.table, data_type.embedding.column
    return f"""(
        SELECT {column}, {table.owner_column} FROM {table} WHERE {column} = ANY (%(mbids)s::uuid[])
        UNION SELECT mbid, mbid FROM {data_type.table} WHERE mbid = ANY (%(mbids)s::uuid[]) AND has_line
    ) AS holding (mbid, holder)"""


def _upheld(
    connection: Connection, data_type: DataType, mbids: Iterable[str], imports: Collection[int]
) -> set[str]:
    """Those whose stored copy is in a line that one of these imports has seen."""
    if not imports:
        return set()
    agreeing = connection.execute(
        f"""
        SELECT mbid, holder FROM {_holdings(data_type)}
        WHERE NOT EXISTS (SELECT FROM {RIVALS} WHERE mbid = holding.mbid AND holder = holding.holder)
        """,
        {"mbids": array(mbids)},
    ).fetchall()
    seen = ordering.seen_by(connection, imports, {holder for _, holder in agreeing})
    return {mbid for mbid, holder in agreeing if holder in seen}


def _forget_rivals(connection: Connection, holdings: Collection[Holding]) -> None:
    if not holdings:
        return
    connection.execute(
        f"DELETE FROM {RIVALS} WHERE (mbid, holder) IN (SELECT * FROM unnest(%s::uuid[], %s::uuid[]))",
        [array(each.mbid for each in holdings), array(each.holder for each in holdings)],
    )


def _write(
    connection: Connection, data_type: DataType, winners: list[Copy], stored: dict[str, _Stored], log: Log
) -> Written:
    table = data_type.table_with_catalogue
    new = [copy for copy in winners if copy.mbid not in stored]
    replacing = [copy for copy in winners if copy.mbid in stored]
    written = Written(inserted=[copy.mbid for copy in new])
    if not winners:
        return written
    copy_json_lines(connection, table, [b"".join([copy.row for copy in new])] if new else [])
    if replacing:
        written.updated = _replace(connection, data_type, replacing, stored)

    # The catalogue's first version stored nothing that a copy inside another line lists.
    only_filled_in = {mbid for mbid, row in stored.items() if row.digest is None and not row.has_line}
    wanted_ends = log.wanted_ends(data_type.entity)
    for is_news in (True, False):
        chosen = [copy for copy in winners if (copy.mbid not in only_filled_in) is is_news]
        records = [record_from_lines(copy.mbid, copy.links, copy.relationships) for copy in chosen]
        mbids = [copy.mbid for copy in chosen]
        with_other_links = links.synchronize(connection, data_type, records, mbids).mbids()
        log.touched |= relationships.synchronize(
            connection, data_type, records, mbids, wanted_ends=wanted_ends if is_news else ()
        )
        if is_news:
            log.touched |= {Entity(data_type.entity, mbid) for mbid in with_other_links if mbid in stored}
    log.note(connection, data_type, ChangeKind.ADDED, written.inserted)
    log.note(connection, data_type, ChangeKind.CHANGED, written.updated)
    return written


def _replace(
    connection: Connection, data_type: DataType, winners: list[Copy], stored: dict[str, _Stored]
) -> list[str]:
    """Returns those that have changed for a reader."""
    table = data_type.table_with_catalogue
    earlier = upgrading.before(
        connection, data_type, [copy.mbid for copy in winners if stored[copy.mbid].digest is None]
    )
    assignments = ", ".join(f"{name} = new.{name}" for name in table.columns if name != "mbid")
    connection.execute(
        f"""
        UPDATE {table} AS stored SET {assignments},
            updated_at = CASE WHEN stored.digest <> new.digest THEN now() ELSE updated_at END
        FROM ({select_from_json(table.columns)}) AS new WHERE stored.mbid = new.mbid
        """,
        [b"[%b]" % b",".join([copy.row for copy in winners])],
    )
    changed = [copy for copy in winners if stored[copy.mbid].digest not in (None, copy.digest)]
    if changed:
        connection.execute(
            f"""
            INSERT INTO {RIVALS} (mbid, holder, digest)
            SELECT mbid, holder, digest FROM {_holdings(data_type)}
            JOIN unnest(%(mbids)s::uuid[], %(digests)s::bigint[]) AS replaced (mbid, digest) USING (mbid)
            ON CONFLICT DO NOTHING
            """,
            {
                "mbids": array(copy.mbid for copy in changed),
                "digests": array(str(stored[copy.mbid].digest) for copy in changed),
            },
        )
    connection.execute(
        f"DELETE FROM {RIVALS} WHERE (mbid, digest) IN (SELECT * FROM unnest(%s::uuid[], %s::bigint[]))",
        [array(copy.mbid for copy in winners), array(str(copy.digest) for copy in winners)],
    )
    return [copy.mbid for copy in changed] + upgrading.really_changed(connection, data_type, earlier)
