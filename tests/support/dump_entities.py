"""The entities of a synthetic dump, as far as other entities' lines embed them."""

import hashlib
import random
from functools import lru_cache

from tests.support.dump_packing import Repeated
from tests.support.made_up import date, maybe, words

GENRES = ["rock", "pop", "jazz", "electronic", "classical", "hip hop", "folk", "metal"]
TAGS = [
    f"{style} {genre}"
    for style in ("indie", "post", "dark", "new", "free", "hard", "british", "80s")
    for genre in GENRES
]
COUNTRIES = ["US", "GB", "DE", "JP", "FR", "XW"]
TITLED = ("recording", "release", "release-group", "work")


class Entities:
    """Each is a function of the seed, its kind, its index and the edition's number."""

    def __init__(self, counts: dict[str, int], seed: int, number: int) -> None:
        self.counts, self.seed, self.number = counts, seed, number
        self.brief = lru_cache(200_000)(self._brief)
        self.described = lru_cache(20_000)(self._described)

    def _hash(self, *key: object) -> int:
        return int.from_bytes(hashlib.md5(repr((self.seed, key)).encode()).digest())

    def _happened(self, chance: float, *key: object) -> int:
        """In how many of the editions so far."""
        return sum(self._hash(each, *key) % 100_000 < chance * 100_000 for each in range(self.number))

    def _mbid(self, *key: object) -> str:
        digits = f"{self._hash('id', *key):032x}"
        return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"

    def _pick(self, kind: str, rnd: random.Random) -> tuple[str, int]:
        """A few artists, labels and albums take a large share. Recordings on tracks have negative indexes."""
        if kind == "track":
            group = int(self.counts["release-group"] * rnd.random() ** 3)
            return "recording", -1 - group * 100 - rnd.randrange(max(1, sum(self._layout(group))))
        return kind, int(self.counts[kind] * rnd.random() ** (3 if kind in ("artist", "label") else 1))

    def _layout(self, group: int) -> list[int]:
        """The number of tracks on each medium."""
        roll, size = divmod(self._hash("layout", group) % 900, 9)
        if roll < 3:
            return [0] if roll else []
        if roll < 36:
            return [1 + size % 3]
        return [8 + size] * (1 if roll < 92 else 2 if roll < 99 else 5)

    def _brief(self, kind: str, at: int) -> dict:
        """An entity as other lines embed it."""
        rnd = random.Random(self._hash("brief", kind, at))
        name = words(rnd, 4) + " II" * self._happened(0.002, "rename", kind, at)
        entity = {"id": self._mbid(kind, at), "title" if kind in TITLED else "name": name}
        entity["disambiguation"] = words(rnd, 3) if rnd.random() < 0.12 else ""
        if kind == "recording":
            return entity | {
                "length": maybe(rnd, 0.95, rnd.randint(30_000, 600_000)),
                "video": rnd.random() < 0.01,
            }
        if kind == "release-group":
            secondary = rnd.choice([[], [], [], ["Compilation"], ["Live"]])
            entity |= {
                "primary-type": "Album",
                "primary-type-id": self._mbid("Album"),
                "secondary-types": secondary,
            }
            return entity | {
                "secondary-type-ids": list(map(self._mbid, secondary)),
                "first-release-date": maybe(rnd, 0.93, date(rnd)) or "",
            }
        if kind == "release":
            entity |= {"status": "Official", "status-id": self._mbid("Official"), "quality": "normal"}
            packaging = maybe(rnd, 0.5, "Jewel Case")
            entity |= {"packaging": packaging, "packaging-id": packaging and self._mbid(packaging)}
            barcode = rnd.choice([None, None, "", *[str(rnd.getrandbits(42))] * 3])
            return entity | {
                "barcode": barcode,
                "text-representation": {"language": maybe(rnd, 0.9, "eng"), "script": "Latn"},
            }
        known = maybe(rnd, 0.8, {"artist": "Person", "label": "Imprint", "work": "Song"}.get(kind, "Other"))
        entity |= {"type": known, "type-id": known and self._mbid(known)}
        if kind in ("area", "artist", "label"):
            entity["sort-name"] = name
        if kind == "area" and at < len(COUNTRIES):
            entity["iso-3166-1-codes"] = [COUNTRIES[at]]
        if kind == "artist":
            entity["country"] = maybe(rnd, 0.5, rnd.choice(COUNTRIES))
        if kind == "label":
            entity["label-code"] = maybe(rnd, 0.05, rnd.randint(1, 99_999))
        if kind == "work":
            language = maybe(rnd, 0.6, "eng")
            entity |= {
                "iswcs": [f"T-{rnd.getrandbits(29):09}-1"] * (rnd.random() < 0.2),
                "language": language,
            }
            entity |= {"languages": [language] if language else [], "attributes": []}
        return entity

    def _described(self, kind: str, at: int) -> dict:
        rnd = random.Random(self._hash("described", kind, at))
        is_famous = kind in ("artist", "label") and at < self.counts[kind] * 0.03
        aliases = [
            {
                "name": (name := words(rnd, 3)),
                "sort-name": name,
                "locale": None,
                "primary": None,
                "type": "Search hint",
                "type-id": self._mbid("Search hint"),
                "begin": None,
                "end": None,
                "ended": False,
            }
            for _ in range(
                rnd.randint(12, 28) if is_famous else int(rnd.expovariate(1.1 if kind == "artist" else 4))
            )
        ]
        if is_famous:
            names = rnd.sample(TAGS, rnd.randint(20, 40))
        else:
            names = rnd.sample(GENRES, min(8, int(rnd.expovariate(1.2))))
        tags = [{"name": name, "count": rnd.randint(1, 9)} for name in sorted(names)]
        genres = [{**tag, "id": self._mbid(tag["name"]), "disambiguation": ""} for tag in tags]
        lists = {"aliases": aliases, "tags": tags, "genres": genres}
        return self.brief(kind, at) | {
            key: Repeated(items) if is_famous else items for key, items in lists.items()
        }

    def _credit(self, key: int) -> list[dict]:
        rnd = random.Random(self._hash("credit", key))
        artists = [self.described(*self._pick("artist", rnd)) for _ in range(1 + (rnd.random() < 0.1))]
        phrases = [" feat. ", ""][-len(artists) :]
        article = "The " * (rnd.random() < 0.05)  # credited under another name
        return [
            {"name": article + each["name"], "joinphrase": phrase, "artist": each}
            for each, phrase in zip(artists, phrases, strict=True)
        ]


def abridged(credited: dict) -> dict:
    kept = {
        key: value for key, value in credited["artist"].items() if key not in ("aliases", "tags", "genres")
    }
    return credited | {"artist": kept}
