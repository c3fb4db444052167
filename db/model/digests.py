"""The hashes that tell an unchanged record. Each fits a bigint."""

import msgspec
from xxhash import xxh3_64_intdigest

# Sorting a message's keys takes ten times its size in memory. PostgreSQL compares the few larger ones.
_LARGEST_SORTED = 4 * 2**20


def exact_number(text: str) -> msgspec.Raw:
    """For a decoder's `float_hook`: the number is encoded again exactly as it came."""
    return msgspec.Raw(text.encode())


_decode = msgspec.json.Decoder(float_hook=exact_number).decode
encode_canonically = msgspec.json.Encoder(order="sorted").encode


def digest(data: bytes) -> int:
    return xxh3_64_intdigest(data) - 2**63


def content_digest(body: bytes) -> int | None:
    """The same for any key order and spacing. None if the message is very large, or is not valid."""
    if len(body) > _LARGEST_SORTED:
        return None
    try:
        return digest(encode_canonically(_decode(body)))
    except ValueError, RecursionError:
        return None
