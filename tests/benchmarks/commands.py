"""A round of the operator's commands, on a full database and 100,000 dead letters."""

from tests.benchmarks.imports import new_site
from tests.benchmarks.limits import fill
from tests.benchmarks.messages import queue_loads
from tests.benchmarks.meter import run_command, run_import, settle
from tests.support.messages import encode, file_complete, record

_DEAD_LETTERS = 100_000


def commands_round(servers, options):
    load, figures = queue_loads(options)[0], {}
    with new_site(servers, options) as site:

        def measure(line):
            figures[line] = run_command(site, *line.split())

        fill(site, load)
        settle(site, servers)
        figures["first import"] = {"seconds": run_import(site, servers, load)["seconds"]}
        service = site.start()
        for line in ("--help", "status", "check", "migrate", "verify", "verify --repair"):
            measure(line)
        figures["verify"]["× first import"] = (
            figures["verify"]["seconds"] / figures["first import"]["seconds"]
        )

        kept = [body for number, body in enumerate(load.bodies("artists")) if number % 100]
        site.publish("artists", [*kept, file_complete(len(kept))])
        service.wait_until("artists", vanished=load.counts["artists"] - len(kept), seconds=600)
        measure("prune artists --yes")

        site.publish("labels", [encode(record(number, name=None)) for number in range(_DEAD_LETTERS)])
        service.wait_until("labels", dead_lettered=_DEAD_LETTERS, seconds=600)
        for line in ("dlq list", "dlq show", "dlq replay"):
            measure(line)
        service.wait_until("labels", dead_lettered=2 * _DEAD_LETTERS, seconds=600)
        measure("dlq purge --yes")
    return figures
