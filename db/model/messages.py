"""The message formats, and decoding that names the field at fault."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from db.model.data_types import JSON_TYPES, DataType
from db.model.envelopes import MBID_PATTERN, BadMessage, is_mbid

Count = Annotated[int, Meta(ge=0, le=2**53)]

# A key that holds an MBID, any other string, or a bracket.
_TOKEN = re.compile(
    rf'"(?P<key>id|mbid)"\s*+:\s*+"(?P<mbid>{MBID_PATTERN})"|"(?:[^"\\]++|\\.)*+"?|[][{{}}]'.encode()
)
_MOST_TOKENS = 2_000_000
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_INDEXABLE_BYTES = 2000
# Finding the field at fault takes twenty times a message's size, so larger ones are refused without it.
_LARGEST_SEARCHED = 8 * 2**20


class Head(Struct, gc=False):
    """Enough of a message to tell whether the rest needs reading."""

    type: Literal["data", "file_complete", "extraction_complete"] | None = None
    id: str | None = None
    mbid: str | None = None

    @property
    def is_record(self) -> bool:
        return self.type is None or self.type == "data"

    def valid_mbid(self) -> str:
        for candidate in (self.id, self.mbid):
            if candidate and is_mbid(candidate):
                return candidate.lower()
        raise BadMessage("no valid MBID", "id")


class Marker(Struct):
    """A `file_complete` or an `extraction_complete`."""

    type: str
    total_processed: Count | None = None
    partial: bool | None = None
    version: Annotated[str, Meta(max_length=200, pattern=r"\A[^\x00]*\Z")] | None = None
    record_counts: dict[str, Count] | None = None


class LifeSpan(Struct, gc=False):
    begin: str | None = None
    end: str | None = None
    ended: bool | None = None


class Relation(Struct, gc=False):
    type: str | None = None
    target_type: str | None = None
    target_mbid: str | None = None
    direction: str | None = None
    attributes: list[Any] | None = None
    begin_date: str | None = None
    end_date: str | None = None
    ended: bool | None = None


class Link(Struct, gc=False):
    service: str | None = None
    url: str | None = None
    ended: bool | None = None


def _number(text: str) -> int | float:
    # jsonb holds 1.0 equal to 1, so the attributes that key a relationship must too.
    if math.isinf(number := float(text)):
        raise ValueError("out of range")
    return int(Decimal(text)) if number.is_integer() else number


HEAD = msgspec.json.Decoder(Head)
MARKER = msgspec.json.Decoder(Marker)
ANYTHING: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=_number)


def record_fields(data_type: DataType) -> dict[str, Any]:
    """The optional fields of a record, with their types."""
    optional = {field.name: JSON_TYPES[field.sql_type] for field in data_type.fields}
    optional |= {"sha256": str, "relations": list[Relation], "external_links": list[Link]}
    if data_type.has_life_span:
        optional |= {"life_span": LifeSpan, "begin_date": str, "end_date": str, "ended": bool}
    return optional


@cache
def record_decoder(data_type: DataType) -> msgspec.json.Decoder[Any]:
    optional = record_fields(data_type)
    fields: list[Any] = [("name", str), *((name, kind | None, None) for name, kind in optional.items())]
    return msgspec.json.Decoder(msgspec.defstruct("Record", fields, gc=False), float_hook=_number)


def decode[T](decoder: msgspec.json.Decoder[T], body: bytes | memoryview) -> T:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise _wrong_shape(str(error)) from None
    except msgspec.DecodeError:
        refuse_unstorable_text(bytes(body))
        raise BadMessage("not valid JSON") from None
    except UnicodeDecodeError:
        raise BadMessage("not valid UTF-8") from None
    except RecursionError:
        raise BadMessage("nested too deeply") from None


def refuse_unstorable_text(body: bytes) -> None:
    """Raise if the message holds text that JSON can spell and PostgreSQL cannot store."""
    try:
        texts = list(_texts(body))
    except UnicodeDecodeError:
        raise BadMessage("not valid UTF-8") from None
    for field, text in texts:
        if found := _UNSTORABLE.search(text):
            problem = "holds \\u0000" if found[0] == "\0" else "holds a lone surrogate"
            raise BadMessage(problem, field.encode("unicode_escape").decode())


def overlong_field(body: bytes) -> str:
    """The field to blame for an index entry that is too large, which PostgreSQL does not name."""
    indexed = re.compile(r"name$|relations\[|external_links\[")
    texts = _texts(body, errors="replace")
    sizes = [(len(text.encode(errors="replace")), field) for field, text in texts if indexed.match(field)]
    size, field = max(sizes, default=(0, ""))
    return field if size > _INDEXABLE_BYTES else ""


def probable_mbid(body: bytes) -> str | None:
    """Whom a message or a line is about, even if it is cut short or cannot be decoded.

    Only its outermost object counts: the first MBID in a line may well be that of its area.
    """
    if not re.match(rb"\s*\{", body):
        return None
    depth, fallback = 0, None
    for token in islice(_TOKEN.finditer(body), _MOST_TOKENS):
        first_byte = body[token.start()]
        depth += (first_byte in b"[{") - (first_byte in b"]}")
        if depth == 0:
            break
        if depth == 1 and token["key"]:
            fallback = token["mbid"].decode().lower()
            if token["key"] == b"id":
                break
    return fallback


def _wrong_shape(error: str) -> BadMessage:
    problem, _, path = error.rpartition(" - at `$.") if " - at `$." in error else (error, "", "")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return BadMessage("missing", missing[1])
    if not path:
        return BadMessage("not a JSON object")
    if problem.startswith("Invalid enum value"):
        problem = "unknown kind of message"
    elif "matching regex" in problem:
        problem = "holds \\u0000" if "x00" in problem else "not a valid MBID"
    elif "of length" in problem:
        problem = "too long"
    elif re.search("[<>]= |out of range", problem):
        problem = "number out of range"
    return BadMessage(problem.replace("`", "").replace("Expected", "expected"), path.rstrip("`"))


def _texts(body: bytes, errors: str = "strict") -> Iterator[tuple[str, str]]:
    """Every key and string with its path. Uses `json`, which accepts the text that msgspec refuses."""
    if len(body) > _LARGEST_SEARCHED:
        return
    document = body.decode(errors=errors)
    try:
        pending: list[tuple[str, object]] = [("", json.loads(document))]
    except ValueError, RecursionError:
        return
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            yield path.removeprefix("."), value
        elif isinstance(value, list):
            pending += [(f"{path[:200]}[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, dict):
            for key, item in value.items():
                inner = f"{path}.{key}"[:200]
                pending += [(inner, key), (inner, item)]
