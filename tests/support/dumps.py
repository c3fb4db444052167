"""Dump files for tests: messages turned back into MusicBrainz's format, and packed as it packs them."""

import hashlib
import io
import lzma
import subprocess
import tarfile

from tests.support.messages import encode
from tests.support.needs import program


def as_entity(kind, message):
    def area(name):
        return name and {"name": name, "sort-name": name, "disambiguation": "", "type": None}

    is_titled = kind.startswith("release")
    entity = {"id": message["id"], "title" if is_titled else "name": message["name"], "annotation": None}
    entity["primary-type" if kind == "release-groups" else "type"] = message.get("mb_type")
    relations = [_as_relation(each) for each in message.get("relations", [])]
    urls = [(link["service"], link["url"]) for link in message.get("external_links", [])]
    for name, value in message.items():
        if name.endswith("area"):
            entity[name.replace("_", "-")] = area(value)
        elif name == "release_group_mbid":
            entity["release-group"] = {"id": value}
        elif name.startswith("discogs_"):
            urls += [("discogs", f"https://www.discogs.com/{name.split('_')[1]}/{value}")] if value else []
        elif name not in ("type", "id", "sha256", "name", "mb_type", "relations", "external_links"):
            entity[name.replace("_", "-")] = value
    relations += [{"type": service, "target-type": "url", "url": {"resource": url}} for service, url in urls]
    return entity | {"relations": relations}


def lines_of(kind, messages):
    return b"\n".join(encode(as_entity(kind, message)) for message in messages)


def write_dump(folder, dump, **facts):
    """One archive a type, from messages, and their checksums."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, messages in dump.items():
        (folder / f"{kind[:-1]}.tar.xz").write_bytes(archive(kind[:-1], lines_of(kind, messages), **facts))
    write_checksums(folder)
    return folder


def write_checksums(folder):
    sums = [f"{hashlib.sha256(p.read_bytes()).hexdigest()} *{p.name}\n" for p in folder.glob("*.tar.xz")]
    (folder / "SHA256SUMS").write_text("".join(sums))


def xz_in_blocks(content, block_size, *options):
    """As `xz --threads` packs, which gives each block its size."""
    command = [program("xz"), "-0", "--threads=2", f"--block-size={block_size}", *options]
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


def archive(entity, content, *, sequence=None, timestamp="", schema_number=1, block_size=None):
    members = [
        ("TIMESTAMP", timestamp.encode()),
        ("COPYING", b""),
        *([("REPLICATION_SEQUENCE", b"%d\n" % sequence)] if sequence else []),
        (f"mbdump/{entity}", content),
        ("JSON_DUMPS_SCHEMA_NUMBER", b"%d\n" % schema_number),
    ]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return (
        xz_in_blocks(packed.getvalue(), block_size)
        if block_size
        else lzma.compress(packed.getvalue(), preset=0)
    )


def _as_relation(relation):
    target_type = relation["target_type"].replace("-", "_")
    return {
        **{key: relation.get(key) for key in ("type", "direction", "attributes", "ended")},
        "begin": relation.get("begin_date"),
        "end": relation.get("end_date"),
        "target-type": target_type,
        target_type: {"id": relation["target_mbid"], "disambiguation": ""},
        "attribute-ids": {},
        "attribute-values": {},
        "source-credit": "",
        "target-credit": "",
    }
