"""docs/queries.md, as it is printed."""

from uuid import UUID

from tests.support.messages import mbid
from tests.support.queries import BAND, GUEST, PRODUCER, documented_queries, write_examples

MERGED = "4bd31567-70a8-4007-9ac6-3c68c7fc3d45"
ANSWERS = [
    [("1997-05", "OK Computer", "Album"), ("2000", "Kid A", "Album"), ("", "Lost", "Album")],
    [
        (1, "1", "Airbag", 31000, UUID(BAND), "Radiohead", None),
        (1, "2", "Lucky", 32000, UUID(BAND), "Radio Head", " & "),
        (1, "2", "Lucky", 32000, UUID(PRODUCER), "Nigel", ""),
    ],
    [("OK Computer", "Radiohead", "1997", "GB")],
    [("OK Computer", "Radiohead")],
    [("CDNODATA 02", "OK Computer", "1997")],
    [("Airbag", "Radiohead", "OK Computer", "1997"), ("Airbag", "Radiohead", "Mixtape", "2001")],
    [("Duet", "Thom Yorke & Björk")],
    [("producer", "Nigel Godrich"), ("writer", "Thom Yorke")],
    [
        ("release group", "OK Computer", "Radiohead"),
        ("release", "OK Computer", "Radiohead"),
        ("work", "Airbag", None),
    ],
    [("1998", "OK Computer"), ("2001", "Kid A")],
    [
        (
            ["rock", "art rock"],
            "https://www.discogs.com/artist/3840",
            "https://www.wikidata.org/wiki/Q1",
            "https://open.spotify.com/artist/x",
        )
    ],
    [("release-group", "OK Computer", "Radiohead"), ("release", "OK Computer", "Radiohead")],
    [("Björk", UUID(GUEST))],
    [("1", "Airbag", "https://open.spotify.com/track/y")],
    [("artist", UUID(BAND))],
    [("samples", "Lucky", "Radio Head & Nigel"), ("is remixed as", "Duet", "Thom Yorke & Björk")],
    [("airbag - remastered", "Airbag", UUID(mbid(31))), ("Wonderwall", None, None)],
    [("Radiohead",)],
    [(UUID(MERGED), UUID(BAND))],
    [("Thom Yorke", [], None, None)],
]
ID, OTHER, TEXT = "md5(n::text)::uuid", "md5((n / 3)::text)::uuid", "n::text"
FILLING = {
    "artists (mbid, name, aliases)": f"{ID}, {TEXT}, '[]'",
    "labels (mbid, name)": f"{ID}, {TEXT}",
    "works (mbid, name)": f"{ID}, {TEXT}",
    "series (mbid, name)": f"{ID}, {TEXT}",
    "release_groups (mbid, name, artist_mbids)": f"{ID}, {TEXT}, ARRAY[{OTHER}]",
    "releases (mbid, name, barcode)": f"{ID}, {TEXT}, {TEXT}",
    "recordings (mbid, name, artist_mbids, isrcs)": f"{ID}, {TEXT}, ARRAY[{OTHER}], ARRAY[{TEXT}]",
    "tracks (release_mbid, recording_mbid)": f"{OTHER}, {ID}",
    "redirects": f"{ID}, 'work', {OTHER}",
    "release_labels": f"{ID}, {OTHER}, {TEXT}",
    "series_items (series_mbid, mbid)": f"{OTHER}, {ID}",
    "external_links (mbid, entity_type, service_name, url)": f"{OTHER}, 'artist', 'x', {TEXT}",
    "relationships (source_mbid, target_mbid, source_entity_type, target_entity_type, relationship_type)": (
        f"{ID}, {OTHER}, 'artist', 'work', 'writer'"
    ),
}


def test_each_gives_its_answer_by_an_index_in_a_large_database(site):
    queries = documented_queries()
    site.command("load", write_examples(site.folder / "examples"))
    for table, values in FILLING.items():
        site.sql(f"INSERT INTO musicbrainz.{table} SELECT {values} FROM generate_series(1, 30000) AS n")
    site.command("migrate", "--search")
    site.sql(f"INSERT INTO musicbrainz.redirects VALUES ('{MERGED}', 'artist', '{BAND}')")
    site.sql(
        f"INSERT INTO musicbrainz.changes (entity_type, mbid, change)"
        f" VALUES ('artist', '{MERGED}', 'removed')"
    )
    site.sql("VACUUM ANALYZE")
    by_mbid = queries[5].replace(
        "isrcs @> ARRAY['GBAYE9700001']", "mbid = '00000000-0000-0000-0000-00000000001f'"
    )
    cases = [*zip(queries, ANSWERS, strict=True), (by_mbid, ANSWERS[5])]
    for query, answer in cases:
        assert site.sql(query) == answer
        plan = "\n".join(line for (line,) in site.sql(f"EXPLAIN {query}"))
        assert "Seq Scan" not in plan.replace("Seq Scan on changes", ""), query + plan
