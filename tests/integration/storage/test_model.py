"""The tables are a function of the latest record of each MBID, by whatever route the records came."""

from dataclasses import dataclass
from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from db.errors import Replaced
from db.model.envelopes import Position, Scope
from tests.support.messages import file_complete, link, mbid, record, relation
from tests.support.model import Model
from tests.support.storage import Storage, origin

TABLES = "SELECT string_agg('DELETE FROM musicbrainz.' || tablename, ';') FROM pg_tables"
TABLES += " WHERE schemaname = 'musicbrainz' AND tablename NOT LIKE '%migrations'"


def some_records(numbers):
    """Few values, so that the two ends of a relation often agree, and often nearly do."""
    relations = st.builds(
        relation,
        numbers,
        st.sampled_from(["artist", "artist", "release", "release_group", "recording"]),
        st.sampled_from(["forward", "backward"]),
        attributes=st.sampled_from([None, [], ["guitar"]]),
        ended=st.sampled_from([None, False, True]),
    )
    links = st.builds(link, st.sampled_from(["x", "y\\", ""]), ended=st.sampled_from([None, None, True]))
    return st.builds(
        record,
        numbers,
        name=st.sampled_from(["a", "\\N\t\"é'\n"]),
        relations=st.none() | st.lists(relations, max_size=6),
        external_links=st.lists(links, max_size=3),
    )


def start_over(site, connection):
    site.model = Model()
    connection.execute(connection.execute(TABLES).fetchone()[0])


KINDS = st.sampled_from(["artists", "artists", "releases", "release-groups"])
BATCHES = st.lists(some_records(st.integers(1, 2)), min_size=1, max_size=4)


@settings(max_examples=100)
@given(history=st.lists(st.tuples(KINDS, BATCHES, st.booleans()), max_size=10))
def test_any_history_gives_the_models_tables_after_each_batch(storage, history):
    site = storage.site
    with site.connect() as connection:
        start_over(site, connection)
        for kind in {kind for kind, _, _ in history}:
            storage.take_over(kind)
        for kind, batch, comes_again in history:
            counts = storage.write(kind, batch)
            assert counts.stored == len(batch)
            if comes_again:
                assert storage.write(kind, batch, redelivered=True).unchanged == len(batch)
            assert not site.model.differences(connection)


KIND = "artists"
NUMBERS = st.integers(1, 5)
MARKED = "refused while the user's constraint is there"


@dataclass
class Letter:
    message: dict
    position: Position
    arrival: int  # the model's clock


class Imports(RuleBasedStateMachine):
    """MusicBrainz changes, and its dumps reach the tables whole, in part, twice, late, or not at all."""

    def __init__(self, writers, connection):
        super().__init__()
        self.storage, self.other = writers
        self.site, self.connection = self.storage.site, connection
        start_over(self.site, connection)
        self.storage.take_over(KIND)
        self.world = {number: record(number) for number in range(1, 6)}
        self.snapshots = []  # the world at each sequence number, from 1
        self.keys = count()
        self.clock = 0
        self.newest_full = 0
        self.hourly = {}  # by MBID, the newest hourly dump that brought it
        self.last_arrival = {}  # by MBID
        self.last_full = None  # when it began, and whether it was whole
        self.last_full_is_named = False  # or else it may be older than any that was
        self.letters = []
        self.last_batch = None

    @rule(
        changed=st.lists(some_records(NUMBERS), max_size=3),
        removed=st.sets(NUMBERS, max_size=1),
        marks=st.booleans(),
    )
    def musicbrainz_changes(self, changed, removed, marks):
        if marks and changed:
            changed[0]["name"] = MARKED
        self.world |= {int(each["id"][-1]): each for each in changed}
        self.world = {
            number: each for number, each in self.world.items() if number not in removed
        } or self.world
        self.snapshots.append(list(self.world.values()))

    @precondition(lambda self: self.snapshots)
    @rule(
        data=st.data(),
        lost=st.sampled_from([0, 0, 1]),
        is_resent=st.booleans(),
        ends=st.sampled_from([True, True, False]),
    )
    def full_dump(self, data, lost, is_resent, ends):
        sequence = data.draw(st.integers(max(len(self.snapshots) - 2, 1), len(self.snapshots)))
        messages, began = self.snapshots[sequence - 1], self.clock
        headers = origin(f"k{next(self.keys)}", sequence=sequence, scope=Scope.WHOLE)
        is_outdated = sequence < self.newest_full
        arrived = messages[lost:]
        if arrived or ends:
            self.newest_full = max(self.newest_full, sequence)

        def wins(message):
            return not is_outdated and not self.is_overtaken(message, sequence)

        self.deliver(arrived, headers, wins, is_seen=not is_outdated)
        if is_resent:
            self.deliver(arrived[-1:], headers | {"x-resent": True}, wins, is_seen=not is_outdated)
        if ends:
            self.end(len(messages), headers)
            if not is_outdated:
                self.last_full, self.last_full_is_named = (began, not lost), True
                if not lost:
                    self.hourly = {key: newest for key, newest in self.hourly.items() if newest > sequence}

    @precondition(lambda self: self.snapshots)
    @rule(data=st.data(), numbers=st.sets(NUMBERS, min_size=1, max_size=2))
    def hourly_dump(self, data, numbers):
        sequence = data.draw(st.integers(max(len(self.snapshots) - 2, 1), len(self.snapshots)))
        messages = [each for each in self.snapshots[sequence - 1] if int(each["id"][-1]) in numbers]
        headers, is_outdated = (
            origin(f"k{next(self.keys)}", f"json-dump-{sequence}"),
            sequence <= self.newest_full,
        )
        winners = [each for each in messages if not is_outdated and not self.is_overtaken(each, sequence)]
        self.deliver(messages, headers, winners.__contains__, is_seen=not is_outdated)
        self.hourly |= {each["id"]: sequence for each in winners}
        self.end(len(messages), headers)

    @rule(lost=st.sampled_from([0, 0, 1]), starts_over=st.booleans())
    def pipeline_dump(self, lost, starts_over):
        messages, began = list(self.world.values()), self.clock
        if starts_over and len(messages) > 2:
            self.deliver(messages[:1], None)
        self.deliver(messages[: len(messages) - lost], None)
        is_full = 2 * len(messages) >= len(self.site.model.latest[KIND])
        self.end(len(messages), None)
        if is_full:
            self.last_full, self.last_full_is_named = (began, not lost), False

    @rule(messages=st.lists(some_records(NUMBERS), min_size=1, max_size=2, unique_by=lambda each: each["id"]))
    def update(self, messages):
        headers = origin(f"k{next(self.keys)}", scope=Scope.UPDATE)
        self.deliver(messages, headers)
        self.end(len(messages), headers)

    @rule(number=NUMBERS)
    def update_that_cannot_be_decoded(self, number):
        headers = origin(f"k{next(self.keys)}", scope=Scope.UPDATE)
        assert self.storage.write(KIND, [record(number, area=5)], headers=headers, wins=False).dead_lettered
        self.clock += 1
        self.last_arrival[mbid(number)] = self.clock
        self.end(1, headers)

    @precondition(lambda self: self.letters)
    @rule(data=st.data())
    def replay(self, data):
        letter = self.letters.pop(data.draw(st.integers(0, len(self.letters) - 1)))
        key = letter.message["id"]
        is_newest = self.last_arrival[key] == letter.arrival
        applies = is_newest and not (self.last_full and self.last_full[0] >= letter.arrival)
        self.connection.execute("ALTER TABLE musicbrainz.artists DROP CONSTRAINT unmarked")
        try:
            counts = self.storage.replay(KIND, letter.message, letter.position)
        finally:
            add_constraint(self.connection)
        assert counts.outdated == (not applies)
        if applies:
            self.site.model.receive(KIND, [letter.message])
        self.last_batch = None

    @rule()
    def take_over(self):
        """The last batch was not acknowledged, and its writer comes back to life."""
        self.storage, self.other = self.other, self.storage
        self.storage.take_over(KIND)
        if self.last_batch:
            self.last_batch()
        try:
            self.other.write(KIND, [record(1, name="from the past")], wins=False)
        except Replaced:
            return
        raise AssertionError("a replaced writer has committed")

    @rule()
    def prune(self):
        latest, vanished = self.site.model.latest[KIND], []
        if self.last_full and self.last_full[1] and (self.last_full_is_named or not self.newest_full):
            vanished = [
                k for k in latest if self.last_arrival[k] <= self.last_full[0] and k not in self.hourly
            ]
        assert self.storage.prune(KIND).removed == len(vanished)
        for key in vanished:
            del latest[key]

    @invariant()
    def tables_are_exact(self):
        assert not self.site.model.differences(self.connection)

    def is_overtaken(self, message, sequence):
        return self.hourly.get(message["id"], 0) > sequence and message["id"] in self.site.model.latest[KIND]

    def deliver(self, messages, headers, wins=lambda _: True, *, is_seen=True, redelivered=False):
        if not messages:
            return
        self.storage.write(KIND, messages, headers=headers, redelivered=redelivered, wins=False)
        self.clock += 1
        for message, envelope in zip(messages, self.storage.batch, strict=True):
            if is_seen:
                self.last_arrival[message["id"]] = self.clock
            is_stored = self.site.model.latest[KIND].get(message["id"]) == message
            assert bool(envelope.refusal) == (wins(message) and message["name"] == MARKED and not is_stored)
            if envelope.refusal:
                self.letters.append(Letter(message, self.storage.position, self.clock))
            elif wins(message):
                self.site.model.receive(KIND, [message])
        self.last_batch = lambda: self.deliver(messages, headers, wins, is_seen=is_seen, redelivered=True)

    def end(self, total, headers):
        self.storage.mark(KIND, marker := file_complete(total), headers=headers)
        self.last_batch = lambda: self.storage.mark(KIND, marker, headers=headers, redelivered=True)


def add_constraint(connection):
    quoted = MARKED.replace("'", "''")
    connection.execute(
        f"ALTER TABLE musicbrainz.artists ADD CONSTRAINT unmarked CHECK (name <> '{quoted}') NOT VALID"
    )


def test_any_run_of_dumps_losses_replays_takeovers_and_pruning_gives_the_models_tables(storage):
    writers = (storage, Storage(storage.site))
    with storage.site.connect() as connection:
        add_constraint(connection)
        for writer in writers:
            writer.take_over(KIND)
        run_state_machine_as_test(
            lambda: Imports(writers, connection), settings=settings(max_examples=40, stateful_step_count=25)
        )
