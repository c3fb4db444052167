"""`musicbrainz.search` and `match_recording`, and switching them on and off."""

import json
import subprocess

import psycopg
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from psycopg.conninfo import make_conninfo

from procs.runtime.database import connection_parameters
from tests.support.messages import mbid, record
from tests.support.needs import real_records
from tests.support.searching import DISC_ID, quality, write_names

OURS = """
    SELECT (SELECT count(*) FROM pg_proc WHERE proname ~ '^(search|match_rec)' AND pronamespace <> 11),
        (SELECT count(*) FROM pg_indexes WHERE indexname ~ '_search_'),
        (SELECT count(*) - 1 FROM pg_extension)
"""
FIRST_HITS = {
    "bjork": "Björk",
    "BJÖRK GUÐMUNDSDÓTTIR": "Björk",
    "gudmundsdottir": "Björk",
    "dont stay": "Don’t Stay",
    "Don't Stay": "Don’t Stay",
    "don t stay linkin": "Don’t Stay",
    "ac dc": "AC/DC",
    "acdc": "AC/DC",
    "acdc back in black": "Back in Black",
    "black ac/dc": "Back in Black",
    "simon and garfunkel": "Simon & Garfunkel",
    "simon garfunkel": "Simon & Garfunkel",
    "garfunkel and simon": "Simon & Garfunkel",
    "simon an": "Simon & Garfunkel",
    "jay-z": "JAY‐Z",
    "!!!": "!!!",
    "宇多田ヒカル": "宇多田ヒカル",
    "宇多": "宇多田ヒカル",
    "ｳﾀﾀﾞ": "宇多田ヒカル",
    "КИНО": "Кино",
    "кинно": "Кино",
    "ΟΔΥΣΣΕΑΣ": "Οδυσσέας",
    "ISIK": "Işık",
    "İstanbul": "Istanbul",
    "strasse": "Straße",
    "radiohead ok computer": "OK Computer",
    "computer radiohead ok": "OK Computer",
    "ok compu": "OK Computer",
    "radiohead ok c": "OK Computer",
    "compu": "OK Computer",
    "betles": "The Beatles",
    "the baetles": "The Beatles",
    "beatles": "The Beatles",
    "garfunkle": "Simon & Garfunkel",
    "simon-and-garfunkel": "Simon & Garfunkel",
    "nirvna": "Nirvana",
    "radiohaed ok computer": "OK Computer",
    "ok computer radiohed": "OK Computer",
}
MATCHES = {
    ("linkin park", "DONT STAY"): "Don’t Stay",
    ("Linkin Park", "Don't Stay (Remastered 2011)"): "Don’t Stay",
    ("Linkin Park", "Don't Stay - 2011 Remaster"): "Don’t Stay",
    ("Linkin Park", "Don't Stay - Live"): "Don’t Stay",
    ("Linkin Park", "Don't Stay [feat. Nobody] (Live)"): "Don’t Stay",
    ("Linkin Park feat. Nobody", "Don't Stay"): "Don’t Stay",
    ("Linkin Park, Nobody", "Don't Stay"): "Don’t Stay",
    ("Beatles", "Something"): "Something (2019 mix)",
    ("Beatles feat. X", "Something (Live at Foo (1997))"): "Something (2019 mix)",
    ("Beatles, The", "Something"): "Something (2019 mix)",
    ("Jay-Z/Nobody", "Numb"): "Numb",
    ("Simon & Garfunkel;Nobody", "America"): "America",
    ("Jay Z", "Numb"): "Numb",
    ("Jay-Z", "Numb ft. Linkin Park"): "Numb",
    ("Jay-Z & Linkin Park", "Numb"): "Numb",
    ("Simon and Garfunkel feat. X", "America"): "America",
    ("Radiohead", "Airbag (live)"): "Airbag (live)",
    ("Radiohead", "Airbag"): "Airbag",
    ("Radiohead", "Airbag (Part 2)"): None,
    ("Radiohead", "Numb"): None,
    ("Radiohead", "Air"): None,
    ("Radio", "Airbag"): None,
    ("Simon", "America"): None,
    ("", ""): None,
    (None, "Airbag"): None,
}


@pytest.fixture
def named(site):
    site.command("load", "--search", write_names(site.folder / "names"))
    return site


def names(connection, query, *more):
    arguments = ", ".join(["%s"] * (1 + len(more)))
    rows = connection.execute(f"SELECT name FROM musicbrainz.search({arguments})", [query, *more])
    return [name for (name,) in rows]


def assert_all_is_found(connection):
    assert {typed: (names(connection, typed) or [None])[0] for typed in FIRST_HITS} == FIRST_HITS
    query = "SELECT min(name), count(*) FROM musicbrainz.match_recording(%s, %s)"
    matched = {listen: connection.execute(query, listen).fetchone() for listen in MATCHES}
    assert matched == {listen: (name, int(bool(name))) for listen, name in MATCHES.items()}


@pytest.mark.parametrize("locale", ["LOCALE 'C'", "LOCALE 'C' LOCALE_PROVIDER icu ICU_LOCALE 'tr-TR'"])
def test_an_owner_who_is_no_superuser_gets_the_same_under_any_locale_and_after_a_restore(
    site, programs, locale
):
    owner, reader = f"{site.name}_owner", f"{site.name}_reader"
    own, restored = f"{site.name}_own", f"{site.name}_restored"

    def address(user, database):
        login = {"user": user, "password": "x", "dbname": database, "options": "-c search_path="}
        return make_conninfo(**connection_parameters(site.settings) | login)

    site.administer(f"CREATE ROLE {owner} LOGIN PASSWORD 'x'; CREATE ROLE {reader} LOGIN PASSWORD 'x'")
    try:
        for name in (own, restored):
            provider = "" if "PROVIDER" in locale else "LOCALE_PROVIDER libc"
            site.administer(f"CREATE DATABASE {name} OWNER {owner} TEMPLATE template0 {locale} {provider}")
        site.command("load", write_names(site.folder / "names"), "--database", address(owner, own))
        with psycopg.connect(address(owner, own)) as connection:
            connection.execute(f"GRANT USAGE ON SCHEMA musicbrainz TO {reader}")
            connection.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA musicbrainz TO {reader}")
        refused = site.command("migrate", "--search", "--database", address(reader, own), status=1)
        assert "as the tables' owner" in refused.stderr
        site.command("migrate", "--search", "--database", address(owner, own))
        dump = subprocess.check_output([programs / "bin/pg_dump", "-Fc", address(owner, own)])
        restore = [programs / "bin/pg_restore", "--exit-on-error", "-d", address(owner, restored)]
        subprocess.run(restore, input=dump, check=True)
        for name in (own, restored):
            with psycopg.connect(address(reader, name)) as connection:
                connection.read_only = True
                assert_all_is_found(connection)
    finally:
        for name in (own, restored):
            site.administer(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        site.administer(f"DROP ROLE {owner}, {reader}")


def test_identifiers_types_and_limits(named):
    named.sql(f"INSERT INTO musicbrainz.redirects VALUES ('{mbid(999)}', 'artist', '{mbid(1)}')")
    named.sql(f"INSERT INTO musicbrainz.redirects VALUES ('{mbid(52)}', 'work', '{mbid(998)}')")
    found = {
        "Radiohead": [
            *(
                mbid(1),
                f" {mbid(1).upper()}\n",
                mbid(999),
                f"https://beta.musicbrainz.org/artist/{mbid(999)}/works?x",
            ),
            *("https://www.discogs.com/de/artist/3840-Radiohead", "http://open.spotify.com/artist/x?si=1"),
        ],
        "Airbag": [
            "GBAYE9700001",
            "gb-aye-97-00001",
            "https://musicbrainz.org/isrc/GBAYE9700001",
            mbid(5001),
        ],
        "Lucky": ["T-010.466.720-3", "t0104667203", mbid(52)],
        "OK Computer": ["724385522925", "0724385522925", "7 24385 52292 5", DISC_ID],
    }
    with named.connect() as connection:
        for name, identifiers in found.items():
            assert {each: names(connection, each) for each in identifiers} == {
                each: [name] for each in identifiers
            }
        assert names(connection, "radiohead", ["recording"], 50) == ["Airbag", "Airbag", "Airbag (live)"]
        assert names(connection, mbid(1), ["label"]) == names(connection, "radiohead", None, 0) == []
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="release-group"):
            names(connection, "radiohead", ["albums"])


def test_an_exact_name_comes_first_and_then_the_namesake_with_more_releases(named):
    query = "SELECT name, disambiguation FROM musicbrainz.search('nirvana')"
    assert named.sql(query) == [("Nirvana", "US"), ("Nirvana", "UK"), ("Nirvana 2002", None)]
    assert named.value("SELECT mbid::text FROM musicbrainz.match_recording('Radiohead', 'Airbag')") == mbid(
        301
    )


def test_the_obvious_answer_is_not_lost_among_namesakes_and_no_table_is_scanned(named):
    named.sql(
        """
        INSERT INTO musicbrainz.recordings (mbid, name, artist_credit, isrcs)
        SELECT md5(n::text)::uuid, 'Intro', 'Band ' || n, '{}'::text[] FROM generate_series(1, 5000) AS n
        UNION ALL SELECT md5('a' || n)::uuid, 'Intro ' || n, 'The xx', '{}' FROM generate_series(1, 500) AS n
        UNION ALL SELECT md5('theirs')::uuid, 'Intro', 'The xx', '{GBBKS0900059}'
        """
    )
    named.sql(
        "INSERT INTO musicbrainz.tracks (release_mbid, recording_mbid)"
        " SELECT md5('')::uuid, md5('theirs')::uuid"
    )
    with named.connect() as connection, connection.transaction():
        for typed in ("the xx intro", "intro the xx", "xx intro", "intro"):
            first = connection.execute(
                "SELECT name, artist_credit FROM musicbrainz.search(%s)", [typed]
            ).fetchone()
            assert first == ("Intro", "The xx"), typed
        assert_all_is_found(connection)
        assert (
            connection.execute("SELECT relname FROM pg_stat_xact_user_tables WHERE seq_scan > 0").fetchall()
            == []
        )


def test_a_query_folds_only_a_bounded_number_of_names(named):
    for table in ("artists", "recordings"):
        named.sql(
            f"INSERT INTO musicbrainz.{table} (mbid, name)"
            " SELECT md5(n::text)::uuid, 'Intro ' || n % 2 * n FROM generate_series(1, 6000) AS n"
        )
    named.sql("ANALYZE")
    for typed in ("i", "intr", "intro 0", "a first query", "intro 1x"):
        with named.connect() as connection, connection.transaction():
            connection.execute("SET LOCAL track_functions = 'pl'")
            names(connection, typed)
            query = "SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = 'search_fold'"
            assert connection.execute(query).fetchone()[0] < 1000, typed


def test_any_text_can_be_stored_and_asked_for(named):
    texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=30)
    with named.connect() as connection:

        @settings(max_examples=60)
        @given(texts)
        @example("&|!<->():*'\"\\%_")
        @example("ﷺ" * 35_000)
        @example("".join(map(chr, range(0x20000, 0x26000))))
        @example("the a " * 17_000)
        @example("(live " * 17_000)
        def check(text):
            with connection.transaction(force_rollback=True):
                connection.execute(
                    "INSERT INTO musicbrainz.recordings (mbid, name, artist_credit, aliases)"
                    " VALUES (%s, %s, %s, %s)",
                    [mbid(77), text, text, json.dumps([{"name": text}, {"name": 1}, 2])],
                )
                [(key,)] = connection.execute("SELECT musicbrainz.search_key(%s)", [text])
                matched = connection.execute(
                    "SELECT name FROM musicbrainz.match_recording(%s, %s)", [text, text]
                )
                assert matched.fetchall() == [(text,)] * bool(key)
                assert (text in names(connection, text)) == bool(key) or len(text) > 2000

        check()


def test_real_names_are_found_as_people_type_them(site):
    samples = real_records()
    site.command("load", "--search", samples / "dump", samples / "other-types")
    figures = quality(site, samples)
    assert figures["% of retyped names in the first five"] >= 99
    assert figures["% of artists with a slip in the first five"] >= 95
    assert figures["% of listens matched"] == 100
    assert figures["% of others' titles unmatched"] >= 99


def test_it_is_off_until_it_is_asked_for_follows_the_service_and_can_be_removed(site):
    folder = write_names(site.folder / "names")
    site.command("load", folder, "--type", "artists")
    assert site.sql(OURS) == [(0, 0, 0)]
    assert "migrate --search" in site.command("search", "bjork", status=1).stderr

    assert "expect about" in site.command("load", folder, "--type", "labels,releases", "--search").stderr
    built = site.sql(OURS)
    site.command("load", folder)
    assert "indexes for search" not in site.command("migrate").stderr
    assert site.sql(OURS) == built != [(0, 0, 0)]

    service = site.start(DATA_TYPES="labels")
    site.publish("labels", [record(7, name="Évil\x1b[2J Records")])
    service.wait_until("labels", inserted=1)
    assert "Évil\\x1b[2J Records" in site.command("search", "evil", "2j", "--type", "label").stdout
    [hit] = json.loads(site.command("search", "nirvana", "--limit", "1", "--json").stdout)["results"]
    assert (hit["entity_type"], hit["mbid"], hit["disambiguation"]) == ("artist", mbid(3), "US")
    assert "Nothing" in site.command("search", "", status=1).stderr

    site.sql("DROP INDEX musicbrainz.catalogue_labels_search_name")
    assert "not built yet" in site.command("search", "evil", status=1).stderr
    site.sql("CREATE VIEW mine AS SELECT * FROM musicbrainz.search('x')")
    assert "view mine depends" in site.command("migrate", "--no-search", status=1).stderr
    site.sql("DROP VIEW mine")
    site.command("migrate", "--no-search")
    assert site.sql(OURS) == [(0, 0, 0)]


def test_match_writes_a_csv_out_again_in_any_usual_form(named):
    def matched(text, *options, **how):
        (named.folder / "listens.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return named.command("match", "listens.csv", *options, **how)

    done = matched('Track Name,Artist Name(s),Plays\nairbag,radiohead,-1\n=1+1,"A, ""B""",@x\n')
    assert done.stdout.splitlines() == [
        "Track Name,Artist Name(s),Plays,recording_mbid,recording_name,recording_artist_credit,score",
        f"airbag,radiohead,-1,{mbid(301)},Airbag,Radiohead,1.0",
        '\'=1+1,"A, ""B""",\'@x,,,,',
    ]
    assert "Matched 1 of 2" in done.stderr
    for text, *options in [
        ("\ufeffMy listens\r\n\r\n ARTIST ; title\r\n;\r\nRadiohead ; Airbag\0;\r\n",),
        ("uts\tartist\tartist_mbid\ttrack\r1\tRadiohead\t\tAirbag",),
        ('artist\ttitle\nRadiohead\t"Air"bag',),
        ("Radio, head\tAirbag", "--artist", "1", "--title", "2"),
        ("wer,was\nRadiohead,Airbag", "--artist", "Wer", "--title", "was"),
        ("Radiohead,OK Computer,Airbag,2020\n", "--artist", "1", "--title", "3"),
    ]:
        result = json.loads(matched(text, "--json", *options).stdout)
        assert [each["recording"]["mbid"] for each in result["results"]] == [mbid(301)]
    for text, cause in [
        ("Radiohead,Airbag\n", "--artist and --title"),
        ("artist,title\nTyler, The Creator,Yonkers\n", "row 2: it has more cells"),
        ('artist,title\nA,"B\nC,D\n', "quote"),
        ("artist,title\nBjörk,Jóga\n".encode("utf-16"), "save it as UTF-8"),
    ]:
        assert cause in matched(text, status=2).stderr
