"""A small dump for the demo, in MusicBrainz's format. Its artists are garden birds."""

import json
import uuid
from pathlib import Path
from typing import Any

Entity = dict[str, Any]

_BANDS = {
    "The Dawn Chorus": [
        ("Robin", "lead vocals", "1994", None),
        ("Blackbird", "flute", "1994", "2001"),
        ("Wren", "piccolo", "1996", None),
        ("Woodpecker", "drums", "1998", None),
        ("Blackbird", "flute", "2009", None),
    ],
    "Night Shift": [
        ("Nightingale", "lead vocals", "2001", None),
        ("Blackbird", "flute", "2001", "2009"),
        ("Tawny Owl", "bass", "2003", None),
    ],
}
_ALBUMS = {
    "The Dawn Chorus": ["First Light", "Hedgerow", "Early Worm"],
    "Night Shift": ["After Dusk", "夜の歌"],
}


def write_sample(folder: Path) -> None:
    dump: dict[str, dict[str, Entity]] = {"artist": {}, "label": {}, "release-group": {}, "release": {}}

    def entity(kind: str, name: str, **fields: Any) -> Entity:
        mbid = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{kind} {name}"))
        naming = {"title": name} if kind.startswith("release") else {"name": name, "sort-name": name}
        link = {
            "type": "official homepage",
            "target-type": "url",
            "url": {"resource": f"https://example.org/{mbid}"},
        }
        return dump[kind].setdefault(
            name, {"id": mbid, **naming, **fields, "relations": [link], "kind": kind}
        )

    def relate(source: Entity, relationship: str, target: Entity, **details: Any) -> None:
        for end, other, direction in ((source, target, "forward"), (target, source, "backward")):
            to = {"target-type": other["kind"], other["kind"]: {"id": other["id"]}}
            end["relations"].append({"type": relationship, "direction": direction, **to, **details})

    label = entity("label", "Birdbath Records", type="Imprint")
    for name, stints in _BANDS.items():
        band = entity("artist", name, type="Group")
        relate(band, "recording contract", label)
        for bird, part, begin, end in stints:
            member = entity("artist", bird, type="Character")
            relate(member, "member of band", band, attributes=[part], begin=begin, end=end, ended=bool(end))
        for title in _ALBUMS[name]:
            group = {
                "release-group": {"id": entity("release-group", title, **{"primary-type": "Album"})["id"]}
            }
            for edition in (title, f"{title} (live)"):
                relate(band, "producer", entity("release", edition, status="Official", **group))

    for kind, entities in dump.items():
        lines = [json.dumps(each) + "\n" for each in entities.values()]
        (folder / f"{kind}.jsonl").write_text("".join(lines), encoding="utf-8")
