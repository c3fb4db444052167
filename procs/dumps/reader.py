"""From a source's lines to messages that the service will take, whether it holds a dump or messages."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw

from db.data_types import DATA_TYPES
from db.errors import BadMessage
from db.messages import HEAD, decode, record_decoder
from procs.dumps.sources import Source
from procs.dumps.streams import LONGEST_LINE, BadFile, read_lines
from procs.dumps.translate import translator

_MOST_BAD_FIRST_LINES = 100
_KEYS = msgspec.json.Decoder(dict[str, Raw])
_MESSAGE_KINDS = (b'"data"', b'"file_complete"', b'"extraction_complete"')
_MESSAGE_KEYS = {"sha256", "mbid", "external_links", "life_span", "begin_date", "end_date"} | {
    field.name for each in DATA_TYPES.values() for field in each.fields if "_" in field.name
} - {"begin_area", "end_area"}  # as dumps before 2024 spell them too
# Keys that only one kind of entity has in a dump.
_TELLTALES = {
    "artist": ("gender", "gender-id", "begin-area", "begin_area"),
    "label": ("label-code",),
    "release-group": ("primary-type", "secondary-types"),
    "release": ("media", "barcode", "status", "release-group", "label-info"),
    "recording": ("video", "isrcs", "length"),
    "work": ("iswcs", "languages"),
    "place": ("coordinates", "address"),
    "event": ("cancelled", "setlist"),
    "area": ("iso-3166-1-codes", "iso-3166-2-codes"),
    "instrument": ("description",),
}


@dataclass
class Run:
    """What came of some consecutive lines."""

    position: int = 0
    messages: list[tuple[int, bytes]] = field(default_factory=list)  # line number and body
    bad_lines: list[tuple[int, str]] = field(default_factory=list)


def read_messages(source: Source, longest: int = LONGEST_LINE) -> Iterator[Run]:
    """Raises BadFile. Bad first lines are held back until a good one shows that the format is right."""
    decoder, convert = record_decoder(source.data_type), None
    # Files of messages are named in the plural.
    is_plural = source.data_type.name in source.path.name.lower().replace("_", "-")
    by_name: Callable[[bytes], bytes] = bytes if is_plural else translator(source.data_type)
    run, number, any_good = Run(), 0, False
    for lines, run.position in read_lines(source, longest):
        for line in lines:
            number += 1
            try:
                if line is None:
                    raise BadMessage(f"longer than the limit of {longest:,} bytes")
                if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
                    continue
                shown = convert or _recognize(source, line)
                body = (shown or by_name)(line)
                if (head := decode(HEAD, body)).is_record:  # we send markers of our own
                    head.valid_mbid()
                    decode(decoder, body)
                    run.messages.append((number, body))
                    any_good, convert = True, shown
            except BadMessage as bad:
                run.bad_lines.append((number, bad.reason))
                if not any_good and len(run.bad_lines) >= _MOST_BAD_FIRST_LINES:
                    raise _wrong_format(source, run) from None
        if any_good:
            lines.clear()
            yield run
            run = Run()
    if not any_good:
        raise _wrong_format(source, run)


def _recognize(source: Source, line: bytes) -> Callable[[bytes], bytes] | None:
    """How to make messages of this file's lines; None if this one does not show their format."""
    entry, wanted = decode(_KEYS, line), source.data_type
    is_message = bytes(entry.get("type", b"")) in _MESSAGE_KINDS or b'"target_mbid"' in line
    if is_message or not _MESSAGE_KEYS.isdisjoint(entry):
        fields = {each.entity: {field.name for field in each.fields} for each in DATA_TYPES.values()}
        shared = {entity: len(names.intersection(entry)) for entity, names in fields.items()}
        convert: Callable[[bytes], bytes] = bytes
    elif "title" in entry or any("-" in key for key in entry) or b'"target-type"' in line:
        shared = {entity: sum(key in entry for key in keys) for entity, keys in _TELLTALES.items()}
        convert = translator(wanted)
    else:
        return None
    if shared[likeliest := max(shared, key=shared.__getitem__)] > shared[wanted.entity]:
        raise BadFile(f"{source} is of the wrong entity: it holds {likeliest}s, not {wanted.name}")
    return convert


def _wrong_format(source: Source, run: Run) -> BadFile:
    if not run.bad_lines:
        return BadFile(f"{source} holds no records")
    number, reason = run.bad_lines[0]
    return BadFile(
        f"{source} has the wrong format: it should hold one JSON {source.data_type.entity} a line,"
        f" as MusicBrainz's JSON dumps do (line {number}: {reason})"
    )
