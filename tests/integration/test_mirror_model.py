"""After any history, one undisturbed `sync` leaves the model's tables, and says that they are up to date."""

import json
import os
import shutil
from contextlib import closing, contextmanager
from datetime import datetime, timedelta

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from db.model.data_types import ALL_TYPES
from procs.dumps.events import Behind, Failed
from procs.dumps.mirror.choice import Choice, remember
from procs.dumps.mirror.sync import Sync
from procs.dumps.options import LoadOptions
from procs.dumps.translate import translator
from procs.runtime.database import new_database
from procs.runtime.forking import fork_server
from procs.runtime.settings import load_settings
from tests.support.dump_server import TOKEN
from tests.support.dumps import archive, lines_of, write_checksums, write_dump
from tests.support.messages import extraction_complete, file_complete, mbid, record, records
from tests.support.waiting import eventually

# The artists' archive is the smaller, so it is read first, and the labels' is written as it comes.
SIZES = {"artists": 300, "labels": 400}
KINDS = st.sampled_from(["labels", "labels", "artists"])
NUMBERS = st.integers(1, 4)
TROUBLES = ["cut", "corrupt", "another archive", "missing", "undecodable line", "newer format", "bad hourly"]
EMPTY = "TRUNCATE " + ", ".join(
    f"musicbrainz.{table}"
    for table in (*SIZES, "changes", "ingest_imports", "ingest_sightings", "ingest_hourly")
)
EMPTY += "; TRUNCATE musicbrainz.ingest_damage, musicbrainz.ingest_held"
EMPTY += "; UPDATE musicbrainz.ingest_types SET newest_dump = NULL, mirror = NULL"

LAST_FROM_PIPELINE = """
    SELECT CASE WHEN shortfall IS NULL THEN 'none' WHEN version IS NULL THEN 'unnamed' ELSE 'named' END
    FROM musicbrainz.ingest_imports WHERE key IS NULL ORDER BY id DESC LIMIT 1
"""


class Mirror(RuleBasedStateMachine):
    def __init__(self, site, server, service):
        super().__init__()
        self.site, self.server, self.service = site, server, service
        site.sql(EMPTY)
        for folder in (server.full, server.hourly):
            shutil.rmtree(folder, ignore_errors=True)
        self.worlds = {100: {kind: records(size) for kind, size in SIZES.items()}}  # by packet
        self.hourly = {}  # by packet, the records that it brought
        self.dumps = {}  # by name, the packet that it includes
        server.last_packet = 100
        self.release(0)
        self.sync_undisturbed()

    @rule(kind=KINDS, edited=st.sets(NUMBERS, max_size=2), removed=st.sets(NUMBERS, max_size=1))
    def an_hour_passes(self, kind, edited, removed):
        packet = self.server.last_packet = self.server.last_packet + 1
        changed = [record(number, name=f"as of {packet}") for number in edited - removed]
        gone = {mbid(number) for number in edited | removed}
        before = self.worlds[packet - 1]
        self.worlds[packet] = before | {
            kind: changed + [each for each in before[kind] if each["id"] not in gone]
        }
        if changed:
            self.hourly[packet] = {kind: changed}
            write_dump(self.server.hourly / f"json-dump-{packet}", {kind: changed}, sequence=packet)

    @rule(hours_old=st.integers(0, 1))
    def release(self, hours_old):
        packet = max([self.server.last_packet - hours_old, *self.dumps.values()])
        self.latest = f"{datetime(2027, 1, 2) + timedelta(days=4 * len(self.dumps)):%Y%m%d-%H%M%S}"
        self.dumps[self.latest] = packet
        write_dump(self.server.full / self.latest, self.worlds[packet], sequence=packet, block_size=20_000)
        (self.server.full / "LATEST").write_text(self.latest)

    @rule(age=st.integers(0, 2), ending=st.sampled_from(["named", "named", "unnamed", "none"]))
    def the_pipeline_sends_a_dump(self, age, ending):
        name = list(self.dumps)[max(len(self.dumps) - 1 - age, 0)]
        lines = lines_of("labels", self.worlds[self.dumps[name]]["labels"]).split(b"\n")
        messages = [json.loads(translator(ALL_TYPES["labels"])(line).body) for line in lines]
        markers = [file_complete(len(lines)), extraction_complete(name, labels=len(lines))]
        sent = messages[:100] if ending == "none" else messages + markers[: 1 + (ending == "named")]
        before = self.service.of("labels")["acknowledged"]
        self.site.publish("labels", sent)
        records_sent = sum(each["type"] == "data" for each in sent)
        self.service.wait_until("labels", acknowledged=before + records_sent, backlog=0)
        eventually(lambda: self.site.value(LAST_FROM_PIPELINE) == ending)

    @rule(kind=KINDS, trouble=st.sampled_from(TROUBLES), place=st.floats(0.05, 0.99), is_new=st.booleans())
    def a_sync_meets_trouble(self, kind, trouble, place, is_new):
        if is_new:
            self.an_hour_passes(kind, {1}, {2})
            self.release(0)
            self.an_hour_passes(kind, {3}, set())
        with self.troubled(kind, trouble, place):
            self.sync()

    @rule(
        kind=KINDS, statement=st.sampled_from(["TRUNCATE {}", f"DELETE FROM {{}} WHERE mbid < '{mbid(3)}'"])
    )
    def someone_removes_rows(self, kind, statement):
        self.site.sql(statement.format(f"musicbrainz.{kind}"))

    @rule(kind=KINDS)
    def a_constraint_is_in_the_way_of_one_sync(self, kind):
        self.site.sql(
            f"ALTER TABLE musicbrainz.{kind} ADD CONSTRAINT no_1 CHECK (mbid <> '{mbid(1)}') NOT VALID"
        )
        try:
            self.sync()
        finally:
            self.site.sql(f"ALTER TABLE musicbrainz.{kind} DROP CONSTRAINT no_1")

    @rule(rewrite=st.sampled_from([False, False, True]))
    def sync_undisturbed(self, rewrite=False):
        assert self.sync(rewrite=rewrite) == []
        self.assert_exact()
        self.server.downloads()
        assert (self.sync(), self.server.downloads()) == ([], [])

    def teardown(self):
        self.sync_undisturbed()

    def sync(self, **options):
        """Returns what went wrong. A type of which nothing is said must be exact."""
        environment = self.site.environment | {"METABRAINZ_TOKEN": TOKEN}
        with closing(new_database(chosen := load_settings(environment))) as database:
            mirrors = remember(
                database, Choice([ALL_TYPES[kind] for kind in SIZES]), print, dry_run=False
            ).mirrors
            events = list(
                next(
                    Sync(chosen, LoadOptions(prune=True, **options), database, mirrors, print).rounds(
                        is_once=True
                    )
                )
            )
        print(*(each for each in events if type(each).__name__ != "Progress"), sep="\n")
        problems = [each for each in events if isinstance(each, Failed | Behind)]
        self.assert_exact(
            [kind for kind in SIZES if all(each.data_type is not ALL_TYPES[kind] for each in problems)]
        )
        return problems

    def assert_exact(self, kinds=SIZES):
        included = self.dumps[self.latest]
        for kind in kinds:
            later = [
                each
                for packet, brought in self.hourly.items()
                if packet > included
                for each in brought.get(kind, ())
            ]
            expected = {each["id"]: each["name"] for each in self.worlds[included][kind] + later}
            stored = dict(self.site.sql(f"SELECT mbid::text, name FROM musicbrainz.{kind}"))
            assert expected.items() ^ stored.items() == set()

    @contextmanager
    def troubled(self, kind, trouble, place):
        entity, packet = kind[:-1], self.dumps[self.latest]
        folder = self.server.full / self.latest
        if trouble == "bad hourly":
            folder = max(self.server.hourly.glob(f"*/{entity}.tar.xz"), default=folder / "none").parent
        saved = {path: path.read_bytes() for path in folder.iterdir()}
        path = folder / f"{entity}.tar.xz"
        at = int(len(saved[path]) * place)
        lines = lines_of(kind, self.worlds[packet][kind])
        match trouble:
            case "cut" | "bad hourly":
                path.write_bytes(saved[path][:at])
            case "corrupt":
                path.write_bytes(saved[path][:at] + b"oops" + saved[path][at + 4 :])
            case "another archive":
                other = lines_of(kind, records(SIZES[kind] + 1, name="wrong"))
                path.write_bytes(archive(entity, other, sequence=999, block_size=20_000))
            case "missing":
                path.unlink()
            case "undecodable line":
                first, _, rest = lines.partition(b"\n")
                path.write_bytes(
                    archive(entity, rest + b"\n" + first[: int(len(first) * place)], sequence=packet)
                )
                write_checksums(folder)
            case "newer format":
                write_dump(
                    folder,
                    {each: records(size, name="misread") for each, size in SIZES.items()},
                    sequence=packet,
                    schema_number=2,
                )
        try:
            yield
        finally:
            for each, content in saved.items():
                each.write_bytes(content)


@pytest.mark.timeout(0 if os.getenv("EXAMPLES") else 240)
def test_after_any_history_one_undisturbed_sync_leaves_the_models_tables(site, server, monkeypatch):
    monkeypatch.setattr("procs.dumps.mirror.hourly.REQUESTS_A_SECOND", 1000)
    service = site.start(DATA_TYPES="labels")
    examples = int(os.getenv("EXAMPLES") or 5)
    with fork_server("procs.dumps.loading.workers"):
        run_state_machine_as_test(
            lambda: Mirror(site, server, service),
            settings=settings(max_examples=examples, stateful_step_count=8, phases=[Phase.generate]),
        )
