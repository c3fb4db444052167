"""CONTRIBUTING.md's recipe for a new data type, followed on a copy of the source."""

import json
import re
import shutil
import sys

from tests.support.messages import encode, mbid
from tests.support.site import ROOT


def test_a_new_type_is_loaded_verified_and_pruned(site):
    recipe = (ROOT / "CONTRIBUTING.md").read_text().partition("## Adding a data type")[2]
    description, migration = (
        re.findall(rf"```{kind}\n(.*?)```", recipe, re.DOTALL)[0] for kind in ("python", "sql")
    )
    copy = site.folder / "copy"
    for package in ("db", "procs"):
        shutil.copytree(ROOT / package, copy / package)
    types = copy / "db/model/data_types.py"
    types.write_text(
        types.read_text()
        .replace("ALL_TYPES = {", f"{description}\nALL_TYPES = {{")
        .replace("*(WORKS,", "*(GENRES_TYPE, WORKS,")
    )
    (copy / "db/migrations/catalogue/900_genres.sql").write_text(migration)

    def command(*arguments):
        done = site.command(
            "-P", "-m", "procs.cli", *arguments, "--json", program=sys.executable, PYTHONPATH=copy
        )
        return json.loads(done.stdout)

    to_artist = {"type": "named after", "target-type": "artist", "artist": {"id": mbid(999)}}
    for size in (100, 99):
        lines = [
            {"id": mbid(n), "name": f"Genre {n}", "annotation": "x", "relations": [to_artist]}
            for n in range(size)
        ]
        (site.folder / "genre.jsonl").write_bytes(b"\n".join(map(encode, lines)))
        result = command("load", "genre.jsonl", "--prune")
    assert result["types"]["genres"]["removed"] == 1
    assert site.sql("SELECT annotation, count(*) FROM musicbrainz.genres GROUP BY 1") == [("x", 99)]
    assert (command("verify")["types"]["genres"]["checked"], site.count("relationships")) == (99, 99)
