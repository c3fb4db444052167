"""Disconnecting after an import, idle mode, and what an import's end reports."""

from tests.support.messages import file_complete, records
from tests.support.waiting import eventually, throughout

CONNECTIONS = (
    "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'brainztableinator' AND datname = %s"
)


def test_a_complete_and_quiet_consumer_disconnects_and_resumes_when_it_looks_again(site):
    service = site.start(
        DATA_TYPES="labels", CONSUMER_CANCEL_DELAY=0.5, QUEUE_CHECK_INTERVAL=0.5, TOPOLOGY_REFRESH_INTERVAL=0
    )
    site.publish("labels", records(3))
    throughout(lambda: service.health()["active_consumers"] == ["labels"], seconds=1.5)
    site.publish("labels", [file_complete(3)])
    service.wait_until("labels", state="disconnected")
    eventually(lambda: site.value(CONNECTIONS, [site.name]) == 0)
    assert site.look_at(site.queue("labels")).consumer_count == 0
    assert service.wait_for("healthy")["active_consumers"] == []

    site.publish("labels", records(3, first=4))
    service.wait_until("labels", state="idle", inserted=6, complete=False, restarts=0)


def test_completion_and_a_shortfall_survive_a_restart(site):
    service = site.start(DATA_TYPES="labels")
    site.publish("labels", [*records(3), file_complete(5)])
    service.wait_until("labels", complete=True, shortfall=2)
    assert [event["shortfall"] for event in service.events("never reached us")] == [2]
    service.stop()
    assert site.start(DATA_TYPES="labels").wait_until("labels", complete=True)["shortfall"] == 2


def test_a_shortfall_is_reported_even_when_the_next_dump_is_right_behind_it(site):
    site.declare()
    site.publish("labels", [*records(3), file_complete(5), *records(5), file_complete(5)])
    service = site.start(DATA_TYPES="labels")
    eventually(lambda: [each["shortfall"] for each in service.of("labels")["imports"]] == [0, 2])


def test_progress_is_logged_only_while_an_import_runs(site):
    service = site.start(DATA_TYPES="labels", PROGRESS_LOG_INTERVAL=0.1, STARTUP_IDLE_TIMEOUT=0.3)

    def falls_silent(idle_lines):
        eventually(lambda: len(service.events("Idle")) == idle_lines)
        logged = len(service.events("Progress"))
        throughout(lambda: len(service.events("Progress")) == logged, seconds=0.6)

    falls_silent(1)
    site.publish("labels", records(3))
    eventually(lambda: any(event["inserted"] == 3 for event in service.events("Progress")))
    site.publish("labels", [file_complete(3)])
    falls_silent(2)


def test_vanished_entities_are_reported_and_pruned_only_if_the_setting_says_so(site):
    for setting, kept in (("", 100), ("Yes", 99)):
        service = site.start(DATA_TYPES="labels", PRUNE_AFTER_IMPORT=setting)
        for total in (100, 99):
            site.publish("labels", [*records(total), file_complete(total)])
        eventually(lambda s=service: [event["vanished"] for event in s.events("Import complete")] == [0, 1])
        service.wait_until("labels", vanished=kept - 99, backlog=0)
        assert service.stop() == 0
        assert site.count("labels") == kept
