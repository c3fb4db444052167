"""Putting dumps on the stand-in server, and running `sync`."""

import json

from tests.support.dump_server import TOKEN
from tests.support.dumps import archive, write_checksums, write_dump
from tests.support.messages import encode, mbid

FIRST, SECOND, THIRD = "20270102-001001", "20270106-001001", "20270109-001001"
LABELS = ("--type", "labels")


def release(server, name, labels, sequence=100, **facts):
    write_dump(server.full / name, {"labels": labels}, sequence=sequence, block_size=5000, **facts)
    (server.full / "LATEST").write_text(f"{name}\n")


def release_hourly(server, packet, labels, **facts):
    write_dump(server.hourly / f"json-dump-{packet}", {"labels": labels}, sequence=packet, **facts)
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


def assert_up_to_date(site, server):
    server.downloads()
    assert "up to date" in site.command("sync").stdout
    assert server.downloads() == []


def albums(count, media_key="media"):
    return [
        {"id": mbid(n), "title": "Album", media_key: [{"tracks": [{"id": mbid(1000 + n), "title": "Song"}]}]}
        for n in range(1, count + 1)
    ]


def areas(count):
    return [{"id": mbid(n), "name": "Area", "iso-3166-1-codes": []} for n in range(1, count + 1)]


def release_types(folder, sequence, **messages):
    write_dump(folder, messages, sequence=sequence, block_size=5000)
    (folder.parent / "LATEST").write_text(folder.name)
