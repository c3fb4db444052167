"""When to write, disconnect and restart, and what health is: all without a clock."""

import pytest

from db.imports import Import
from procs.board import Report, Tally
from procs.broker.topology import Declared
from procs.consumer.consumer import should_disconnect
from procs.consumer.inbox import BATCH_BYTES, Inbox, identify, read_delivery
from procs.parent.child import restart_delay
from procs.parent.pace import Pace
from procs.parent.status import Observation, describe, overall
from tests.support.messages import encode, file_complete, record, records


def inbox_with(messages, at=100.0):
    inbox = Inbox(batch_size=3, flush_interval=2)
    for message in messages:
        identify(delivery := read_delivery(0, False, None, encode(message), at))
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


def status(*, rate=1000, work_waits=True, pid=1, wanted=True, refreshed=None, **report):
    pace = Pace(0)
    for second in range(1, 131):
        pace.add(second, second * rate, work_waits=work_waits)
    report = {
        "heartbeat": 130,
        "state": "working",
        "subscribed": True,
        "queued": 90,
        "queued_at": 130,
    } | report
    seen = Observation(
        Report(**report), pace, 130, heartbeat_timeout=60, pid=pid, wanted=wanted, refreshed=refreshed
    )
    return describe(seen)


@pytest.mark.parametrize(
    ("seen", "state", "health"),
    [
        ({}, "working", "healthy"),
        ({"rate": 0}, "stalled", "unhealthy"),
        ({"rate": 5}, "slow", "healthy"),
        ({"rate": 0, "work_waits": False, "state": "idle"}, "idle", "healthy"),
        ({"heartbeat": 69}, "stuck", "unhealthy"),
        ({"waiting_for": {"database": "down"}}, "waiting", "unhealthy"),
        ({"state": "starting", "subscribed": False}, "starting", "starting"),
        ({"state": "migrating", "waiting_for": {"database": "locked"}}, "migrating", "starting"),
        ({"pid": None}, "restarting", "unhealthy"),
        ({"pid": None, "wanted": False}, "stopped", "healthy"),
        ({"pid": None, "wanted": False, "refreshed": Declared(1, ["wrong"], False)}, "stopped", "unhealthy"),
        ({"declared": Declared(1, ["old"], False), "refreshed": Declared(2, [], True)}, "working", "healthy"),
    ],
)
def test_states_and_health(seen, state, health):
    assert (status(**seen).state, overall([status(**seen), status()])) == (state, health)


def test_the_backlog_includes_what_is_in_hand_and_is_unknown_when_stale():
    assert status(in_flight=10).backlog == 100
    stale = status(queued_at=100)
    assert (stale.backlog, stale.eta_seconds, stale.progress) == (None, None, None)


def test_progress_goes_by_the_publishers_estimate_or_else_by_the_last_import():
    def an_import(handled, expected, completed_at=None):
        return Import(1, 0, completed_at, None, False, handled, 0, 0, 0, expected, None, None, False)

    for imports in ([an_import(1000, 4000)], [an_import(1000, None), an_import(4000, 4000, completed_at=1)]):
        seen = status(tally=Tally(imports=imports))
        assert (seen.progress, seen.eta_seconds, seen.complete) == (0.25, 3, False)
