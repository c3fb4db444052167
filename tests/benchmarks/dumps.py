"""A round of the dump cases: reading against `xz -dc`, publishing against plain pika, files to tables."""

import json
import random
import subprocess
import tarfile
import time
import uuid

from tests.benchmarks.imports import new_site
from tests.benchmarks.limits import fill
from tests.benchmarks.meter import settle, timed
from tests.support.dumps import as_entity
from tests.support.messages import encode
from tests.support.workload import SYLLABLES


def dumps_round(servers, loads, options):
    load, figures = loads[0], {}
    folder = _archives(load.folder, tuple(load.counts))
    with new_site(servers, options) as site:
        for archive in sorted(folder.glob("*.tar.xz")):
            unpacking = timed(subprocess.run, ["xz", "-dc", archive], stdout=subprocess.DEVNULL, check=True)
            reading = timed(site.command, "publish", "--dry-run", archive)
            figures[f"reading {archive.name}"] = {"× xz -dc": reading / unpacking, "seconds": reading}
        settle(site, servers)
        plain = fill(site, load)
    with new_site(servers, options) as site:
        settle(site, servers)
        confirmed = timed(site.command, "publish", "--max-backlog", str(load.total), load.folder)
        figures["publishing"] = {"× unconfirmed pika": confirmed / plain, "seconds": confirmed}
    with new_site(servers, options) as site:
        service = site.start()
        settle(site, servers)
        started = time.time()
        site.command("publish", folder)
        for kind in load.counts:
            service.wait_until(kind, complete=True, backlog=0, seconds=3600)
        seconds = max(service.health()["last_message_time"].values()) - started
        figures["files to tables"] = {"seconds": seconds, "records a second": load.total / seconds}
        load.check(site)
    return figures


def _archives(messages, kinds):
    folder, rnd = messages.with_name("dump"), random.Random(0)
    folder.mkdir(exist_ok=True)
    for plain, kind in ((folder / kind[:-1], kind) for kind in kinds):
        if plain.with_suffix(".tar.xz").exists():
            continue
        with plain.open("wb") as lines, (messages / f"{kind}.jsonl").open("rb") as source:
            for message in map(json.loads, source):
                media = {"media": [{"tracks": _tracks(rnd)}]} if kind == "releases" else {}
                lines.write(encode(as_entity(kind, message) | media) + b"\n")
        with tarfile.open(archive := plain.with_suffix(".tar"), "w") as tar:
            tar.add(plain, f"mbdump/{plain.name}")
        plain.unlink()
        subprocess.run(["xz", "-1", "--threads=0", archive], check=True)
    return folder


def _tracks(rnd):
    """About 12 kB a release, and the same artist credit on each track, as in real ones."""

    def entity():
        return {"id": str(uuid.UUID(int=rnd.getrandbits(128))), "name": " ".join(rnd.choices(SYLLABLES, k=4))}

    artist = entity() | {"sort-name": "x", "disambiguation": "", "type": "Group", "aliases": [], "genres": []}
    credit = {"artist-credit": [{"name": artist["name"], "joinphrase": "", "artist": artist}]}
    recording = {"video": False, "isrcs": [], "tags": [], "genres": [], "relations": [], "annotation": None}
    return [
        entity()
        | credit
        | {"position": n, "length": rnd.randrange(10**6), "recording": entity() | credit | recording}
        for n in range(rnd.randint(4, 28))
    ]
