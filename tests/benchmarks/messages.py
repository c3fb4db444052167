"""The loads, as files of messages, and the rows that each must leave."""

import hashlib
import pickle
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.messages import TYPES, encode
from tests.support.model import COLUMNS, Model, table_of
from tests.support.workload import generate, next_dump

SHAPES = ("mixed", "artists", "tiny")
# What is compared of each table, as text that Python and PostgreSQL spell alike.
_CHECKED = {
    **{table_of(kind): "mbid, name, data ->> 'name'" for kind in TYPES},
    "musicbrainz.external_links": "mbid, entity_type, service_name, url",
    "musicbrainz.relationships": "source_mbid, target_mbid, source_entity_type, target_entity_type,"
    " relationship_type, begin_date, end_date, attributes, ended::text",
}
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n"})


@dataclass
class Load:
    folder: Path
    counts: dict[str, int]
    fingerprints: dict[str, tuple[int, int]]
    refused: int = 0

    @property
    def total(self):
        return sum(self.counts.values())

    @property
    def announced(self):
        return self.counts

    def bodies(self, kind):
        with (self.folder / f"{kind}.jsonl").open("rb") as lines:
            yield from (line[:-1] for line in lines)

    def check(self, site):
        for table, columns in _CHECKED.items():
            digest = f"('x' || left(md5(concat_ws('|', {columns})), 14))::bit(56)::bigint"
            [stored] = site.sql(f"SELECT count(*), coalesce(sum({digest}), 0) FROM {table}")
            assert stored == self.fingerprints[table], f"{table} is wrong: {stored}"


def queue_loads(options):
    """What `_prepare` makes, kept on disk between rounds."""
    folder = options.keep / f"{options.shape}-{options.records}-{options.seed}"
    if not (index := folder / "loads.pickle").exists():
        folder.mkdir(parents=True)
        with ProcessPoolExecutor(1) as apart:  # whose gigabytes go back to the system
            loads = apart.submit(_prepare, folder, options.records, options.seed, options.shape).result()
        index.write_bytes(pickle.dumps(loads))
    return pickle.loads(index.read_bytes())


def _prepare(folder, records, seed, shape):
    """The first dump, the next one, and the first with one message in a thousand that PostgreSQL refuses."""
    dump = generate(round(records / 0.225) if shape == "artists" else records, seed)
    if shape == "artists":
        dump = {"artists": dump["artists"]}
    if shape == "tiny":
        empty = {"relations": [], "external_links": []}
        dump = {kind: [{"id": m["id"], "name": m["name"], **empty} for m in ms] for kind, ms in dump.items()}
    rnd = random.Random(seed)
    spoiled = {kind: [_spoil(m, rnd) if rnd.random() < 0.001 else m for m in ms] for kind, ms in dump.items()}
    return (
        save(folder / "first", dump, with_rows=True),
        save(folder / "next", next_dump(dump, 0.05, seed)),
        save(folder / "bad", spoiled),
    )


def save(folder, dump, *, with_rows=False):
    folder.mkdir()
    model = Model()
    for kind, messages in dump.items():
        model.receive(kind, messages)
        with (folder / f"{kind}.jsonl").open("wb") as file:
            file.writelines(encode(message) + b"\n" for message in messages)
    rows = model.rows()
    checked = [[(mbid, row[0], row[0]) for mbid, row in rows[kind].items()] for kind in TYPES]
    checked += [rows["links"], rows["relationships"]]
    if with_rows:
        _save_rows(folder, rows)
    counts = {kind: len(messages) for kind, messages in dump.items()}
    refused = sum(isinstance(message, bytes) for messages in dump.values() for message in messages)
    return Load(folder, counts, dict(zip(_CHECKED, map(_fingerprint, checked), strict=True)), refused)


def _spoil(message, rnd):
    """In two ways that only PostgreSQL notices: in the entity's row, or in one of its links."""
    if rnd.random() < 0.5:
        return encode(message)[:-1] + b',"rating":1e999999}'
    return encode(message | {"external_links": [{"service": "x", "url": rnd.randbytes(3000).hex()}]})


def _fingerprint(rows):
    texts = ("|".join(_text(value) for value in row if value is not None) for row in rows)
    return len(rows), sum(int(hashlib.md5(text.encode()).hexdigest()[:14], 16) for text in texts)


def _text(value):
    return value if isinstance(value, str) else encode(value).decode()


def _save_rows(folder, rows):
    """A file a table: its COPY statement, and then its finished rows."""
    tables = {
        table_of(kind): (
            ", ".join(("mbid", "name", *COLUMNS[kind], "data")),
            ((k, *r) for k, r in rows[kind].items()),
        )
        for kind in TYPES
    }
    for table, name in (
        ("musicbrainz.external_links", "links"),
        ("musicbrainz.relationships", "relationships"),
    ):
        tables[table] = (_CHECKED[table].removesuffix("::text"), rows[name])
    for table, (columns, finished) in tables.items():
        with (folder / f"{table}.copy").open("w", encoding="utf-8") as file:
            file.write(f"COPY {table} ({columns}) FROM STDIN\n")
            for row in finished:
                file.write(
                    "\t".join("\\N" if v is None else _text(v).translate(_ESCAPES) for v in row) + "\n"
                )
