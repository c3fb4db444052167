"""Names that are hard to type, and how well search finds the real ones."""

import json
import random
import string
import unicodedata

from tests.support.messages import encode, mbid

DISC_ID = "lwHl8fGzJyLXQR33ug60E8jhf4k-"
_ARTISTS = ["Radiohead", "Nirvana", "Nirvana", "Nirvana 2002", "Björk", "AC/DC", "Simon & Garfunkel", "JAY‐Z"]
_ARTISTS += [
    "!!!",
    "宇多田ヒカル",
    "Кино",
    "Οδυσσέας",
    "Işık",
    "The Beatles",
    "Linkin Park",
    "Beatles Revival",
]


def write_names(folder):
    def credit(*names):
        parts = [{"name": name, "artist": {"id": mbid(_ARTISTS.index(name) + 1)}} for name in names]
        return {"artist-credit": [part | {"joinphrase": " / "} for part in parts[:-1]] + parts[-1:]}

    def link(url, name="streaming"):
        return {"type": name, "target-type": "url", "url": {"resource": url}}

    def song(number, title, *artists, **more):
        return {"id": mbid(number), "title": title, **credit(*artists), **more}

    def album(number, title, by, *songs, discs=(), **more):
        tracks = [{"id": mbid(4900 + number + 50 * at), "recording": each} for at, each in enumerate(songs)]
        return {
            "id": mbid(number),
            "title": title,
            **by,
            "media": [{"tracks": tracks, "discs": discs}],
            **more,
        }

    artists = [{"id": mbid(number), "name": name} for number, name in enumerate(_ARTISTS, 1)]
    links = [
        link("https://www.discogs.com/artist/3840", "discogs"),
        link("https://open.spotify.com/artist/x"),
    ]
    artists[0] |= {"relations": links}
    artists[1] |= {"disambiguation": "UK"}
    artists[2] |= {"disambiguation": "US"}
    artists[4] |= {"aliases": [{"name": "Björk Guðmundsdóttir"}]}
    artists[9] |= {"aliases": [{"name": "ウタダ"}]}
    airbag, band = song(301, "Airbag", "Radiohead", isrcs=["GBAYE9700001"]), credit("Radiohead")
    from_us = {"artist-credit": [{"name": "N.", "artist": {"id": mbid(3)}}]}
    lines = {
        "artist": artists,
        "label": [{"id": mbid(50), "name": "Straße"}],
        "area": [{"id": mbid(51), "name": "Istanbul"}],
        "work": [{"id": mbid(52), "title": "Lucky", "iswcs": ["T-010.466.720-3"]}],
        "release": [
            album(101, "OK Computer", band, airbag, discs=[{"id": DISC_ID}], barcode="724385522925"),
            album(102, "Best Of", band, airbag, song(300, "Airbag", "Radiohead", isrcs=["GBAYE9700002"])),
            album(103, "Nevermind", from_us, song(302, "Airbag (live)", "Radiohead")),
            album(104, "Back in Black", credit("AC/DC"), song(303, "America", "Simon & Garfunkel")),
            album(105, "Meteora", credit("Linkin Park"), song(304, "Don’t Stay", "Linkin Park")),
            album(106, "Collision", credit("JAY‐Z"), song(305, "Numb", "JAY‐Z", "Linkin Park")),
            album(107, "Abbey Road", credit("The Beatles"), song(306, "Something (2019 mix)", "The Beatles")),
        ],
    }
    folder.mkdir()
    for kind, entities in lines.items():
        # "type-id" shows that these are a dump's lines.
        content = b"\n".join(encode(each | {"type-id": None}) for each in entities)
        (folder / f"{kind}.jsonl").write_bytes(content)
    return folder


def retyped(name, rnd):
    """Without case and accents. Its punctuation is left out, or typed as spaces."""
    gap, letters = rnd.choice(["", " "]), ""
    for character in unicodedata.normalize("NFD", name.lower()):
        if unicodedata.category(character)[0] in "PS":
            letters += gap
        elif not "\u0300" <= character <= "\u036f":
            letters += character
    return letters if letters.strip() else name


def with_slip(name, rnd):
    at, letter = rnd.randrange(len(name) - 1), rnd.choice(string.ascii_lowercase)
    head, tail = name[:at], name[at:]
    return head + rnd.choice([tail[1:], letter + tail[1:], letter + tail, tail[1] + tail[0] + tail[2:]])


def quality(site, samples):
    """For a database that has the real records. A namesake counts as found."""
    rnd, entities, listens = random.Random(1), [], set()
    for path in sorted([*samples.glob("dump/*"), *samples.glob("other-types/*")]):
        for line in map(json.loads, path.read_bytes().splitlines()):
            entities.append((path.stem, line.get("name") or line["title"]))
            tracks = [track for medium in line.get("media") or () for track in medium.get("tracks") or ()]
            listens |= {track["recording"]["id"] for track in tracks if track.get("recording")}
    query = (
        "SELECT artist_credit, name FROM musicbrainz.recordings WHERE mbid = ANY (%s::uuid[]) ORDER BY mbid"
    )
    listens = [each for each in site.sql(query, [list(listens)]) if all(each)]
    entities += [("recording", title) for _, title in listens]

    with site.connect() as connection:

        def is_found(typed, name):
            hits = connection.execute("SELECT name FROM musicbrainz.search(%s, NULL, 5)", [typed])
            return _plain(name) in [_plain(each) for (each,) in hits]

        def match(artist, title):
            return connection.execute(
                "SELECT FROM musicbrainz.match_recording(%s, %s)", [artist, title]
            ).rowcount

        artists = [name for kind, name in entities if kind == "artist" and len(name) > 4]
        others = [(rnd.choice(listens)[0], title) for _, title in listens]
        others = [
            (artist, title)
            for artist, title in others
            if not any(_overlap(artist, by) and _overlap(title, own) for by, own in listens)
        ]
        outcomes = {
            "retyped names in the first five": [is_found(retyped(name, rnd), name) for _, name in entities],
            "artists with a slip in the first five": [
                is_found(with_slip(each, rnd), each) for each in artists * 3
            ],
            "listens matched": [
                match(retyped(artist, rnd), retyped(title, rnd)) for artist, title in listens
            ],
            "others' titles unmatched": [not match(*each) for each in others],
        }
    return {f"% of {case}": 100 * sum(results) / len(results) for case, results in outcomes.items()}


def _plain(name):
    return "".join(filter(str.isalnum, unicodedata.normalize("NFD", name.lower()))) or name


def _overlap(one, other):
    return _plain(one)[:4] == _plain(other)[:4]
