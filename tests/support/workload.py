"""A seeded synthetic MusicBrainz dump, in the extractor's message format.

The mix and the heavy tail of relations are estimates of the real database, not a sample of it.
A relation between two generated entities appears on both ends, as it does in a real dump.
"""

import copy
import random
import uuid
from functools import partial

from tests.support import made_up

SHARE = {"artists": 0.225, "labels": 0.025, "release-groups": 0.33, "releases": 0.42}
SINGULAR = {kind: kind[:-1] for kind in SHARE}
SERVICES = ["wikidata", "allmusic", "free streaming", "purchase for download", "social network"]
ATTRIBUTES = [[], [], [], ["guitar"], ["lead vocals"], ["additional", "piano"], ["original"]]


def generate(total: int, seed: int) -> dict[str, list[dict]]:
    rnd = random.Random(seed)

    def mbid() -> str:
        return str(uuid.UUID(int=rnd.getrandbits(128), version=4))

    words, maybe, date = (partial(make, rnd) for make in (made_up.words, made_up.maybe, made_up.date))

    def life_span() -> dict:
        end = maybe(0.08, date())
        return {"begin": maybe(0.35, date()), "end": end, "ended": end is not None}

    def aliases(mean: float) -> list[dict]:
        return [
            {
                "name": words(3),
                "sort-name": words(3),
                "locale": None,
                "type": "Search hint",
                "type-id": mbid(),
                "primary": None,
                "begin": None,
                "end": None,
                "ended": False,
            }
            for _ in range(int(rnd.expovariate(1 / mean)))
        ]

    def tags() -> list[dict]:
        return [
            {"name": words(2).lower(), "count": rnd.randint(1, 9)} for _ in range(int(rnd.expovariate(1.2)))
        ]

    def own_fields(kind: str) -> dict:
        discogs = maybe(0.4, rnd.randint(1, 35_000_000))
        if kind == "artists":
            return {
                "discogs_artist_id": discogs,
                "sort_name": words(3),
                "mb_type": maybe(0.8, "Person"),
                "gender": maybe(0.5, "Female"),
                "life_span": life_span(),
                "area": maybe(0.5, words(2)),
                "begin_area": maybe(0.2, words(2)),
                "end_area": None,
                "aliases": aliases(0.6),
                "tags": tags(),
            }
        if kind == "labels":
            return {
                "discogs_label_id": discogs,
                "mb_type": maybe(0.6, "Imprint"),
                "life_span": life_span(),
                "label_code": maybe(0.05, rnd.randint(1, 99999)),
                "area": maybe(0.6, words(2)),
            }
        if kind == "release-groups":
            return {
                "discogs_master_id": discogs,
                "mb_type": "Album",
                "first_release_date": date(),
                "secondary_types": rnd.choice([[], [], [], ["Compilation"], ["Live"]]),
            }
        return {
            "discogs_release_id": discogs,
            "barcode": maybe(0.5, str(rnd.getrandbits(42))),
            "status": "Official",
            "release_group_mbid": mbid(),
            "aliases": aliases(0.2),
            "tags": tags(),
        }

    link_mean = {"artists": 2.4, "labels": 1.5, "release-groups": 0.8, "releases": 1.8}
    dump = {
        kind: [
            {
                "type": "data",
                "id": mbid(),
                "sha256": "",
                "name": words(4),
                "disambiguation": maybe(0.15, words(4)) or "",
                **own_fields(kind),
                "relations": [],
                "external_links": [
                    {
                        "service": rnd.choice(SERVICES),
                        "url": f"https://example.org/{SINGULAR[kind]}/{rnd.getrandbits(96):x}",
                    }
                    for _ in range(int(rnd.expovariate(1 / link_mean[kind])))
                ],
            }
            for _ in range(max(2, round(total * share)))
        ]
        for kind, share in SHARE.items()
    }

    def relate(source: dict, source_type: str, target: dict | None, target_type: str, name: str) -> None:
        end = maybe(0.1, date())
        common = {
            "type": name,
            "attributes": rnd.choice(ATTRIBUTES),
            "begin_date": maybe(0.2, date()),
            "end_date": end,
            "ended": end is not None,
        }
        target_id = target["id"] if target else mbid()
        source["relations"].append(
            {**common, "direction": "forward", "target_type": target_type, "target_mbid": target_id}
        )
        if target:
            target["relations"].append(
                {**common, "direction": "backward", "target_type": source_type, "target_mbid": source["id"]}
            )

    artists = dump["artists"]
    for artist in artists:
        if rnd.random() < 0.3:
            relate(artist, "artist", rnd.choice(artists), "artist", "member of band")
        for _ in range(min(5000, int(rnd.paretovariate(1.25) * 2) - 2)):
            relate(artist, "artist", None, rnd.choice(["recording", "recording", "work"]), "instrument")
    for release in dump["releases"]:
        if rnd.random() < 0.15:
            for _ in range(rnd.randint(1, 4)):
                relate(
                    rnd.choice(artists), "artist", release, "release", rnd.choice(["producer", "mastering"])
                )
        if rnd.random() < 0.15:
            relate(rnd.choice(dump["labels"]), "label", release, "release", "copyright")
    for group in dump["release-groups"]:
        if rnd.random() < 0.03:
            relate(group, "release-group", rnd.choice(dump["release-groups"]), "release-group", "single from")
    return dump


def next_dump(dump: dict[str, list[dict]], share: float, seed: int) -> dict[str, list[dict]]:
    """That share of the records edited: renamed, a link replaced, and a relation changed on both ends."""
    rnd = random.Random(seed)
    records = {record["id"]: record for messages in dump.values() for record in messages}
    edited: dict[str, dict] = {}

    def edit(mbid: str) -> dict:
        return edited.get(mbid) or edited.setdefault(mbid, copy.deepcopy(records[mbid]))

    for mbid in rnd.sample(list(records), round(len(records) * share)):
        record = edit(mbid)
        record["name"] += " (edited)"
        record["external_links"][:1] = [{"service": "wikidata", "url": f"https://example.org/{seed}/{mbid}"}]
        if record["relations"]:
            relation = rnd.choice(record["relations"])
            ends = [relation]
            if (other := relation["target_mbid"]) in records:
                mirror = {key: relation[key] for key in ("type", "attributes", "begin_date", "end_date")}
                mirror["target_mbid"] = mbid
                ends += [each for each in edit(other)["relations"] if mirror.items() <= each.items()]
            for end in ends:
                end |= {"end_date": str(2030 + seed), "ended": True}
    return {kind: [edited.get(each["id"], each) for each in messages] for kind, messages in dump.items()}
