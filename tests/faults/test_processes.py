import os
import random
import signal
import socket
import subprocess
import threading

import psutil
import pytest

from tests.support.messages import TYPES, encode, record, records
from tests.support.needs import need, program
from tests.support.service import alive
from tests.support.site import BIN
from tests.support.waiting import eventually, throughout

IN_TRANSACTION = (
    "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
)
# Loaded by every Python process of the service, so that the product needs no hook for this.
CRASH_ON_POISON = """
import ctypes, db.model.messages as messages
decode = messages.decode
messages.decode = lambda decoder, body: ctypes.string_at(0) if b"poison" in body else decode(decoder, body)
"""


@pytest.mark.cold
def test_consumers_killed_at_random_points(site, importing):
    service, rnd = importing(), random.Random(1)
    for _ in range(12):
        kind, goal = rnd.choice(TYPES), min(service.handled() + rnd.randrange(200), 3500)
        eventually(lambda goal=goal: service.handled() >= goal)
        pid = service.signal_consumer(kind, signal.SIGKILL)
        eventually(lambda kind=kind, pid=pid: service.of(kind)["pid"] not in (pid, None), seconds=5)
    site.assert_exact()
    assert service.progress()["totals"]["restarts"] == 12
    assert "killed by signal 9" in service.of(kind)["recent_restarts"][0]["reason"]
    for kind in TYPES:
        service.wait_until(kind, complete=True, shortfall=0)


def test_a_consumer_frozen_inside_a_transaction_is_replaced_and_the_others_are_not(site, importing):
    service = importing(batch_seconds=0.08, HEARTBEAT_TIMEOUT=3, STUCK_CHECK_INTERVAL=0.5)
    for restarts in (1, 2):
        eventually(lambda: service.of("releases")["state"] == "working" and site.value(IN_TRANSACTION))
        service.signal_consumer("releases", signal.SIGSTOP)
        service.wait_for_reason("releases", "no heartbeat")
        counted = service.of("releases")["inserted"]
        assert service.wait_until("releases", restarts=restarts)["inserted"] >= counted
    site.assert_exact()
    assert [service.of(kind)["restarts"] for kind in TYPES] == [0, 0, 0, 2]


def test_a_consumer_that_spins_has_its_stacks_logged_before_it_is_replaced(site):
    (site.folder / "sitecustomize.py").write_text(
        CRASH_ON_POISON.replace("ctypes.string_at(0)", "any(iter(int, 1))")
    )
    service = site.start(
        DATA_TYPES="labels", PYTHONPATH=site.folder, HEARTBEAT_TIMEOUT=1, STUCK_CHECK_INTERVAL=0.2
    )
    site.publish("labels", [b"poison"])
    assert eventually(lambda: service.of("labels")["recent_restarts"])[0]["kind"] == "stuck"
    assert any("sitecustomize.py" in event["stack"] for event in service.events("Stack"))


def test_idle_and_waiting_consumers_are_not_stuck(site):
    service = site.start(HEARTBEAT_TIMEOUT=2, STUCK_CHECK_INTERVAL=0.1, CONSUMER_CANCEL_DELAY=0.1)
    site.publish_dump({"releases": records(1)})
    service.wait_until("releases", state="disconnected")
    with site.locked("labels"):
        site.publish("labels", records(3))
        throughout(lambda: service.progress()["totals"]["restarts"] == 0, seconds=4)
    eventually(lambda: not site.differences())


@pytest.mark.cold
def test_no_child_outlives_a_killed_parent_not_even_a_frozen_one(site, importing):
    service = importing()
    family = service.family()
    service.signal_consumer("artists", signal.SIGSTOP)
    service.kill()
    eventually(lambda: not alive(family), seconds=3)
    socket.create_server(("127.0.0.1", service.port)).close()
    site.start()
    site.assert_exact()


def test_the_parent_works_as_pid_1_and_outlives_its_fork_server(site):
    namespace = [program("unshare"), *["--user", "--map-root-user"] * bool(os.geteuid())]
    namespace += ["--pid", "--fork", "--mount-proc", "--kill-child"]
    need(subprocess.run([*namespace, "true"]).returncode == 0, "PID namespaces")
    service = site.start(command=[*namespace, BIN / "brainztableinator", "run"])
    parent, processes = service.family()[1], len(service.family())
    assert service.health()["parent"]["pid"] == 1
    next(child for child in parent.children() if child.children()).kill()
    eventually(lambda: service.progress()["totals"]["restarts"] == 4)
    service.wait_for("healthy")
    eventually(lambda: len(service.family()) == len(alive(service.family())) == processes)
    site.publish("labels", records(3))
    site.assert_exact()
    parent.terminate()
    assert service.process.wait(8) == 0


@pytest.mark.parametrize("obstacle", ["database down", "table locked"])
def test_twenty_five_kills_while_nothing_can_be_written_cost_no_record(site, servers, obstacle):
    def kill_again_and_again():
        for _ in range(25):
            service = site.start(healthy=False, DATA_TYPES="labels")
            eventually(lambda service=service: service.progress().get("totals", {}).get("backlog"))
            throughout(lambda: site.look_at(site.queue("labels")).consumer_count == 0, seconds=0.2)
            service.kill()

    site.command("migrate")
    site.declare()
    site.publish("labels", records(300))
    if obstacle == "table locked":
        with site.locked("labels"):
            kill_again_and_again()
    else:
        servers.postgres.stop()
        try:
            kill_again_and_again()
        finally:
            servers.postgres.start()
    site.start(DATA_TYPES="labels")
    site.assert_exact()


def test_messages_that_crash_their_consumer_are_the_only_ones_set_aside(site):
    (site.folder / "sitecustomize.py").write_text(CRASH_ON_POISON)
    # More deaths than the broker allows deliveries, and versions of each record on both sides of them.
    poisons = [encode(record(900 + number, name="poison")) for number in range(5)]
    site.declare()
    for version, poison in enumerate(poisons):
        site.publish("labels", [*records(100, name=f"version {version}"), poison])
    site.publish("labels", records(50, name="last"))
    service = site.start(healthy=False, DATA_TYPES="labels", PYTHONPATH=site.folder)
    site.assert_exact(dead_letters=5, seconds=120)
    assert [(body, headers["x-refusal-reason"]) for headers, body in site.dead_letters("labels")] == [
        (poison, "its consumer died each time it was delivered") for poison in poisons
    ]
    assert service.wait_for("healthy")["consumers"]["labels"]["restarts"] > 20


def test_the_entity_of_a_message_that_crashes_its_consumer_is_not_pruned(site):
    (site.folder / "sitecustomize.py").write_text(CRASH_ON_POISON)
    service = site.start(DATA_TYPES="labels", PYTHONPATH=site.folder, PRUNE_AFTER_IMPORT="true")
    site.publish_dump({"labels": records(200)})
    site.publish_dump({"labels": [encode(record(1, name="poison")), *records(198, first=2)]})
    eventually(lambda: service.events("Pruned"), seconds=60)
    assert site.names("labels") == [f"Name {number}" for number in range(1, 200)]


def test_a_crash_loop_is_unhealthy_even_while_the_consumer_is_up(site):
    (site.folder / "sitecustomize.py").write_text(
        "import os, time, db.tables.entities as entities\n"
        "entities.insert = lambda *_: (time.sleep(1), os._exit(3))"
    )
    service = site.start(DATA_TYPES="labels", PYTHONPATH=site.folder)
    site.publish("labels", records(1))
    service.wait_until("labels", state="crashing")
    throughout(lambda: service.request("/health")[0] == 503, seconds=2.5)


@pytest.mark.cold
def test_fifty_restarts_while_health_is_polled_leak_nothing(site):
    service, done, answers = site.start(), threading.Event(), []
    parent = psutil.Process(service.process.pid)
    processes, descriptors = len(service.family()), parent.num_fds()

    def poll():
        while not done.wait(0.01):
            answers.append(service.health().get("status"))

    (poller := threading.Thread(target=poll)).start()
    try:
        for number in range(1, 51):
            site.publish("artists", [record(number)])
            eventually(lambda number=number: site.count("artists") == number)
            if number % 2:
                assert service.supervisorctl("restart", "artists").returncode == 0
            else:
                service.signal_consumer("artists", signal.SIGKILL)
            service.wait_until("artists", restarts=number, state="idle")
    finally:
        done.set()
        poller.join()
    site.assert_exact()
    assert answers
    assert None not in answers
    eventually(lambda: len(service.family()) == processes and parent.num_fds() <= descriptors)
