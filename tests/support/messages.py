"""Small messages, written by hand."""

import json
import time
import uuid

TYPES = ("artists", "labels", "release-groups", "releases")


def mbid(number):
    return str(uuid.UUID(int=number))


def record(number, **fields):
    return {"type": "data", "id": mbid(number), "name": f"Name {number}", **fields}


def records(count, first=1, **fields):
    return [record(number, **fields) for number in range(first, first + count)]


def relation(number, target_type="artist", direction="forward", **fields):
    return {
        "type": "member of band",
        "target_type": target_type,
        "target_mbid": mbid(number),
        "direction": direction,
        **fields,
    }


def link(url, service="wikidata", **fields):
    return {"service": service, "url": url, **fields}


def file_complete(total, **fields):
    return {"type": "file_complete", "total_processed": total, "timestamp": str(time.time_ns()), **fields}


def extraction_complete(version, **counts):
    return {"type": "extraction_complete", "version": version, "record_counts": counts}


def encode(message):
    if isinstance(message, bytes):
        return message
    return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode()
