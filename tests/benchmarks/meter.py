"""Runs the service on a backlog, and measures it from outside."""

import subprocess
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil

from tests.support.site import BIN
from tests.support.waiting import eventually

WAL = "SELECT pg_current_wal_insert_lsn() - '0/0'"


def cpu_seconds(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # with the children that it has waited for
    return total


def memory(service):
    return sum(process.memory_full_info().pss for process in service.family()) / 1e6


def high_water_mark(pid):
    with Path(f"/proc/{pid}/status").open() as status:
        return next((int(line.split()[1]) / 1000 for line in status if line.startswith("VmHWM")), 0)


def timed(function, *arguments, **options):
    started = time.monotonic()
    function(*arguments, **options)
    return time.monotonic() - started


def run_command(site, *arguments):
    """Its time, and the peak memory of its main process."""
    started, peak = time.monotonic(), 0
    command = [BIN / "brainztableinator", *arguments]
    process = subprocess.Popen(command, env=site.environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, high_water_mark(process.pid))
        time.sleep(0.01)
    assert process.returncode == 0, arguments
    return {"seconds": time.monotonic() - started, "MB": peak}


def settle(site, servers):
    """As after some days of quiet: nothing left for vacuum, the checkpointer or the broker to do."""
    site.sql("VACUUM ANALYZE")
    site.sql("CHECKPOINT")
    [broker] = servers.rabbitmq.family()[:1]
    eventually(lambda: broker.cpu_percent(0.3) < 10, seconds=120)


def run_import(site, servers, load, meanwhile=lambda: None, **settings):
    """The time runs from the first subscription to the last acknowledgement."""

    def spent():
        return {
            "PostgreSQL": cpu_seconds(servers.postgres.family()),
            "broker": cpu_seconds(servers.rabbitmq.family()),
        }

    wal, before, launched = site.value(WAL), spent(), time.time()
    service = site.start(healthy=False, **settings)
    eventually(service.health, interval=0.01)
    start_up, first_commit, peak, latencies = cpu_seconds(service.family()), None, 0, []
    meanwhile()
    while True:
        asked = time.monotonic()
        health = service.health()
        latencies.append(time.monotonic() - asked)
        stored = sum(health["message_counts"].values())
        first_commit = first_commit or (stored and time.time() - launched)
        if len(latencies) % 50 == 1:
            peak = max(peak, memory(service))
        if stored >= load.total - load.refused:
            break
        time.sleep(0.01)
    subscribed = datetime.fromisoformat(service.events("Consuming")[0]["timestamp"]).timestamp()
    cpu = {"service": cpu_seconds(service.family()) - start_up} | {
        k: v - before[k] for k, v in spent().items()
    }
    for kind in load.announced or ():
        service.wait_until(kind, complete=True, shortfall=0, backlog=0, restarts=0, seconds=600)
    judged = time.time()
    assert service.progress()["totals"]["dead_lettered"] == load.refused
    figures = {
        "seconds": max(health["last_message_time"].values()) - subscribed,
        **{f"{name} CPU µs a record": seconds / load.total * 1e6 for name, seconds in cpu.items()},
        "WAL bytes a record": float(site.value(WAL) - wal) / load.total,
        "peak MB": max(peak, memory(service)),
        "/health samples": len(latencies),
        "/health p99 ms": sorted(latencies)[len(latencies) * 99 // 100] * 1000,
        "first commit s": first_commit,
        "s to the verdict": judged - max(health["last_message_time"].values()),
    }
    assert service.stop() == 0
    load.check(site)
    return figures
