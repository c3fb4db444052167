"""When to write, disconnect and restart, and what health is: all without a clock."""

import pytest

from db.model.imports import Import, ImportState
from procs.consumer.session import should_disconnect
from procs.consumer.subscription import BATCH_BYTES, DeliveryReader, Inbox, identify
from procs.parent.child import restart_delay
from procs.parent.observation import ConsumerProcess, Observation, Pace
from procs.parent.status import describe, overall, remarks
from procs.runtime.board import Declared, Dependency, Report, State, Tally
from tests.support.messages import encode, file_complete, record, records

DATABASE = Dependency.DATABASE


def inbox_with(messages, at=100.0, is_redelivered=False):
    inbox = Inbox(batch_size=3, flush_interval=2)
    for message in messages:
        identify(delivery := DeliveryReader().read(0, is_redelivered, None, encode(message)))
        delivery.received_at = at
        inbox.add(delivery)
    return inbox


@pytest.mark.parametrize(
    ("messages", "window_full", "due_in"),
    [
        ([], True, None),
        (records(2), False, 1.5),
        (records(2), True, 0),
        (records(3), False, 0),
        ([record(1, padding="x" * BATCH_BYTES)], False, 0),
        ([record(1), file_complete(1)], False, 0),
    ],
)
def test_when_a_batch_is_due(messages, window_full, due_in):
    assert inbox_with(messages).seconds_until_due(100.5, no_more_coming=window_full) == due_in


def test_a_marker_is_a_batch_of_its_own_in_its_place():
    inbox = inbox_with([*records(4), file_complete(4), record(5)])
    assert [(len(batch := inbox.take()), bool(batch[0].marker)) for _ in range(4)] == [
        *((3, False), (1, False), (1, True), (1, False))
    ]


def test_redelivered_messages_are_one_batch_once_they_have_stopped_coming():
    inbox = inbox_with(records(10), is_redelivered=True)
    assert inbox.seconds_until_due(100.05, no_more_coming=False) == pytest.approx(0.05)
    assert len(inbox.take()) == 10


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"complete": False}, False),
        ({"in_flight": 1}, False),
        ({"quiet_for": 9}, False),
        ({"delay": 0}, False),
    ],
)
def test_when_to_disconnect(change, expected):
    assert (
        should_disconnect(**{"complete": True, "in_flight": 0, "quiet_for": 10, "delay": 10} | change)
        is expected
    )


def test_restarts_back_off_up_to_a_limit():
    assert restart_delay(0) < 0.1 < restart_delay(10) < restart_delay(20) < restart_delay(10**6) == 30


def status(*, rate=1000, work_waits=True, seen=(), **report):
    pace = Pace(0)
    for second in range(1, 131):
        pace.add(second, second * rate, work_waits=work_waits)
    report = {"state": State.WORKING, "subscribed": True, "queued": 90, "queued_at": 130} | report
    process = {"heartbeat_age": 0, "heartbeat_timeout": 60, "pid": 1} | dict(seen)
    failures = process.pop("probe_failures", {})
    return describe(
        Observation("labels", Report(**report), pace, 130, 1000, ConsumerProcess(**process), failures)
    )


@pytest.mark.parametrize(
    ("situation", "state", "health"),
    [
        ({}, "working", "healthy"),
        ({"rate": 0}, "stalled", "unhealthy"),
        ({"rate": 5}, "slow", "healthy"),
        ({"rate": 0, "work_waits": False, "state": State.IDLE}, "idle", "healthy"),
        ({"state": State.STANDBY, "subscribed": False}, "standby", "healthy"),
        ({"seen": {"heartbeat_age": 61}}, "stuck", "unhealthy"),
        ({"seen": {"fruitless_deaths": 2}}, "crashing", "unhealthy"),
        ({"waiting_for": {DATABASE: "down"}}, "waiting", "unhealthy"),
        ({"database_busy_since": 115, "in_flight": 1}, "slow", "healthy"),
        (
            {"database_busy_since": 125, "seen": {"probe_failures": {DATABASE: "frozen"}}},
            "waiting",
            "unhealthy",
        ),
        (
            {"state": State.DISCONNECTED, "seen": {"probe_failures": {DATABASE: "down"}}},
            "waiting",
            "unhealthy",
        ),
        ({"state": State.STARTING, "subscribed": False}, "starting", "starting"),
        ({"state": State.MIGRATING, "waiting_for": {DATABASE: "locked"}}, "migrating", "starting"),
        ({"seen": {"pid": None}}, "restarting", "unhealthy"),
        ({"seen": {"pid": None, "wanted": False}}, "stopped", "healthy"),
        ({"seen": {"wanted": False, "refreshed": Declared(1, ["wrong"], False)}}, "stopped", "unhealthy"),
        (
            {"declared": Declared(1, ["old"], False), "seen": {"refreshed": Declared(2, [], True)}},
            "working",
            "healthy",
        ),
    ],
)
def test_states_and_health(situation, state, health):
    assert (status(**situation).state, overall([status(**situation), status()])) == (state, health)


def test_the_backlog_includes_what_is_in_hand_and_is_unknown_when_stale():
    assert status(in_flight=10).backlog == 100
    stale = status(queued_at=100)
    assert (stale.backlog, stale.eta_seconds, stale.progress) == (None, None, None)


def running(handled, expected=None):
    return Import(2, ImportState.RUNNING, inserted=handled, expected=expected)


def ended(state=ImportState.WHOLE, expected=4000, **fields):
    return Import(1, state, completed_at=1, expected=expected, **fields)


@pytest.mark.parametrize(
    ("imports", "queued", "rate", "outlook"),
    [
        ([running(1000, 4000)], 90, 1000, ("25 %", 0.25, 3)),
        ([running(1000), ended()], 90, 1000, ("25 %", 0.25, 3)),
        ([running(1000)], 90, 1000, ("under way", None, None)),
        ([running(11), ended()], 0, 0, ("not ended", None, None)),
        ([running(11), ended()], 0, 1, ("under way", None, None)),
        ([running(1000, 4000)], 0, 0, ("25 %, not ended", 0.25, None)),
        ([ended()], 0, 0, ("100 %", 1, 0)),
        ([ended()], 125, 0, ("messages wait", None, None)),
        ([ended(ImportState.SHORT, 218, shortfall=213)], 0, 0, ("2 %, the rest lost", 0.0229, 0)),
        ([ended(ImportState.UPDATE)], 0, 0, ("update done", None, 0)),
        (None, 0, 0, ("unknown", None, None)),
    ],
)
def test_progress_and_time_left_are_given_only_where_they_mean_something(imports, queued, rate, outlook):
    seen = status(tally=Tally(imports=imports), queued=queued, rate=rate, work_waits=False)
    assert (seen.progress_text, seen.progress, seen.eta_seconds) == outlook


def test_what_holds_for_several_types_is_remarked_once_with_the_next_step():
    down = status(waiting_for={DATABASE: "PostgreSQL: down"})
    [remark] = remarks({"artists": down, "labels": down, "releases": status()})
    assert (remark.types, remark.tone) == (["artists", "labels"], "bad")
    assert remark.text.startswith("PostgreSQL: down. Nothing is lost")
