"""A mirror's life on a large dump: a first `sync` that is killed once, the next edition, an hourly dump."""

import hashlib
import io
import lzma
import shutil
import subprocess
import tarfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice

from tests.benchmarks.loads import dumps, measure, time_queries
from tests.benchmarks.meter import settle
from tests.benchmarks.searching import search_figures
from tests.support.dump_server import TOKEN, DumpServer
from tests.support.dump_workload import FIRST_SEQUENCE
from tests.support.dumps import archive
from tests.support.messages import encode, mbid
from tests.support.site import BIN, Site
from tests.support.waiting import eventually

_SYNC = (BIN / "brainztableinator", "sync")
_HEX = b"0123456789abcdef"
_HUB_RELATIONS = 400_000  # about what Various Artists has


def multiplied_dumps(options):
    """The folder for a DumpServer."""
    *editions, _ = dumps(options)
    folder = options.keep / f"{editions[0].parent.name}-times-{options.dump_copies}"
    if not (folder / "done").exists():
        with ThreadPoolExecutor(2) as threads:
            targets = [folder / "full" / dump.name for dump in editions]
            list(threads.map(partial(_multiply, copies=options.dump_copies), editions, targets))
        (folder / "done").touch()
    return folder


def large_dump_round(servers, options):
    first, following, hourly = dumps(options)
    folder = multiplied_dumps(options)
    shutil.rmtree(folder / "hourly", ignore_errors=True)

    figures = {}
    with closing(Site(servers.environment)) as site, closing(DumpServer(folder)) as server:
        site.environment |= server.environment

        def note(case, *command):
            figures[case] = measure(site, *command)
            print(f"  {case}: {figures[case]}", flush=True)

        (server.full / "LATEST").write_text(first.name)
        figures["until it is killed"] = _kill_midway(site, options)
        note("the rest of the first sync", *_SYNC)
        figures["disk"] = _sizes(site)
        settle(site, servers)
        (server.full / "LATEST").write_text(following.name)
        note("next edition", *_SYNC, "--no-prune")
        note("prune", BIN / "brainztableinator", "prune", "--yes")
        note("an hourly dump", BIN / "brainztableinator", "load", hourly)
        site.environment["METABRAINZ_TOKEN"] = TOKEN
        for case, name in (
            ("Various Artists: new", "Various"),
            ("Various Artists: changed", "Various Artists"),
        ):
            server.last_packet = max(server.last_packet, FIRST_SEQUENCE + 85) + 1
            _write_hub(server.hourly / f"json-dump-{server.last_packet}", name, server.last_packet)
            note(case, *_SYNC, "--type", "artists")
        figures |= search_figures(site)
        figures["documented queries"] = time_queries(site)
    return figures


def _kill_midway(site, options):
    started, syncing = time.monotonic(), site.launch("sync")
    reached = """
        SELECT max((checkpoint ->> 'lines')::int) FROM musicbrainz.ingest_imports WHERE data_type = 'releases'
    """
    eventually(lambda: site.value("SELECT to_regclass('musicbrainz.ingest_loose')"))
    half = options.dump_records * options.dump_copies * 0.2
    eventually(lambda: (site.value(reached) or 0) > half, seconds=7200, interval=1)
    syncing.kill()
    return {"seconds": time.monotonic() - started}


def _sizes(site):
    rows = site.sql(
        "SELECT relname, pg_total_relation_size(oid) / 1e6 FROM pg_class"
        " WHERE relnamespace = 'musicbrainz'::regnamespace AND relkind = 'r' ORDER BY 2 DESC LIMIT 14"
    )
    return {"MB": site.value("SELECT pg_database_size(current_database())") / 1e6} | {
        n: float(s) for n, s in rows
    }


def _multiply(dump, target, copies):
    target.mkdir(parents=True, exist_ok=True)
    sums = []
    for path in dump.glob("*.tar.xz"):
        with tarfile.open(fileobj=io.BytesIO(lzma.decompress(path.read_bytes()))) as original:
            members = [(member, original.extractfile(member).read()) for member in original]
        with (target / path.name).open("wb") as packed:
            command = ["xz", "-1", "--threads=2", "--block-size=24MiB"]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=packed) as xz:
                _write_tar(xz.stdin, members, copies)
        with (target / path.name).open("rb") as packed:
            sums.append(f"{hashlib.file_digest(packed, 'sha256').hexdigest()} *{path.name}\n")
    (target / "SHA256SUMS").write_text("".join(sums))


def _write_tar(file, members, copies):
    for member, content in members:
        count = copies if member.name.startswith("mbdump/") else 1
        member.size = (len(content) + 1) * count - 1
        file.write(member.tobuf(tarfile.GNU_FORMAT))
        for number, copy in enumerate(islice(_under_other_mbids(content), count)):
            file.write(b"\n" * bool(number))
            file.write(copy)
        file.write(bytes(-member.size % tarfile.BLOCKSIZE))
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def _under_other_mbids(content):
    """Every synthetic MBID has `-4` and `-a` in it. So have some keys and coordinates, which must stay."""
    for high in _HEX[10:] + _HEX[:10]:
        changed = _replace(content, b"-a", b"-%c" % high, but_in=b"-ar")
        for low in _HEX[4:] + _HEX[:4]:
            yield _replace(changed, b"-4", b"-%c" % low, but_in=b":-4")


def _replace(content, old, new, but_in):
    if old == new:
        return content
    return but_in.join([part.replace(old, new) for part in content.split(but_in)])


def _write_hub(folder, name, sequence):
    def relation(number):
        target = {"id": str(uuid.UUID(bytes=hashlib.md5(b"%d" % number).digest())), "title": "x" * 200}
        return {"type": "compiler", "target-type": "release", "direction": "forward", "release": target}

    line = {
        "id": mbid(1),
        "name": name,
        "gender": None,
        "relations": list(map(relation, range(_HUB_RELATIONS))),
    }
    folder.mkdir(parents=True)
    (folder / "artist.tar.xz").write_bytes(
        archive("artist", encode(line), sequence=sequence, block_size="24MiB")
    )
