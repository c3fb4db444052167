"""Every key of the real lines is stored, or is on the short list of what we leave out."""

import json
import re
from collections import defaultdict

import pytest

from db.model.data_types import BY_ENTITY
from procs.dumps.translate import translator
from tests.support.catalogue_model import KINDS
from tests.support.needs import real_records

TARGET = "(area|artist|event|genre|instrument|label|place|recording|release|release_group|series|work)"
# Each is matched against the end of a key's path, such as `.media.tracks.title`.
LEFT_OUT = {
    "UUIDs of types and the like": r"-ids?(\..*)?|\.(genres|url)\.id",
    "a release's quality": r"^\.quality",
    "a disc's sectors and offsets": r"\.discs\.(sectors|offsets|offset-count)",
    "a relation's credits": r"\.relations\.(source-credit|target-credit|attribute-credits\..*)",
    "its values and its order": r"\.relations\.(attribute-values\..*|ordering-key)",
    "what it repeats of another entity": "|".join(
        [
            rf"\.relations\.{TARGET}\.(?!id$).*",
            r"(\.artist-credit\.artist|^\.release-group|\.label-info\.label)\.(?!id$).*",
            r"(^\.(begin|end)[-_]|^\.|\.release-events\.)area\.(?!id$).*",
            r"\.genres\.disambiguation",
            r"^\.(releases|collections)\..*",  # which only the web service gives
        ]
    ),
}
# These say nothing that another key of the line does not.
IMPLIED = {
    ".sort-name": lambda kind, line, _: kind in ("label", "area") and line["sort-name"] == line["name"],
    ".media.track-offset": lambda kind, line, medium: medium["track-offset"] == 0,
    ".count": lambda kind, line, _: kind == "release-group",  # of a search's hits, in one response
    ".genres.count": lambda kind, line, genre: (
        {"name": genre["name"], "count": genre["count"]} in line["tags"]
    ),
    ".relations.direction": lambda kind, line, relation: "url" in relation,
    ".begin_area.id": lambda kind, line, area: area["id"] == line["begin-area"]["id"],
    ".end_area.id": lambda kind, line, area: area["id"] == line["end-area"]["id"],
}
TRIES = 40


def leaves(value, path=""):
    """Each value that is no list or object, with its key's path and a way to replace it."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        own = f"{path}.{key}" if isinstance(value, dict) else path
        if isinstance(inner, dict | list):
            yield from leaves(inner, own)
        elif inner is not None:
            yield own, value, key


def another(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return {"forward": "backward"}.get(value) or ("0" if value[:1] != "0" else "1") + value[1:]
    return 0 if value else 99


def rows(kind, line):
    envelope = translator(BY_ENTITY[kind], with_catalogue=True)(json.dumps(line).encode())
    catalogue = envelope.catalogue
    return kind != "recording" and envelope.body, catalogue.values, catalogue.child_rows, catalogue.copies


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_to_any_key_changes_the_rows(kind):
    [file] = real_records().glob(f"*/{kind}.jsonl")
    places = defaultdict(list)
    for line in map(json.loads, file.read_bytes().splitlines()):
        for path, parent, key in leaves(line):
            places[path].append((line, parent, key))

    def is_stored(line, parent, key):
        before, value = rows(kind, line), parent[key]
        parent[key] = another(value)
        try:
            return rows(kind, line) != before
        finally:
            parent[key] = value

    lost = []
    for path, found in places.items():
        is_listed = any(re.search(f"({pattern})$", path) for pattern in LEFT_OUT.values())
        if not (is_listed or any(is_stored(*each) for each in found[:: len(found) // TRIES + 1])):
            is_implied = IMPLIED.get(path, lambda *_: False)
            if not all(is_implied(kind, line, parent) for line, parent, _ in found):
                lost.append(path)
    assert (lost, len(places) > 5) == ([], True)
