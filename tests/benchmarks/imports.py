"""A round of the main cases: the two limits, a first import, a repeat, the next dump, and bad messages."""

from contextlib import closing

from tests.benchmarks.limits import fill, only_acknowledge, plain_copy
from tests.benchmarks.messages import queue_loads
from tests.benchmarks.meter import run_import, settle
from tests.support import original
from tests.support.site import Site

_ORIGINALS_SETTINGS = {"POSTGRES_BATCH_SIZE": 500, "POSTGRES_BATCH_FLUSH_INTERVAL": 2.0}


def new_site(servers, options):
    site = Site(servers.environment)
    if options.original:
        site.sql("; ".join(original.layout(early=False)))
    site.command("migrate")
    return closing(site)


def import_round(servers, options):
    first, following, spoiled = queue_loads(options)
    settings = (_ORIGINALS_SETTINGS if options.original else {}) | dict(
        each.split("=") for each in options.set
    )
    figures = {}

    def measure(case, site, load):
        if options.live:
            site.declare()
            settle(site, servers)
            figures[case] = run_import(site, servers, load, lambda: fill(site, load), **settings)
        else:
            fill(site, load)
            settle(site, servers)
            figures[case] = run_import(site, servers, load, **settings)

    with new_site(servers, options) as site:
        figures["filling the queues"] = {"seconds": fill(site, first)}
        settle(site, servers)
        figures["A"] = {"seconds": only_acknowledge(site, first)}
        settle(site, servers)
        figures["B"] = {"seconds": plain_copy(site, first)}
    with new_site(servers, options) as site:
        for case, load in (("first import", first), ("same dump again", first), ("next dump", following)):
            measure(case, site, load)
    with new_site(servers, options) as site:
        measure("one bad in a thousand", site, spoiled)

    a, b, clean = (figures[case]["seconds"] for case in ("A", "B", "first import"))
    for case, unit, limit in (
        ("first import", "(A + B)", a + b),
        ("same dump again", "A", a),
        ("next dump", "A", a),
        ("one bad in a thousand", "first import", clean),
    ):
        figures[case] = {f"× {unit}": figures[case]["seconds"] / limit} | figures[case]
    return figures
