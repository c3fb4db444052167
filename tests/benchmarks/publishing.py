"""A round of `publish`: against plain pika, and from dump files through the service to the tables."""

from tests.benchmarks.imports import new_site
from tests.benchmarks.limits import fill
from tests.benchmarks.loads import dumps
from tests.benchmarks.messages import queue_loads
from tests.benchmarks.meter import WAL, settle, timed


def publishing_round(servers, options):
    load, figures = queue_loads(options)[0], {}
    with new_site(servers, options) as site:
        settle(site, servers)
        plain = fill(site, load)
    with new_site(servers, options) as site:
        settle(site, servers)
        confirmed = timed(site.command, "publish", "--max-backlog", str(load.total), load.folder)
        figures["publishing messages"] = {"× unconfirmed pika": confirmed / plain, "seconds": confirmed}
    first, following, _ = dumps(options)
    with new_site(servers, options) as site:
        service = site.start()
        for case, folder in (("first dump", first), ("same dump again", first), ("next edition", following)):
            settle(site, servers)
            wal, updated = site.value(WAL), service.progress()["totals"]["updated"]
            figures[case] = {
                "seconds": timed(site.command, "publish", "--wait", folder),
                "WAL bytes a record": float(site.value(WAL) - wal) / options.dump_records,
                "% changed": (service.progress()["totals"]["updated"] - updated) / options.dump_records * 100,
            }
    return figures
