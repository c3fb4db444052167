"""Putting dumps on the stand-in server, and running `sync`."""

import json

from tests.support.dump_server import TOKEN
from tests.support.dumps import archive, write_checksums, write_dump
from tests.support.messages import encode

FIRST, SECOND, THIRD = "20270102-001001", "20270106-001001", "20270109-001001"
LABELS = ("--type", "labels")


def release(server, name, labels, sequence=100, **facts):
    write_dump(server.full / name, {"labels": labels}, sequence=sequence, block_size=5000, **facts)
    (server.full / "LATEST").write_text(f"{name}\n")


def release_hourly(server, packet, labels):
    write_dump(server.hourly / f"json-dump-{packet}", {"labels": labels}, sequence=packet)
    server.last_packet = max(server.last_packet, packet)


def write_lines(folder, lines, sequence, **facts):
    """Archives of hand-written lines, by entity. A full dump becomes the latest."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, entities in lines.items():
        content = b"\n".join(map(encode, entities))
        (folder / f"{kind}.tar.xz").write_bytes(archive(kind, content, sequence=sequence, **facts))
    write_checksums(folder)
    (folder.parent / "LATEST").write_text(folder.name)
    return folder


def sync(site, *arguments, status=0, **settings):
    done = site.command("sync", "--json", *arguments, status=status, **settings)
    assert TOKEN not in done.stdout + done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}
