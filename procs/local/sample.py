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
    "Night Session": [
        ("Nightingale", "lead vocals", "2001", None),
        ("Blackbird", "flute", "2001", "2009"),
        ("Tawny Owl", "bass", "2003", None),
    ],
}
_ALBUMS = {
    "The Dawn Chorus": {"Hedgerow": "1999-09", "First Light": "1996-03-21", "Early Worm": "2010"},
    "Night Session": {"After Dusk": "2002-10-31", "夜の歌": "2007"},
}
_SONGS = {"Five in the Morning": 184_000, "On the Wire": 221_000, "Crumbs": 97_000, "Last to Sleep": 305_000}


def write_sample(folder: Path) -> None:
    dump: dict[str, dict[str, Entity]] = {"artist": {}, "label": {}, "release-group": {}, "release": {}}

    def entity(kind: str, name: str, **fields: Any) -> Entity:
        mbid = _mbid(kind, name)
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
        credit = {"artist-credit": [{"name": name, "joinphrase": "", "artist": {"id": band["id"]}}]}
        for title, date in _ALBUMS[name].items():
            group = entity(
                "release-group", title, **{"primary-type": "Album", "first-release-date": date}, **credit
            )
            for edition in (title, f"{title} (live)"):
                details = {
                    "release-group": {"id": group["id"]},
                    "media": [_medium(edition, credit)],
                    **credit,
                }
                relate(band, "producer", entity("release", edition, status="Official", date=date, **details))

    for kind, entities in dump.items():
        lines = [json.dumps(each) + "\n" for each in entities.values()]
        (folder / f"{kind}.jsonl").write_text("".join(lines), encoding="utf-8")


def _mbid(*names: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, " ".join(names)))


def _medium(edition: str, credit: Entity) -> Entity:
    tracks = []
    for position, (title, length) in enumerate(_SONGS.items(), 1):
        song = {"title": title, "length": length, **credit}
        recording = {"id": _mbid("recording", edition, title), **song}
        place = {"position": position, "number": str(position)}
        tracks.append({"id": _mbid("track", edition, title), **place, **song, "recording": recording})
    return {"position": 1, "format": "CD", "track-count": len(tracks), "tracks": tracks}
