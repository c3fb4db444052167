"""A round of the cases at the edges: one message, none, and huge ones."""

import random
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.benchmarks.imports import new_site
from tests.benchmarks.limits import fill
from tests.benchmarks.messages import save
from tests.benchmarks.meter import cpu_seconds, high_water_mark, memory, run_import, settle
from tests.support.messages import encode, record, records, relation
from tests.support.waiting import eventually

_IDLE_SECONDS = 30


def extremes_round(servers, options):
    figures = {}
    with new_site(servers, options) as site:
        service = site.start()
        figures["a lone message"] = {
            "seconds": statistics.median(_store(site, service, record(n)) for n in range(9))
        }
        before = cpu_seconds(service.family())
        time.sleep(_IDLE_SECONDS)
        spent = cpu_seconds(service.family()) - before
        figures["idle"] = {"% of a core": spent / _IDLE_SECONDS * 100, "MB": memory(service)}
        for size in (10_000, 100_000):
            figures[f"{size:,} relations"] = _many_relations(site, service, size)
        small, large = figures["10,000 relations"], figures["100,000 relations"]
        large |= {f"{name}, × 10,000": large[name] / small[name] for name in small}

    noise = random.Random(options.seed).randbytes(500_000).hex()
    heavy = {
        "2,000 messages of 1 MB": {
            kind: records(500, annotation=noise)
            for kind in ("artists", "labels", "release-groups", "releases")
        },
    }
    for case, dump in heavy.items():
        with new_site(servers, options) as site, TemporaryDirectory() as folder:
            fill(site, load := save(Path(folder, "load"), dump))
            settle(site, servers)
            measured = run_import(site, servers, load)
            figures[case] = {name: measured[name] for name in ("seconds", "peak MB")}
    with new_site(servers, options) as site:
        figures["a record of 118 MiB"] = _largest_record(site, site.start())
    with new_site(servers, options) as site:
        figures["dropping a relation to a hub"] = _leaving_a_hub(site, site.start())
    return figures


def _largest_record(site, service):
    relations = _relations(690_000, 0)
    new = _store(site, service, record(1, relations=relations))
    relations[5] = relations[5] | {"end_date": "2020"}
    changed = _store(site, service, record(1, relations=relations))
    return {
        "new s": new,
        "one changed s": changed,
        "consumer's peak MB": high_water_mark(service.of("artists")["pid"]),
    }


def _leaving_a_hub(site, service):
    """The consumer's CPU for releases that stop listing one artist, who lists them all."""
    figures, consumer = {}, [psutil.Process(service.of("releases")["pid"])]
    for hub, size in ((1, 12_500), (2, 50_000)):
        numbers = range(hub * 100_000, hub * 100_000 + size)
        _store(site, service, record(hub, relations=[relation(number, "release") for number in numbers]))
        for relations in ([relation(hub, direction="backward")], []):
            before, goal = cpu_seconds(consumer), service.handled() + size
            site.publish("releases", [record(number, relations=relations) for number in numbers])
            eventually(lambda goal=goal: service.handled() >= goal, seconds=300)
        figures[f"CPU s for {size:,}"] = cpu_seconds(consumer) - before
    return figures


def _relations(count, seed):
    rnd, details = (
        random.Random(seed),
        {"attributes": [], "begin_date": None, "end_date": None, "ended": False},
    )
    return [
        relation(rnd.getrandbits(128), rnd.choice(["recording", "release"]), **details) for _ in range(count)
    ]


def _many_relations(site, service, size):
    relations = _relations(size, size)
    new = _store(site, service, record(size, relations=relations))
    relations[size // 2] = relations[size // 2] | {"end_date": "2020"}
    changed = _store(site, service, record(size, relations=relations))
    assert (
        site.value(
            "SELECT count(*) FROM musicbrainz.relationships WHERE source_mbid = %s", [record(size)["id"]]
        )
        == size
    )
    return {"new s": new, "one changed s": changed}


def _store(site, service, message):
    """Seconds from publishing to the acknowledgement after the commit."""
    handled, body = service.handled(), encode(message)
    with site.channel() as channel:
        started = time.time()
        channel.basic_publish(site.exchange("artists"), "", body)
        eventually(lambda: service.handled() > handled, seconds=300)
    return service.health()["last_message_time"]["artists"] - started
