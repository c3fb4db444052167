import codecs
import gzip
import hashlib
import json
import lzma

import pytest

from db.data_types import ARTISTS, DATA_TYPES, LABELS
from procs.dumps.reader import read_messages
from procs.dumps.sources import find_sources
from procs.dumps.translate import translator
from procs.errors import Failure
from tests.support.dumps import archive, lines_of
from tests.support.messages import TYPES, encode, file_complete, mbid, record
from tests.support.needs import real_records
from tests.support.workload import generate

DUMP = generate(400, seed=1)
LINES = lines_of("artists", DUMP["artists"])
ARCHIVE = archive("artist", LINES)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (path := tmp_path / "dümp folder" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        [source], _ = find_sources([tmp_path / "dümp folder"], None)
        runs = list(read_messages(source, **options))
        return [json.loads(body) for run in runs for _, body in run.messages], [
            b for r in runs for b in r.bad_lines
        ]

    return read


def spelled_alike(messages):
    return json.loads(json.dumps(messages).replace('"release_group"', '"release-group"'))


@pytest.mark.parametrize("kind", TYPES)
def test_the_real_dump_translates_to_the_real_messages(read, kind):
    dump = (real_records() / f"dump/{kind[:-1]}.jsonl").read_bytes()
    expected = [
        json.loads(line) for line in (real_records() / f"messages/{kind}.jsonl").read_bytes().splitlines()
    ]
    assert read(f"{kind[:-1]}.jsonl", dump) == (expected, [])


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "artist.tar.xz": ARCHIVE,
        "ARTIST.TAR.XZ": ARCHIVE,
        "artist.tar": lzma.decompress(ARCHIVE),
        "artist.jsonl.xz": lzma.compress(LINES[:999]) + lzma.compress(LINES[999:]),
        "artist.jsonl.gz": gzip.compress(LINES),
        "mbdump/artist": LINES,
        "artist/mbdump/artist": LINES + b"\n",
        "Artist.JSONL": codecs.BOM_UTF8 + b"\r\n" + LINES.replace(b"\n", b" \r\n\r\n"),
        "artist.json": LINES.replace(b"\n", b"\r"),
        "artists.jsonl": b"\n".join(map(encode, [*DUMP["artists"], file_complete(1)])),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_a_file_gives_the_same_messages(read, name, content):
    assert read(name, content) == (DUMP["artists"], [])


def test_bad_lines_are_reported_with_their_numbers_and_the_rest_go_on(read):
    good = LINES.split(b"\n")[0]
    lines = [
        b"{",
        good,
        b"",
        b'{"id": "x", "name": "y"}',
        good.replace(b'"sort-name":', b'"sort-name":1,"a":'),
        b"x" * 3 * 2**20,
        good,
    ]
    messages, bad = read("artist.jsonl", b"\n".join(lines), longest=2 * 2**20)
    assert len(messages) == 2
    assert bad == [
        (1, "not valid JSON"),
        (4, "id: no valid MBID"),
        (5, "sort-name: expected str | null, got int"),
        (6, "longer than the limit of 2,097,152 bytes"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("artist.tar.xz", ARCHIVE[: len(ARCHIVE) // 2], "truncated"),
        ("artist.tar.xz", ARCHIVE[:-8], "truncated"),
        ("artist.tar", lzma.decompress(ARCHIVE)[:9000], "truncated"),
        ("artist.tar.xz", ARCHIVE[:500] + b"oops" + ARCHIVE[504:], "corrupt"),
        ("artist.jsonl.gz", gzip.compress(LINES)[:-20], "truncated"),
        ("label.tar.xz", ARCHIVE, "holds mbdump/artist, not mbdump/label"),
        ("label.jsonl", LINES, "holds artists, not labels"),
        ("labels.jsonl", encode(DUMP["artists"][0]), "holds artists, not labels"),
        ("release.jsonl", encode({"id": mbid(1), "title": "x", "video": False}), "holds recordings"),
        ("artist.tar.xz", b"<html>Not found</html>", "wrong format"),
        ("mbdump/artist", b"1\t2\tname\n" * 500, "wrong format"),
        ("artist.json", json.dumps(DUMP["artists"], indent=1).encode(), "wrong format"),
        ("artist.jsonl", LINES.decode().encode("utf-16"), "UTF-16"),
        ("artist.jsonl", b"\n", "no records"),
        ("recording.tar.xz", ARCHIVE, "no dump file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(Failure, match=cause):
        read(name, content)


@pytest.mark.parametrize("first", [record(1, type="other"), {"id": "none", "sort-name": "x"}])
def test_a_bad_first_line_does_not_decide_the_format(read, first):
    messages, bad = read("artists.jsonl", b"\n".join(map(encode, [first, *DUMP["artists"]])))
    assert (messages, len(bad)) == (DUMP["artists"], 1)


def test_the_checksum_is_compared(read, tmp_path):
    assert read("artist.tar.xz", ARCHIVE)[0]
    sums = tmp_path / "dümp folder/SHA256SUMS"
    sums.write_text(f"\ufeff{hashlib.sha256(ARCHIVE).hexdigest().upper()} *artist.tar.xz\r\n\r\n")
    assert read("artist.tar.xz", ARCHIVE)[0]
    with pytest.raises(Failure, match="SHA256SUMS"):
        read("artist.tar.xz", archive("artist", LINES + b"\n"))
    sums.write_text("")
    with pytest.raises(Failure, match="SHA256SUMS is empty"):
        read("artist.tar.xz", ARCHIVE)


@pytest.mark.parametrize(
    ("urls", "expected"),
    [
        (
            [
                "https://www.discogs.com/artist/1",
                "http://discogs.com/label/2-Slug",
                "https://discogs.com/label/3",
            ],
            2,
        ),
        (["https://notdiscogs.com/label/1", "https://www.discogs.com/label/4AD"], None),
    ],
)
def test_the_discogs_id_comes_from_the_first_url_that_fits(urls, expected):
    relations = [{"type": "discogs", "target-type": "url", "url": {"resource": url}} for url in urls]
    message = json.loads(translator(LABELS)(encode(record(1, type=None, relations=relations))))
    assert (message["discogs_label_id"], message["external_links"]) == (expected, [])


def test_a_relation_to_a_kind_of_entity_that_we_do_not_know_keeps_its_target():
    relations = [{"type": "x", "target-type": "mood", "mood": {"id": mbid(2)}}]
    message = json.loads(translator(ARTISTS)(encode(record(1, relations=relations))))
    assert message["relations"][0]["target_mbid"] == mbid(2)


@pytest.mark.parametrize("kind", TYPES)
def test_generated_records_survive_the_round_trip(kind):
    lines = lines_of(kind, DUMP[kind]).split(b"\n")
    assert spelled_alike([json.loads(translator(DATA_TYPES[kind])(line)) for line in lines]) == DUMP[kind]
