"""A type's standing: which dump its tables hold, whether they hold all of it, and whether they may be pruned.

One query reads it, and pure functions decide from it. Nothing else works any of this out. Having begun a dump
is not having it: a type has a dump when all of it has been verified and stored, and nothing older has been
written since.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import msgspec
from msgspec import Struct, structs

from db.connection import Connection, one_value
from db.imports import ledger
from db.mirror import Mirror
from db.model.catalogue import CATALOGUE_VERSION
from db.model.data_types import DataType, Part
from db.model.imports import FULL_STATES, OPEN_STATES, Import, ImportState, last_complete
from db.model.tables import DAMAGE, IMPORTS, LINKS, RELATIONSHIPS, RUNS, SCHEMA, TYPES
from db.model.versions import DumpVersion, is_older

UNFINISHED = "its first load has not finished: run that again"
_SHOWN_IMPORTS = 5
# An archive that has been bad so often in a row is left alone for that long, unless it changes.
_MOST_BAD_READS = 2
_BAD_ARCHIVE_SECONDS = 24 * 3600

# Of each kind of import it takes the last few, and all hourly ones that follow the last full dump.
_QUERY = f"""
    WITH recent AS (
        SELECT *, dump_version -> 'is_hourly' IS NOT NULL AS is_hourly,
            (dump_version ->> 'sequence')::bigint AS sequence
        FROM {IMPORTS} WHERE data_type = %(type)s ORDER BY id DESC LIMIT 2000
    ), ranked AS (
        SELECT *, row_number() OVER (
            PARTITION BY is_hourly, state, key IS NULL, has_catalogue, last_write > 0 ORDER BY id DESC
        ) AS place
        FROM recent
    ), last_dump AS (
        SELECT sequence FROM recent WHERE NOT is_hourly AND sequence IS NOT NULL AND shortfall = 0
            AND state <> '{ImportState.UPDATE}'
        ORDER BY id DESC LIMIT 1
    )
    SELECT jsonb_strip_nulls(jsonb_build_object(
        'now', extract(epoch FROM now()),
        'imports', (
            SELECT jsonb_agg({ledger.AS_JSON} ORDER BY id DESC) FROM ranked AS import
            WHERE place <= 10 OR (is_hourly AND sequence > (TABLE last_dump))
        ),
        'damaged_tables', (SELECT jsonb_agg(DISTINCT table_name) FROM {DAMAGE} WHERE data_type = %(type)s),
        'damaged_after', (SELECT max(after_import) FROM {DAMAGE} WHERE data_type = %(type)s),
        'has_runs', EXISTS (SELECT FROM {RUNS} WHERE data_type = %(type)s),
        'newest_dump', newest_dump,
        'mirror', mirror, 'why_overdue', {SCHEMA}.ingest_why_overdue(checked),
        'filled', filled, 'unfinished', unfinished
    ))::text
    FROM (SELECT) AS one LEFT JOIN {TYPES} ON data_type = %(type)s
"""


class Cure(Enum):
    READ_DUMP = auto()
    RETRY_REFUSED = auto()
    APPLY_HOURLY = auto()
    FETCH_HOURLY = auto()
    FINISH = auto()
    OTHER_ARCHIVE = auto()  # reading the same one again would not help


@dataclass(frozen=True)
class Gap:
    """One way in which a type is behind."""

    reason: str
    cure: Cure
    entry: Import | None = None  # whose records are to be retried, or whose hourly dump is to be applied

    @property
    def packet(self) -> int:
        assert self.entry and self.entry.dump_version and self.entry.dump_version.sequence is not None
        return self.entry.dump_version.sequence


class _Facts(Struct):
    now: float = 0.0
    imports: list[Import] = []
    damaged_tables: set[str] = set()
    newest_dump: DumpVersion | None = None
    mirror: Mirror | None = None
    why_overdue: str | None = None
    filled: Part | None = None
    unfinished: int | None = None
    has_runs: bool = False
    damaged_after: int = 0  # that import had begun


class Standing:
    """For a reader who wants the catalogue, or one who does not."""

    def __init__(
        self, data_type: DataType, facts: _Facts, host: Standing | None, *, with_catalogue: bool
    ) -> None:
        self.data_type = data_type
        self.newest_dump = facts.newest_dump  # the newest full one of which it has had any record
        self.mirror = facts.mirror
        self.why_overdue = facts.why_overdue
        self.unfinished = facts.unfinished  # the id of the import whose load has yet to finish its tables
        self._filled = facts.filled
        self._has_runs = facts.has_runs
        self._damaged_after = facts.damaged_after
        self._now = facts.now
        self._imports = [each for each in facts.imports if each.state is not ImportState.UNOPENED]
        self._host = host  # of the type that this one's entities can also be embedded in
        self._with_catalogue = with_catalogue
        own_tables = [LINKS, RELATIONSHIPS, *data_type.tables(with_catalogue=with_catalogue)]
        self.table_names = [table.name for table in own_tables]
        self.damaged_tables = sorted(facts.damaged_tables.intersection(self.table_names))

    @property
    def recent(self) -> list[Import]:
        """The latest imports, newest first. The one that decides about pruning is always among them."""
        latest = [each for each in self._imports if not self._was_tried_again(each)][:_SHOWN_IMPORTS]
        deciding = self.last_full
        shown = [*latest, deciding] if deciding and deciding not in latest else latest
        return [structs.replace(each, checkpoint=None) if each.checkpoint else each for each in shown]

    def _was_tried_again(self, entry: Import) -> bool:
        later = (each for each in self._imports if each.id > entry.id)
        is_vain = not (entry.completed_at or entry.is_from_pipeline)
        return is_vain and any(each.version == entry.version and not each.is_from_pipeline for each in later)

    @property
    def full_imports(self) -> list[Import]:
        return [each for each in self._imports if each.state in FULL_STATES]

    @property
    def is_filled(self) -> bool:
        """Whether its first full import has ended."""
        return self._filled is Part.CATALOGUE or (self._filled is Part.CORE and not self._with_catalogue)

    @property
    def is_half_filled(self) -> bool:
        """Its first load has stopped midway, so indexes would only slow the rest down."""
        return not (self.is_filled or (self.last_load and self.last_load.completed_at))

    @property
    def last_load(self) -> Import | None:
        return next((each for each in self._imports if not each.is_from_pipeline), None)

    @property
    def stopped(self) -> Import | None:
        """The import that a load can go on with."""
        entry = next((each for each in self._imports if not each.is_hourly), None)
        if not (entry and entry.checkpoint and entry.state in (ImportState.RUNNING, ImportState.FAILED)):
            return None
        is_damaged = self.damaged_tables and self._damaged_after >= entry.id
        return None if is_damaged or self._why_undone(entry) else entry

    # Which dump it has.

    @property
    def last_read(self) -> Import | None:
        """The last import that read a full dump to its end, verified it, and lost nothing."""
        for entry in self.full_imports:
            is_enough = entry.has_catalogue or not self._with_catalogue
            if entry.is_of_full_dump and entry.shortfall == 0 and is_enough and _is_verified(entry):
                return entry
        return None

    @property
    def dump(self) -> DumpVersion | None:
        """The last full dump that came to its end, or a newer hourly one. `gaps` says what it lacks."""
        ended = [each for each in self._imports if each.shortfall is not None and each.dump_version]
        full = next((each for each in ended if each.state in FULL_STATES), None)
        hourly = [each for each in ended if each.is_hourly and not any(self._undoing(each))]
        return _newest(each.dump_version for each in [*filter(None, [full]), *hourly])

    @property
    def as_of(self) -> float | None:
        """Up to when it has MusicBrainz's changes. Hourly dumps without its archive count too."""
        own = self.mirror or Mirror()
        version = self.dump or own.latest
        made_at = version and version.made_at
        return max(made_at.timestamp(), own.carried_at or 0) if made_at else own.carried_at

    def may_do_without_full_dump(self, own: Mirror) -> bool:
        """Whether hourly dumps may carry it further, as --full-every allows."""
        full = self.last_read
        made_at = full and full.dump_version and full.dump_version.made_at
        if not made_at or self.last_packet_included is None or own.missed - own.awaited.keys():
            return False
        is_carried = self._now - (self.as_of or 0) < own.max_age_days * 86400
        is_sound = all(gap.cure is not Cure.READ_DUMP for gap in self.gaps())
        return is_carried and is_sound and self._now - made_at.timestamp() < own.full_every_days * 86400

    @property
    def last_packet_included(self) -> int | None:
        """Hourly dumps follow on from this one. None until a full dump has said."""
        if not self.last_read:
            return None
        for entry in self.full_imports:
            if entry.id <= self.last_read.id and entry.is_of_full_dump and entry.shortfall == 0:
                assert entry.dump_version
                if entry.dump_version.sequence is not None:
                    return entry.dump_version.sequence
        return None

    # What it lacks, and what is to be done next.

    def gaps(self, latest: DumpVersion | None = None) -> list[Gap]:
        """Empty if it is up to date. `latest` is the newest full dump that is known to exist."""
        found = list(self._full_dump_gaps(latest))
        full = self.last_read
        if full and full.is_unchecked and not found:
            found.append(Gap(f"{full.title} was of plain lines, which may be a sample", Cure.READ_DUMP))
        for entry in self._hourly_imports():
            if cause := self._why_apply_again(entry):
                found.append(Gap(f"{entry.version} must be applied again: {cause}", Cure.APPLY_HOURLY, entry))
            else:
                found += _refusal_gaps(entry, Cure.APPLY_HOURLY)
        for packet in sorted(self.mirror.missed) if self.mirror else ():
            if not is_older(version := DumpVersion(packet, is_hourly=True), self.newest_dump):
                found.append(Gap(f"{version} could not be applied", Cure.FETCH_HOURLY))
        if self.unfinished:
            found.append(Gap("its last load has not finished its tables", Cure.FINISH))
        return found

    @property
    def why_behind(self) -> str | None:
        """For the operator. While an import runs, and between a pipeline's dumps, a gap is no news."""
        if self._imports and self._imports[0].state in (*OPEN_STATES, ImportState.COUNTING):
            return None
        if self.mirror and (self._imports or self.mirror.latest):
            return next((gap.reason for gap in self.gaps(self.mirror.latest)), None)
        return self._why_older(self.last_read) if self.last_read else None

    @property
    def needs_rewrite(self) -> bool:
        """Hashes say nothing of rows that are gone from the other tables, or of a rewrite cut short."""
        last_start = next((each for each in self._imports if each.starts_over and not each.is_hourly), None)
        is_half_done = last_start is not None and not last_start.completed_at
        shown_by_hashes = set() if self.data_type.embedding else {self.data_type.table.name}
        return is_half_done or bool(set(self.damaged_tables) - shown_by_hashes)

    def loaded_from(self, source: str, version: DumpVersion | None) -> Import | None:
        """The import that read these very files, if reading them again would change nothing."""
        entry = next((each for each in self._imports if each.source == source), None)
        if not entry or entry.state not in (*FULL_STATES, ImportState.UPDATE):
            return None
        if entry.extra_copies or entry.dead_lettered or self.damaged_tables or self._why_undone(entry):
            return None
        own = entry.dump_version
        if own and own.started_at and is_older(own, version):
            return None  # the same content, as a later dump
        for later in self._imports:
            if later.id > entry.id and later.state in FULL_STATES and not is_older(own, later.dump_version):
                return None  # which would go on deciding what is pruned
        return entry

    def why_not_read_again(self, fingerprint: str) -> str | None:
        """For an archive that has turned out bad, and still looks the same."""
        tries = [each for each in self._imports if not (each.is_from_pipeline or each.is_hourly)][
            :_MOST_BAD_READS
        ]
        bad = [each for each in tries if each.state is ImportState.FAILED and each.source == fingerprint]
        if len(bad) == _MOST_BAD_READS and self._now - bad[0].started_at < _BAD_ARCHIVE_SECONDS:
            return bad[0].reason
        return None

    def _full_dump_gaps(self, latest: DumpVersion | None) -> Iterator[Gap]:
        entry = self.last_read
        if entry is None:
            yield Gap(self._with_last_failure("it has not had a full dump yet"), Cure.READ_DUMP)
            return
        reason = self._why_older(entry)
        if not reason and is_older(entry.dump_version, latest):
            reason = self._with_last_failure(f"it has {entry.version}, and {latest} is out")
        if not reason and self.damaged_tables:
            reason = f"another program has deleted or overwritten rows of {', '.join(self.damaged_tables)}"
        if reason := reason or self._why_undone(entry) or self._why_too_little(entry):
            yield Gap(reason, Cure.READ_DUMP)
        else:
            yield from _refusal_gaps(entry, Cure.READ_DUMP)

    def _hourly_imports(self) -> list[Import]:
        """The last try at each hourly dump that follows the full one, oldest first."""
        included, newest = self.last_packet_included, self.newest_dump
        by_packet: dict[int, Import] = {}
        for entry in self._imports:
            if entry.is_hourly and entry.state is not ImportState.OUTDATED:
                assert entry.dump_version and entry.dump_version.sequence is not None
                if not is_older(entry.dump_version, newest):
                    by_packet.setdefault(entry.dump_version.sequence, entry)
        return [] if included is None else [by_packet[each] for each in sorted(by_packet) if each > included]

    def _why_apply_again(self, hourly: Import) -> str | None:
        if not hourly.completed_at:
            return "it was not read to its end"
        return self._why_too_little(hourly) or self._why_undone(hourly)

    def _why_too_little(self, entry: Import) -> str | None:
        if not self._with_catalogue or entry.catalogue_version == CATALOGUE_VERSION:
            return None
        return (
            "an earlier release stored less of it"
            if entry.has_catalogue
            else "it was stored without the catalogue"
        )

    def _why_older(self, entry: Import) -> str | None:
        newest = self.newest_dump
        if is_older(entry.dump_version, newest):
            return f"the last full dump that it got was {entry.version}, and it has had records of {newest}"
        return None

    def _why_undone(self, entry: Import) -> str | None:
        for later in self._undoing(entry):
            if later.state is ImportState.FAILED:
                return f"{later.title} failed after it had begun to write: {later.reason}"
            if later.starts_over and later.id > entry.id:
                return f"{later.title} has started over since"
            kind = "an older dump" if later.dump_version and _is_verified(later) else "records of unknown age"
            return f"{later.title} has written {kind} over {entry.version or entry.title}"
        return None

    def _undoing(self, entry: Import) -> Iterator[Import]:
        return (each for each in self._imports if each.id != entry.id and _may_have_undone(each, entry))

    def _with_last_failure(self, reason: str) -> str:
        last = next((each for each in self._imports if not each.is_hourly), None)
        return f"{reason}; {last.title} failed" if last and last.state is ImportState.FAILED else reason

    # Whether it may be pruned.

    @property
    def last_full(self) -> Import | None:
        """The import that decides. One that is counted again keeps its place, so no earlier one returns."""
        for entry in self._imports:
            if entry.state in FULL_STATES or (
                entry.state is ImportState.COUNTING and entry.shortfall is not None
            ):
                return entry
        return None

    @property
    def why_not_prune(self) -> str | None:
        """None if what `last_full` lacked may be removed."""
        entry = self.last_full
        if entry is None:
            latest = last_complete(self._imports)
            detail = f"; the last was {latest.title}, and {latest.reason}" if latest else ""
            return f"no import has completed a whole dump yet{detail}"
        if entry.state is not ImportState.WHOLE:
            return f"the last full dump was {entry.title}, and {entry.reason}: import a whole dump again"
        if self._has_runs:
            return UNFINISHED
        return self._why_age_is_doubtful(entry) or self._why_host_is_behind(entry)

    @property
    def vanished(self) -> int | None:
        """How many entities pruning would remove. None if it is refused."""
        return self.last_full.vanished if self.last_full and not self.why_not_prune else None

    @property
    def awaits_pruning(self) -> Import | None:
        """The whole import that has left something to prune. `why_not_prune` may still stand in the way."""
        entry = self.last_full
        if not entry or entry.state is not ImportState.WHOLE or entry.is_pruned:
            return None
        # An embedded entity can have a line to drop although it has not vanished.
        may_have_lines_to_drop = self.data_type.embedding is not None and not entry.is_first
        return entry if entry.vanished or may_have_lines_to_drop else None

    @property
    def awaits_holders(self) -> bool:
        """For an embedded type: whether lines are still to come to which its entities may have moved."""
        assert self._host
        return self._lags(self._host) or self._host._lags(self)

    def _lags(self, other: Standing) -> bool:
        loads = [each for each in self._imports if each.has_catalogue]
        last_tries = loads[:1] + [each for each in loads if not each.is_hourly][:1]
        is_half_read = any(
            not each.completed_at and not is_older(each.dump_version, other.newest_dump)
            for each in last_tries
        )
        read = self.last_read
        lacks_dump = self.mirror is not None and (not read or is_older(read.dump_version, other.newest_dump))
        return self._has_runs or is_half_read or lacks_dump

    def _why_age_is_doubtful(self, entry: Import) -> str | None:
        """The pipeline names its dump hours after its end, and a newer one may have overtaken its queue."""
        newest = self.newest_dump
        if not entry.is_from_pipeline or not newest:
            return None
        if entry.dump_version:
            reason = f"{entry.title} is older than {newest}: import that one again"
            return reason if entry.dump_version.is_older_than(newest) else None
        if any(each.is_of_full_dump and not each.is_from_pipeline for each in self._imports):
            return f"{entry.title} may be older than {newest}: wait for its `extraction_complete`"
        return None

    def _why_host_is_behind(self, entry: Import) -> str | None:
        """An entity that has lost its own line may have moved into one of its host's."""
        host = self._host
        if not host or not (host.mirror or any(each.has_catalogue for each in host._imports)):
            return None
        if entry.dump_version:
            reason = next((gap.reason for gap in host._full_dump_gaps(entry.dump_version)), None)
        else:
            is_sound = not host.why_not_prune and host._imports[0] == host.last_full
            reason = None if is_sound else "their last import was not a whole dump"
        return reason and f"they may have moved into {host.data_type.name}, which are behind: {reason}"


def read(connection: Connection, data_type: DataType, *, with_catalogue: bool = False) -> Standing:
    facts = msgspec.json.decode(one_value(connection, _QUERY, {"type": data_type.name}), type=_Facts)
    host = read(connection, data_type.embedding.host, with_catalogue=True) if data_type.embedding else None
    return Standing(data_type, facts, host, with_catalogue=with_catalogue)


def of_empty_database(data_type: DataType) -> Standing:
    return Standing(data_type, _Facts(), None, with_catalogue=False)


def _may_have_undone(other: Import, entry: Import) -> bool:
    """Whether `other` may have put something older in the place of what `entry` wrote.

    A full dump that starts over later always has. Any other must have changed a row since `entry` began:

        `other` is                it undoes a full dump        it undoes an hourly dump
        of unknown age            yes                          yes
        hourly                    only if it went back         only if it went back
        an older full dump        yes                          only if it is the pipeline's
        as new, or newer          only if it is unverified     only if it is unverified
    """
    if other.starts_over and other.id > entry.id and not other.is_hourly:
        return True
    if other.last_write <= entry.began_after:
        return False
    theirs, ours = other.dump_version, entry.dump_version
    if theirs is None or ours is None:
        return True
    if theirs.is_hourly:
        return other.starts_over and theirs.is_older_than(ours)
    is_verified = _is_verified(other)
    if not ours.is_hourly:
        return theirs.is_older_than(ours) or not is_verified
    if ours.is_older_than(theirs):
        return not is_verified
    return other.is_from_pipeline  # any other is kept off the records that a newer hourly dump has brought


def _is_verified(entry: Import) -> bool:
    """Whether it is surely all of the dump that it names. The pipeline's can be parts of two."""
    if not entry.is_from_pipeline:
        return entry.completed_at is not None
    return entry.state is ImportState.WHOLE and not entry.extra_copies


def _refusal_gaps(entry: Import, cure_by_reading: Cure) -> Iterator[Gap]:
    refused = entry.dead_lettered - entry.unreadable
    if refused > 0:
        cure = Cure.RETRY_REFUSED if entry.kept else cure_by_reading
        yield Gap(f"{refused:,} of the records of {entry.version} were refused", cure, entry)
    if entry.unreadable:
        yield Gap(
            f"{entry.unreadable:,} of the lines of {entry.version} cannot be read", Cure.OTHER_ARCHIVE, entry
        )


def _newest(versions: Iterable[DumpVersion | None]) -> DumpVersion | None:
    newest = None
    for version in filter(None, versions):
        if newest is None or newest.is_older_than(version):
            newest = version
    return newest
