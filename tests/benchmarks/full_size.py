"""A whole MusicBrainz through the queues: a first import, the next one, and pruning.

It is many copies of one load, each with MBIDs of its own. They are queued and timed a stretch at a time,
which shows how the cost grows and keeps the broker's disk small.
"""

import re
import time
from dataclasses import dataclass

from db.model.envelopes import MBID_PATTERN
from tests.benchmarks.imports import new_site
from tests.benchmarks.limits import fill
from tests.benchmarks.messages import queue_loads
from tests.benchmarks.meter import run_command, run_import
from tests.support.model import table_of

_COPIES_A_STRETCH = 10
_ONE_VANISHES_IN = 200
_COPY_NUMBER = b"@@@"  # in place of each MBID's last digits


@dataclass
class _Stretch:
    """Stands in for a Load."""

    templates: dict[str, list[bytes]]
    copies: range
    announced: dict[str, int] | None  # only the last has markers
    refused = 0

    @property
    def counts(self):
        return {kind: len(lines) * len(self.copies) for kind, lines in self.templates.items()}

    @property
    def total(self):
        return sum(self.counts.values())

    def bodies(self, kind):
        for copy in self.copies:
            digits = b"%03x" % copy
            yield from (line.replace(_COPY_NUMBER, digits) for line in self.templates[kind])

    def check(self, site):
        """The round counts the rows, once they are all there."""


def full_size_round(servers, options):
    load, copies, figures = queue_loads(options)[0], options.copies, {}
    mbid = re.compile(MBID_PATTERN.encode())
    whole = {
        kind: [mbid.sub(lambda found: found[0][:-3] + _COPY_NUMBER, body) for body in load.bodies(kind)]
        for kind in load.counts
    }
    lessened = {
        kind: [line for at, line in enumerate(lines) if at % _ONE_VANISHES_IN]
        for kind, lines in whole.items()
    }

    def note(case, measured):
        figures[case] = measured
        print(f"  ({time.strftime('%X')} {case}: {measured})", flush=True)  # a round is long

    def import_all(name, templates):
        announced = {kind: len(lines) * copies for kind, lines in templates.items()}
        for first in range(0, copies, _COPIES_A_STRETCH):
            end = min(first + _COPIES_A_STRETCH, copies)
            stretch = _Stretch(templates, range(first, end), announced if end == copies else None)
            fill(site, stretch)
            measured = run_import(site, servers, stretch)
            cost = {"µs a record": measured["seconds"] / stretch.total * 1e6}
            note(f"{name}, up to {end * load.total:,}", cost | measured)

    with new_site(servers, options) as site:
        import_all("first import", whole)
        for table, (rows, _) in load.fingerprints.items():
            assert site.value(f"SELECT count(*) FROM {table}") == rows * copies, table
        note("disk", _disk(site))
        import_all("same dump again", lessened)
        note("prune", run_command(site, "prune", "--yes"))
        for kind, lines in lessened.items():
            assert site.value(f"SELECT count(*) FROM {table_of(kind)}") == len(lines) * copies, kind
    return figures


def _disk(site):
    indexes = "SELECT sum(pg_indexes_size(relid)) FROM pg_stat_user_tables"
    return {
        "MB": site.value("SELECT pg_database_size(current_database())") / 1e6,
        "MB of indexes": float(site.value(indexes)) / 1e6,
    }
