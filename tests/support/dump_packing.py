"""Packs entities into an archive as MusicBrainz does, with their keys in another order each time."""

import hashlib
import io
import json
import random
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path


class Repeated(list):
    """A list that many lines hold. It is put in a new key order only so often, which keeps writing quick."""

    def __init__(self, items: Iterable[dict]) -> None:
        super().__init__(items)
        self.spellings: list[list] = []


def reordered(value, rnd: random.Random):
    if isinstance(value, Repeated):
        if len(value.spellings) < 200:
            value.spellings.append(reordered(list(value), rnd))
            return value.spellings[-1]
        return rnd.choice(value.spellings)
    if isinstance(value, list):
        return [reordered(item, rnd) for item in value]
    if not isinstance(value, dict):
        return value
    items = [
        (key, reordered(item, rnd) if isinstance(item, dict | list) else item) for key, item in value.items()
    ]
    turn = int(rnd.random() * len(items))
    return dict(items[turn:] + items[:turn])


def pack(
    dump: Path,
    kind: str,
    entities: Iterable[dict],
    time: datetime,
    sequence: int,
    level: int,
    block_size="24MiB",
    key_order=0,
) -> str:
    """Writes one archive, and returns its line of SHA256SUMS."""
    dump.mkdir(parents=True, exist_ok=True)
    path, rnd = dump / f"{kind}.tar.xz", random.Random(sequence + key_order)
    with tempfile.TemporaryFile(dir=dump) as lines, path.open("wb") as packed:
        for number, entity in enumerate(entities):
            lines.write(
                b"\n" * bool(number)
                + json.dumps(reordered(entity, rnd), ensure_ascii=False, separators=(",", ":")).encode()
            )
        texts = {
            "TIMESTAMP": f"{time}+00\n",
            "COPYING": "Synthetic.\n",
            "README": "Synthetic.\n",
            "REPLICATION_SEQUENCE": f"{sequence}\n",
            "SCHEMA_SEQUENCE": "31\n",
            f"mbdump/{kind}": "",
            "JSON_DUMPS_SCHEMA_NUMBER": "1\n",
        }
        with (
            subprocess.Popen(
                ["xz", f"-{level}", "--threads=2", f"--block-size={block_size}"],
                stdin=subprocess.PIPE,
                stdout=packed,
            ) as xz,
            tarfile.open(fileobj=xz.stdin, mode="w|", format=tarfile.GNU_FORMAT, bufsize=2**20) as archive,
        ):
            for name, text in texts.items():
                content, member = io.BytesIO(text.encode()) if text else lines, tarfile.TarInfo(name)
                member.size = content.seek(0, io.SEEK_END)
                content.seek(0)
                archive.addfile(member, content)
    with path.open("rb") as packed:
        return f"{hashlib.file_digest(packed, 'sha256').hexdigest()} *{path.name}\n"
