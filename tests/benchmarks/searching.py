"""Search on a full database: its indexes, its speed, and how well it finds the real records there."""

import random
import time

from tests.benchmarks.loads import measure
from tests.support.needs import SAMPLES
from tests.support.searching import quality, retyped, with_slip
from tests.support.site import BIN

_INDEX_MB = "SELECT sum(pg_relation_size(oid)) / 1e6 FROM pg_class WHERE relname ~ '^catalogue_.*_search_'"
# The synthetic names are made of 23 syllables, so each of these words is in about one row in fifteen.
_WORST = [
    *("the", "a", "k", "ni", "the the", "of the", "the of night", "night of the sun", "the k", "ka lo mi s"),
    *(
        "the the the the of of",
        "sun the zzzzz",
        "of kalozz",
        "nightnightnightz",
        "ka lo mi re sun do ve an tor la ni",
    ),
    *("the thex", "x y z", "&|!:*", "the " * 25_000, "kalomi " * 12 + "q", "q" * 100_000),
]


def search_figures(site):
    building = measure(site, BIN / "brainztableinator", "migrate", "--search")
    site.sql("VACUUM ANALYZE")
    figures = {"indexes for search": building | {"MB": float(site.value(_INDEX_MB))}, **time_search(site)}
    if SAMPLES.is_dir():
        site.command("load", SAMPLES / "dump", SAMPLES / "other-types", "--partial")
        figures["real records"] = quality(site, SAMPLES)
    return figures


def time_search(site):
    rnd = random.Random(1)
    artists = [name for (name,) in _sample(site, "artists", "name", 100)]
    albums = _sample(site, "release_groups", "artist_credit, name", 100)
    listens = _sample(site, "recordings", "artist_credit, name", 5000)
    credited = albums + listens[:100]
    several = [" ".join(rnd.sample(each, 2)) for each in credited[::2]]
    several += [
        " ".join(rnd.sample(words := " ".join(each).split(), min(len(words), 3))) for each in credited[1::2]
    ]
    queries = {
        "names": artists + [name for _, name in credited],
        "several words": several,
        "unfinished words": [each[: -rnd.randint(1, 3)] for each in artists + several[:100] if len(each) > 4],
    }
    with site.connect() as connection:
        connection.execute("SET statement_timeout = '10s'")

        def milliseconds(query, *parameters):
            started = time.monotonic()
            connection.execute(query, parameters).fetchall()
            return (time.monotonic() - started) * 1000

        def searching(typed):
            return milliseconds("SELECT * FROM musicbrainz.search(%s)", typed)

        first = searching("a first query, which makes the plans")
        times = {case: [searching(retyped(each, rnd)) for each in texts] for case, texts in queries.items()}
        times["all three"] = [each for own in times.values() for each in own]
        times["slips"] = [searching(with_slip(each, rnd)) for each in artists if len(each) > 4]
        figures = {f"search: {case}": _percentiles(own) for case, own in times.items()}
        figures["search: the worst"] = {
            "ms": max(map(searching, _WORST)),
            "ms for a connection's first": first,
        }

        # One in ten has something added, and one in ten is unknown.
        typed = [
            (artist, title + {0: " (Remastered)", 1: " x"}.get(at % 10, ""))
            for at, (artist, title) in enumerate(listens)
        ]
        joining = """
            SELECT found.* FROM unnest(%s::text[], %s::text[]) AS listen (artist, title),
                musicbrainz.match_recording(artist, title) AS found
        """
        rate = len(typed) / milliseconds(joining, *map(list, zip(*typed, strict=True))) * 1000
        singly = [
            milliseconds("SELECT * FROM musicbrainz.match_recording(%s, %s)", *each) for each in typed[:1000]
        ]
    return figures | {"match_recording": {"a second": rate, **_percentiles(singly)}}


def _sample(site, table, columns, count):
    query = f"SELECT {columns} FROM musicbrainz.{table} ORDER BY mbid LIMIT %s"
    return [row for row in site.sql(query, [count]) if all(row)]


def _percentiles(times):
    times = sorted(times)
    return {"median ms": times[len(times) // 2], "p95 ms": times[len(times) * 95 // 100]}
