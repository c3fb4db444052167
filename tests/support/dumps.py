"""Dump files for tests: messages turned back into MusicBrainz's format, and packed as it packs them."""

import io
import tarfile

from tests.support.messages import encode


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


def archive(entity, content):
    members = [
        ("TIMESTAMP", b"2027"),
        ("COPYING", b""),
        (f"mbdump/{entity}", content),
        ("JSON_DUMPS_SCHEMA_NUMBER", b"1"),
    ]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=0) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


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
