import codecs
import gzip
import hashlib
import json
import lzma
import random

import pytest

from db.model.data_types import ALL_TYPES, ARTISTS, LABELS
from db.model.versions import DumpVersion
from procs.dumps.finding import Wanted, find_sources
from procs.dumps.sources import as_dumps
from procs.dumps.translate import translator
from procs.runtime.errors import Failure
from tests.support.dump_packing import reordered
from tests.support.dumps import archive, lines_of
from tests.support.messages import TYPES, encode, file_complete, mbid, record
from tests.support.needs import real_records
from tests.support.reading import read_source
from tests.support.workload import generate

EVERYTHING = Wanted(ALL_TYPES.values())
DUMP = generate(400, seed=1)
LINES = lines_of("artists", DUMP["artists"])
ARCHIVE = archive("artist", LINES)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (path := tmp_path / "dümp folder" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        [source] = find_sources([str(tmp_path / "dümp folder")], EVERYTHING).sources
        good, bad = read_source(source)
        return [json.loads(each.body) for each in good], [(each.number, each.reason) for each in bad]

    return read


def translated(data_type, entity):
    return json.loads(translator(data_type)(encode(entity)).body)


def test_the_real_dump_translates_to_the_real_messages_but_says_which_links_have_ended(read, tmp_path):
    ended_links = 0
    for kind in TYPES:
        name = f"{kind[:-1]}.jsonl"
        messages, bad = read(name, (real_records() / "dump" / name).read_bytes())
        (tmp_path / "dümp folder" / name).unlink()
        expected = (real_records() / f"messages/{kind}.jsonl").read_bytes().splitlines()
        for message in messages:
            ended_links += sum(link.pop("ended", False) for link in message["external_links"])
        assert (messages, bad) == (list(map(json.loads, expected)), [])
    assert ended_links == 32


@pytest.mark.parametrize("name", [*(f"dump/{kind[:-1]}" for kind in TYPES), "other-types/recording"])
def test_a_line_gives_the_same_bytes_and_hashes_in_any_key_order(name):
    translate = translator(ALL_TYPES[name.partition("/")[2] + "s"], with_catalogue=True)
    for line in (real_records() / f"{name}.jsonl").read_bytes().splitlines():
        one, other = translate(line), translate(encode(reordered(json.loads(line), random.Random(1))))
        assert (one.body, one.catalogue.digest) == (other.body, other.catalogue.digest)


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "artist.tar.xz": ARCHIVE,
        "ARTIST.TAR.XZ": ARCHIVE,
        "artist (1).tar.xz": archive("artist", LINES, block_size=700),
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


def test_bad_lines_are_reported_with_their_numbers_and_the_rest_go_on(read, monkeypatch):
    monkeypatch.setattr("procs.dumps.lines.LONGEST_LINE", 2 * 2**20)
    good = LINES.split(b"\n")[0]
    lines = [
        b"{",
        good,
        b"",
        b'{"id": "x", "name": "y"}',
        good.replace(b'"sort-name":', b'"sort-name":1,"a":'),
        b"x" * 9 * 2**20,
        good,
    ]
    messages, bad = read("artist.jsonl", b"\n".join(lines))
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
        ("notes.tar.xz", ARCHIVE, "no dump file"),
        ("artist.tar.zst", b"\x28\xb5\x2f\xfd" + bytes(20), "zstd"),
        ("artist.tar.xz.part", ARCHIVE[:900], "truncated"),
        ("mbdump.tar.bz2", b"BZh", "download the JSON dumps"),
        ("artist.jsonl.xz", lzma.compress(LINES[:999]) + b"x" + lzma.compress(LINES[999:])[1:], "corrupt"),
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


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("artist.jsonl", {"area": "Wales"}),
        ("artist.jsonl", {"begin_area": "Wales"}),
        ("release.jsonl", {"barcode": "1"}),
        ("release-group.jsonl", {}),
    ],
)
def test_a_bare_message_is_not_taken_for_a_dumps_line_whatever_its_file_is_called(read, name, fields):
    message = {"id": mbid(1), "name": "Bare", **fields}
    assert read(name, encode(message)) == ([message], [])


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
    message = translated(LABELS, record(1, type=None, relations=relations))
    assert (message["discogs_label_id"], message["external_links"]) == (expected, [])


def test_a_relation_to_a_kind_of_entity_that_we_do_not_know_keeps_its_target():
    relations = [{"type": "x", "target-type": "mood", "mood": {"id": mbid(2)}}]
    message = translated(ARTISTS, record(1, relations=relations))
    assert message["relations"][0]["target_mbid"] == mbid(2)


@pytest.mark.parametrize("kind", TYPES)
def test_generated_records_survive_the_round_trip(kind):
    lines = lines_of(kind, DUMP[kind]).split(b"\n")
    assert [translated(ALL_TYPES[kind], line) for line in lines] == DUMP[kind]


@pytest.mark.parametrize(("ended", "expected"), [((True, False), 2), ((True, True), 1)])
def test_a_discogs_link_that_has_ended_is_the_last_choice(ended, expected):
    relations = [
        {"type": "discogs", "target-type": "url", "url": {"resource": f"discogs.com/label/{n}"}, "ended": e}
        for n, e in enumerate(ended, 1)
    ]
    assert translated(LABELS, record(1, type=None, relations=relations))["discogs_label_id"] == expected


@pytest.mark.parametrize("copy", ["label.tar.xz.1", "label.tar (1).xz", "label(2).tar.xz", "label.tar.zst"])
def test_a_second_download_beside_the_first_is_not_passed_over(read, copy):
    read("label.tar.xz", content := archive("label", lines_of("labels", DUMP["labels"])))
    with pytest.raises(Failure, match=r"Both .* hold labels"):
        read(copy, content)


def test_dumps_are_told_apart_by_their_members_or_else_their_folders_and_come_oldest_first(tmp_path):
    lines = lines_of("labels", DUMP["labels"])
    files = {
        "json-dump-200/label.tar.xz": archive("label", lines, sequence=200),
        "20200101-001001/label.tar.xz": archive(
            "label", lines, sequence=150, timestamp="2027-01-02 05:00:00.5+00"
        ),
        "20261230-001001/label.jsonl": lines,
        "20261230-001001/artist.jsonl": LINES,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "LATEST").touch()
    paths = [
        str(tmp_path / name) for name in ("20200101-001001", "json-dump-200", "LATEST", "20261230-001001")
    ]
    dumps = as_dumps(find_sources(paths, EVERYTHING).sources)
    assert [(str(dump[0].version), len(dump)) for dump in dumps] == [
        ("20261230-001001", 2),
        ("20270102-050000", 1),
        ("json-dump-200", 1),
    ]


def test_one_dump_is_the_same_by_its_folder_and_by_its_archive():
    by_folder, before = DumpVersion.from_name("20270102-001001"), DumpVersion.from_name("20261230-001001")
    by_archive = DumpVersion(7, packed_at=by_folder.started_at.replace(hour=20))
    assert not by_folder.is_older_than(by_archive) and not by_archive.is_older_than(by_folder)
    assert before.is_older_than(by_archive) and not by_archive.is_older_than(before)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f'{{"area": {{"id": "{mbid(2)}"}}, "id": "{mbid(1)}", "name": "cut sho', 1),
        (f'{{"area": {{"id": "{mbid(2)}"}}, "name": "cut sho', None),
        (f'{{"name": "\\"id\\": \\"{mbid(2)}\\" }}", "id": "{mbid(1)}", "sort-name": 5}}', 1),
        (f'{{"id": "{mbid(2)}"}}, "name": "the second half"}}', None),
        (f'{{"id": "{mbid(1)}", "name": "run toge{{"id": "{mbid(2)}", "name": "ther"}}', None),
    ],
)
def test_a_bad_line_is_named_only_by_its_own_mbid(tmp_path, line, named):
    (tmp_path / "artist.jsonl").write_bytes(LINES + b"\n" + line.encode())
    _, [bad] = read_source(*find_sources([str(tmp_path)], EVERYTHING).sources)
    assert bad.mbid == (named and mbid(named))
