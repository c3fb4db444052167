"""Dump after dump under random faults, for MINUTES."""

import os
import random
import signal
import time
from itertools import count

import psutil
import pytest

from tests.support import brokers
from tests.support.catalogue_model import CatalogueModel
from tests.support.dump_server import DumpServer
from tests.support.dump_workload import Edition
from tests.support.messages import TYPES, encode
from tests.support.site import BIN, Site
from tests.support.waiting import eventually
from tests.support.workload import generate, next_dump

pytestmark = [pytest.mark.extended, pytest.mark.timeout(0)]

SPARED = "labels"  # never restarted, so that a leak in a consumer would show


class Mirror:
    """`sync --watch` into another database of the same server."""

    def __init__(self, site):
        self.site, self.model = site, CatalogueModel()
        self.server = site.closing(DumpServer(site.folder))
        site.environment |= self.server.environment | {"SYNC_INTERVAL": "1", "DOWNLOAD_TIMEOUT": "2"}
        self.process = self._start()

    def release(self, number):
        edition = Edition(600, number=number)
        self.latest = edition.write(self.server.full, level=0, block_size="300KiB").name
        self.model.read_edition(edition, prunes=True)

    def kill(self):
        self.process.kill()
        self.process = self._start()

    def break_downloads(self):
        self.server.mishaps["release.tar.xz"] = ["break", "busy", "stall", "withdrawn"]

    def assert_exact(self):
        eventually(lambda: self.site.value("SELECT to_regclass('musicbrainz.mirror_status')"), 120)
        eventually(
            lambda: self.site.count(f"mirror_status WHERE is_current AND dump = '{self.latest}'") == 11, 120
        )
        self.site.command("prune", "--force", "--yes")  # one of three instruments is more than 2 %
        with self.site.connect() as connection:
            assert not self.model.differences(connection)

    def _start(self):
        command = (BIN / "brainztableinator", "sync", "--watch", "--search")
        return self.site.start(command=command, healthy=False)


def test_the_tables_stay_exact_and_memory_and_descriptors_stay_flat(private_site, servers):
    site, rnd = private_site, random.Random(1)
    service = site.start(
        HEARTBEAT_TIMEOUT=5,
        STUCK_CHECK_INTERVAL=1,
        POSTGRES_BATCH_SIZE=300,
        CONSUMER_CANCEL_DELAY=2,
        TOPOLOGY_REFRESH_INTERVAL=1,
        PRUNE_AFTER_IMPORT="true",
    )
    site.slow_down_writes(0.1)
    others = ",".join(kind for kind in TYPES if kind != SPARED)
    rivals = [site.start_another(DATA_TYPES=others, PRUNE_AFTER_IMPORT="true")]

    mirror = Mirror(site.closing(Site(servers.environment)))

    def victim():
        return rnd.choice([kind for kind in TYPES if kind != SPARED])

    def crash_the_database():
        servers.postgres.stop(patience=0)
        servers.postgres.start()

    def crash_the_broker():
        brokers.crash(servers.rabbitmq)
        brokers.start(servers.rabbitmq)

    def lock_a_table():
        with site.locked("relationships"):
            site.sql("SELECT pg_sleep(%s)", [rnd.uniform(0, 5)])

    def replace_the_other_instance():
        rivals[-1].kill()
        rivals.append(site.start_another(healthy=False, DATA_TYPES=others, PRUNE_AFTER_IMPORT="true"))
        eventually(rivals[-1].progress)

    def load_beside_them():
        (path := site.folder / f"{(kind := victim())}.jsonl").write_bytes(b"\n".join(map(encode, dump[kind])))
        site.command("load", path, "--prune")

    faults = [
        *(crash_the_database, crash_the_broker, lock_a_table, replace_the_other_instance, load_beside_them),
        *(mirror.kill, mirror.break_downloads),
        lambda: service.signal_consumer(victim(), signal.SIGKILL),
        lambda: service.signal_consumer(victim(), signal.SIGSTOP),
        lambda: service.supervisorctl("restart", victim()),
        lambda: site.administer(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{site.name}'"
        ),
    ]
    dump, samples, deadline = (
        generate(20_000, seed=1),
        [],
        time.monotonic() + float(os.getenv("MINUTES") or 20) * 60,
    )
    for number in count(1):
        dump = next_dump(dump, 0.1, seed=number)
        for kind, messages in dump.items():
            site.model.latest[kind].pop(messages.pop()["id"], None)  # for pruning to remove
        mirror.release(number)
        site.publish(SPARED, [b"bad"])
        site.publish_dump(dict(rnd.sample(list(dump.items()), 4)))
        for fault in rnd.choices(faults, k=3):
            fault()
        site.assert_exact(seconds=120, dead_letters=None)
        mirror.assert_exact()
        assert {body for kind in TYPES for _, body in site.dead_letters(kind)} == {b"bad"}
        for kind in TYPES:
            service.wait_until(kind, complete=True, shortfall=0)
        service.wait_until(SPARED, state="disconnected")
        watched = [psutil.Process(pid) for pid in (service.process.pid, service.of(SPARED)["pid"])]
        sample = [figure for each in watched for figure in (each.memory_info().rss // 10**6, each.num_fds())]
        samples.append([*sample, len(service.family())])
        print(number, "parent MB, descriptors; consumer MB, descriptors; processes:", samples[-1], flush=True)
        if time.monotonic() > deadline:
            break

    assert service.of(SPARED)["restarts"] == 0
    quarter = max(len(samples) // 4, 1)
    for early, late in zip(
        zip(*samples[quarter : 2 * quarter], strict=True), zip(*samples[-quarter:], strict=True), strict=True
    ):
        assert min(late) <= max(early) * 1.1
