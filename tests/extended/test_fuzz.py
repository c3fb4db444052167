"""Mutated messages and files, for MINUTES each."""

import gzip
import json
import lzma
import os
import time
from itertools import count

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from db import schema, verify
from db.model.data_types import QUEUE_TYPES
from procs.dumps.errors import BadFile
from procs.dumps.sources import File, Source
from procs.runtime.board import Report, Slot, Tally
from tests.support.dumps import archive, as_entity
from tests.support.messages import TYPES, encode, extraction_complete, file_complete
from tests.support.reading import read_source
from tests.support.storage import Storage
from tests.support.workload import generate

pytestmark = [pytest.mark.extended, pytest.mark.timeout(0)]

DUMP = {kind: [m for m in ms if len(m["relations"]) < 6][:12] for kind, ms in generate(500, seed=1).items()}
TOKENS = [
    b"\\u0000",
    b"\\ud800",
    b"\xff",
    b"\0",
    b"\n",
    b"\r",
    b"1e999",
    b"-0",
    b"[" * 3000,
    b"\\",
    b'"',
    b"null",
    b"{}",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "type", "name"]), inner)
    ),
    max_leaves=5,
)


@st.composite
def spliced(draw, data):
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data = (
            data[:at]
            + draw(st.sampled_from(TOKENS) | st.binary(max_size=3))
            + data[at + draw(st.integers(0, 3)) :]
        )
    return data


@st.composite
def mutated(draw, document):
    """Some values replaced anywhere inside it, and then some bytes."""
    document = json.loads(json.dumps(document))
    for _ in range(draw(st.integers(0, 3))):
        place = document
        while True:
            key = draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
            if not (isinstance(place[key], dict | list) and place[key] and draw(st.integers(0, 3))):
                break
            place = place[key]
        place[key] = draw(JSON)
    return draw(spliced(encode(document)))


def for_a_while(check):
    deadline = time.monotonic() + float(os.getenv("MINUTES") or 3) * 60
    for number in count():
        seed(number)(settings(max_examples=200, derandomize=False)(given(st.data())(check)))()
        if time.monotonic() > deadline:
            return


def test_any_message_is_stored_as_verify_expects_or_refused_with_a_reason(site):
    storage, slot = Storage(site), Slot()
    schema.migrate(database := storage.database)

    def check(data):
        data_type = QUEUE_TYPES[data.draw(st.sampled_from(TYPES))]
        originals = st.sampled_from(
            [*DUMP[data_type.name], *[file_complete(1), extraction_complete("20270102-001001", labels=1)] * 4]
        )
        bodies = data.draw(st.lists(originals.flatmap(mutated), min_size=1, max_size=5))
        job = storage.job(bodies)
        markers = [each for each in job.batch.envelopes if each.marker]
        batch = job.batch.envelopes = [each for each in job.batch.envelopes if not each.marker]
        storage.ingest(data_type.name).write(job)
        refusals = [each.refusal.reason.encode() for each in batch if each.refusal]
        assert job.meter.counts.stored + len(refusals) == len(batch)
        for marker in markers:
            storage.mark(data_type.name, marker.body)
        slot.write(report := Report(Tally(imports=storage.imports(data_type.name))))
        assert slot.read() == report
        for page in verify.verify_records(database, data_type, repair=False):
            wrong = [mbid for mbids in page.differences.values() for mbid in mbids]
            stored = site.sql(f"SELECT data::text FROM {data_type.table} WHERE mbid = ANY (%s)", [wrong])
            assert not wrong, f"{page.differences} of {stored}"

    for_a_while(check)


def test_any_file_gives_messages_and_bad_lines_or_a_refusal(tmp_path):
    def check(data):
        data_type = QUEUE_TYPES[data.draw(st.sampled_from(TYPES))]
        entities = st.sampled_from([as_entity(data_type.name, each) for each in DUMP[data_type.name]])
        content = b"\n".join(data.draw(st.lists(entities.flatmap(mutated), max_size=4)))
        packers = [
            bytes,
            gzip.compress,
            lambda d: lzma.compress(d, preset=0),
            lambda d: archive(data_type.entity, d, block_size=3000),
            lambda d: archive(data_type.entity, d),
        ]
        packed = data.draw(st.sampled_from([*packers, lambda d: lzma.decompress(packers[-1](d))]))(content)
        (tmp_path / "file").write_bytes(data.draw(spliced(packed)))
        try:
            good, _ = read_source(Source(File(tmp_path / "file"), data_type), with_catalogue=True)
        except BadFile as refusal:
            assert str(refusal).startswith(str(tmp_path))
        else:
            assert all(
                json.loads(each.body.decode(errors="replace"))["id"].lower() == each.mbid for each in good
            )

    for_a_while(check)
