"""The queries of docs/queries.md, and a few lines that have the names they ask about."""

import re

from tests.support.messages import encode, mbid
from tests.support.site import ROOT

BAND, SINGER, PRODUCER, GUEST, RAPPER, LABEL, WORK, SERIES = map(mbid, range(1, 9))


def documented_queries():
    return re.findall(r"```sql\n(.*?)```", (ROOT / "docs/queries.md").read_text(), re.DOTALL)


def write_examples(folder):
    def credit(*parts):
        joins = [" & "] * (len(parts) - 1) + [""]
        pairs = zip(parts, joins, strict=True)
        return {"artist-credit": [{"name": n, "joinphrase": j, "artist": {"id": i}} for (n, i), j in pairs]}

    def related(name, kind, target, direction="forward", **details):
        return {"type": name, "target-type": kind, kind: {"id": target}, "direction": direction, **details}

    def linked(name, url):
        return {"type": name, "target-type": "url", "url": {"resource": url}}

    def track(position, number, title, by, **details):
        recording = {"id": mbid(number), "title": title, **by, **details}
        place = {"position": position, "number": str(position), "length": 1000 * number}
        return {"id": mbid(100 * position + number), "title": title, "recording": recording, **place, **by}

    def in_series(number, place):
        numbering = {"ordering-key": place, "attribute-values": {"number": str(1990 + place)}}
        return related("part of", "release_group", mbid(number), "backward", **numbering)

    band, duet = credit(("Radiohead", BAND)), credit(("Thom Yorke", SINGER), ("Björk", GUEST))
    of_airbag = [
        linked("free streaming", "https://open.spotify.com/track/y"),
        related("samples material", "recording", mbid(32)),
        related("remix", "recording", mbid(33), "backward"),
    ]
    airbag = track(1, 31, "Airbag", band, isrcs=["GBAYE9700001"], relations=of_airbag)
    links = [
        linked("discogs", "https://www.discogs.com/artist/3840"),
        linked("wikidata", "https://www.wikidata.org/wiki/Q1"),
        linked("free streaming", "https://open.spotify.com/artist/x"),
    ]
    genres = [{"name": "art rock", "count": 2}, {"name": "rock", "count": 9}]
    lines = {
        "artist": [
            {"id": BAND, "name": "Radiohead", "genres": genres, "relations": links},
            {"id": SINGER, "name": "Thom Yorke", "relations": [related("member of band", "artist", BAND)]},
            {
                "id": PRODUCER,
                "name": "Nigel Godrich",
                "relations": [related("producer", "recording", mbid(31))],
            },
            {"id": GUEST, "name": "Björk"},
            {"id": RAPPER, "name": "JAY‐Z", "aliases": [{"name": "Shawn Carter"}]},
        ],
        "label": [{"id": LABEL, "name": "Parlophone"}],
        "release-group": [
            {"id": mbid(number), "title": title, "primary-type": "Album", "first-release-date": date, **band}
            for number, title, date in (
                (11, "Kid A", "2000"),
                (12, "Lost", ""),
                (13, "OK Computer", "1997-05"),
            )
        ],
        "release": [
            {
                "id": mbid(21),
                "title": "OK Computer",
                "release-group": {"id": mbid(13)},
                "barcode": "724385522925",
                "date": "1997",
                **band,
                "country": "GB",
                "label-info": [{"catalog-number": "CDNODATA 02", "label": {"id": LABEL}}],
                "media": [
                    {
                        "position": 1,
                        "tracks": [
                            track(2, 32, "Lucky", credit(("Radio Head", BAND), ("Nigel", PRODUCER))),
                            airbag,
                        ],
                    }
                ],
            },
            {
                "id": mbid(22),
                "title": "Mixtape",
                "date": "2001",
                **duet,
                "media": [{"position": 1, "tracks": [airbag, track(2, 33, "Duet", duet)]}],
            },
        ],
        "work": [
            {
                "id": WORK,
                "title": "Airbag",
                "relations": [
                    related("performance", "recording", mbid(31), "backward"),
                    related("writer", "artist", SINGER, "backward"),
                ],
            }
        ],
        "series": [
            {
                "id": SERIES,
                "name": "Grammy Award for Best Alternative Music Album",
                "relations": [in_series(11, 11), in_series(13, 8), related("part of", "series", mbid(9))],
            }
        ],
    }
    folder.mkdir()
    for kind, entities in lines.items():
        # "sort-name" shows that these are a dump's lines.
        (folder / f"{kind}.jsonl").write_bytes(
            b"\n".join(encode(each | {"sort-name": ""}) for each in entities)
        )
    return folder
