"""A round of `load`, beside the DuckDB baseline on the same files and the same server."""

import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil
from psycopg.conninfo import make_conninfo

from procs.runtime.database import connection_parameters
from tests.benchmarks.meter import WAL, settle
from tests.support.dump_workload import FIRST_SEQUENCE, MOSTLY_ARTISTS, SHARE, Edition
from tests.support.queries import documented_queries, write_examples
from tests.support.site import BIN, Site

_BASELINE = Path(__file__).with_name("duckdb_baseline.py")
_XZ_LEVEL = 3
_SAMPLE_SECONDS = 0.25


def loads_round(servers, options):
    first, following, hourly = dumps(options)
    figures = {}
    with closing(Site(servers.environment)) as site:
        settle(site, servers)
        conninfo = make_conninfo(**connection_parameters(site.settings))
        baseline = figures["DuckDB baseline"] = measure(site, sys.executable, _BASELINE, first, conninfo)
    with closing(Site(servers.environment)) as site:
        for case, folder in (("first load", first), ("same dump again", first), ("next edition", following)):
            settle(site, servers)
            measured = measure(site, BIN / "brainztableinator", "load", folder)
            figures[case] = {"times as fast": baseline["seconds"] / measured["seconds"]} | measured
            if case == "first load":
                figures["disk"] = _disk(site)
        figures["an hourly dump"] = measure(site, BIN / "brainztableinator", "load", hourly)
        site.command("verify")
        figures["documented queries"] = time_queries(site)

        reading = [BIN / "brainztableinator", "load", "--dry-run", first / "release.tar.xz"]
        cores = sorted(os.sched_getaffinity(0))[:2]
        one, two = (measure(site, "taskset", "-c", ",".join(map(str, cores[:n])), *reading) for n in (1, 2))
        figures["reading releases"] = {"× two cores against one": one["seconds"] / two["seconds"]} | two
    return figures


def dumps(options):
    folder = options.keep / f"dumps-{options.shape}-{options.dump_records}-{options.seed}"
    if not (folder / "done").exists():
        with ProcessPoolExecutor(2) as apart:
            list(apart.map(partial(_write, folder, options), range(2)))
        (folder / "done").touch()
    return [*sorted(folder.glob("2*")), next(folder.glob("json-dump-*"))]


def _write(folder, options, number):
    records, seed = options.dump_records, options.seed
    shares = MOSTLY_ARTISTS if options.shape == "artists" else SHARE
    Edition(records, seed, number, shares).write(folder, level=_XZ_LEVEL)
    if number:
        small = [Edition(min(records, 10_000), seed, each, shares) for each in (2, 1)]
        small[0].write_hourly(folder, small[1], FIRST_SEQUENCE + 85)


def measure(site, *command):
    wal, started, peak = site.value(WAL), time.monotonic(), 0
    log = site.folder / "measured.log"
    with log.open("wb") as output:
        process = psutil.Popen(list(map(str, command)), env=site.environment, stdout=output, stderr=output)
    while True:
        with suppress(psutil.TimeoutExpired):
            assert process.wait(_SAMPLE_SECONDS) == 0, log.read_text()[-3000:]
            seconds = time.monotonic() - started
            return {"seconds": seconds, "peak MB": peak, "WAL MB": float(site.value(WAL) - wal) / 1e6}
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family) / 1e6)


def _disk(site):
    def size(*tables):
        return sum(site.value("SELECT pg_total_relation_size(%s)", [f"musicbrainz.{t}"]) for t in tables)

    return {
        "MB": site.value("SELECT pg_database_size(current_database())") / 1e6,
        "of it tracks and recordings": size("tracks", "recordings") / 1e6,
    }


def time_queries(site):
    queries = documented_queries()
    site.command("load", "--search", write_examples(site.folder / "examples"))
    medians = []
    with site.connect() as connection:
        for query in queries:
            times = []
            for _ in range(5):
                started = time.monotonic()
                connection.execute(query).fetchall()
                times.append(time.monotonic() - started)
            medians.append(statistics.median(times) * 1000)
    return {"median ms": statistics.median(medians), "slowest ms": max(medians)}
