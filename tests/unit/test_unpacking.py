"""We accept and refuse what `xz -t` and `gzip -t` do."""

import gzip
import io
import lzma
import random
import subprocess
import zlib

import pytest

from procs.dumps.unpacking import Block, HashingReader, blocks
from tests.support.dumps import xz_in_blocks
from tests.support.needs import program

CONTENT = b"".join(b"line %d\n" % number for number in range(400))
PACKERS = {
    "xz in one block": lambda data: lzma.compress(data, preset=0),
    "xz in blocks": lambda data: xz_in_blocks(data, 900),
    "xz in blocks with SHA-256": lambda data: xz_in_blocks(data, 900, "--check=sha256"),
    "gzip": lambda data: gzip.compress(data, mtime=0),
}


def in_buffer(block):
    block.unpack_into(buffer := bytearray(b"stale"))
    return bytes(buffer[: block.size])


def unpacked(packed, unpack):
    try:
        return b"".join(unpack(block) for block in blocks(HashingReader(io.BytesIO(packed))))
    except EOFError, lzma.LZMAError, zlib.error:
        return None


def damaged(first, second):
    whole, rnd = first + second, random.Random(1)
    yield from (first + between + second for between in (b"", bytes(3), bytes(4), bytes(8), b"junk"))
    yield from (whole + end for end in (bytes(1), bytes(4), b"junk", bytes(4) + b"x", first[:3]))
    # Each stream's header, index and footer, and some places between them.
    ends = [*range(len(first) - 45, len(first) + 26), *range(len(whole) - 30, len(whole))]
    for at in [*range(6, 26), *ends, *rnd.sample(range(6, len(whole)), 40)]:
        yield whole[:at] + bytes([whole[at] ^ 1 << rnd.randrange(8)]) + whole[at + 1 :]
    yield from (whole[:at] for at in ends[::4])


@pytest.mark.parametrize("form", PACKERS)
def test_the_verdict_and_the_content_are_those_of_the_program_itself(form):
    command, verdicts = [program(form.split()[0]), "-dc"], set()
    for packed in damaged(PACKERS[form](CONTENT), PACKERS[form](CONTENT[::-1])):
        theirs = subprocess.run(command, input=packed, capture_output=True)
        for unpack in (Block.unpack, in_buffer):
            assert unpacked(packed, unpack) == (None if theirs.returncode else theirs.stdout), theirs.stderr
        verdicts.add(bool(theirs.returncode))
    assert verdicts == {True, False}
