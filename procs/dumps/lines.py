"""From text that begins and ends anywhere to whole lines, and from those to envelopes."""

import codecs
import io
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import msgspec
from msgspec import Raw

from db.model.data_types import QUEUE_TYPES, DataType
from db.model.envelopes import BadMessage, Envelope
from db.model.messages import HEAD, decode, probable_mbid, record_decoder
from procs.dumps.errors import Unreadable
from procs.dumps.sources import Source
from procs.dumps.translate import translator

LONGEST_LINE = 2**30
_LONGEST_IN_MEMORY = 8 * 2**20
_TOO_LONG = "too long for the memory that is left"
_MOST_BAD_FIRST_LINES = 100
_BATCH_LINES = 2000
_OPENING_BRACE = ord("{")
_KEYS = msgspec.json.Decoder(dict[str, Raw])
_ANY_JSON = msgspec.json.Decoder(Raw)
_MESSAGE_KINDS = (b'"data"', b'"file_complete"', b'"extraction_complete"')
_MESSAGE_FIELDS = {each.entity: {field.name for field in each.fields} for each in QUEUE_TYPES.values()}
_MESSAGE_KEYS = {"sha256", "mbid", "external_links", "life_span", "begin_date", "end_date"} | {
    name for names in _MESSAGE_FIELDS.values() for name in names if "_" in name
} - {"begin_area", "end_area"}  # as dumps before 2024 spell them too
_AREA_KEYS = ("area", "begin_area", "end_area")
# Keys that only one kind of entity has in a dump.
_TELLTALES = {
    "artist": {"gender", "gender-id", "begin-area", "begin_area"},
    "label": {"label-code"},
    "release-group": {"primary-type", "secondary-types"},
    "release": {"media", "barcode", "status", "release-group", "label-info"},
    "recording": {"video", "isrcs", "length"},
    "work": {"iswcs", "languages"},
    "place": {"coordinates", "address"},
    "event": {"cancelled", "setlist"},
    "area": {"iso-3166-1-codes", "iso-3166-2-codes"},
    "instrument": {"description"},
}


@dataclass(frozen=True)
class LostLine:
    reason: str
    mbid: str | None = None


class LongLine:
    """It waits in a file, so that only the process that parses it ever holds it. The file goes with this."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        self._path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        self.size = size

    def read(self, size: int = -1) -> bytes:
        with self._path.open("rb") as file:
            return file.read(size)


Lines = bytes | LongLine | LostLine  # some whole ones, or one that is special


class InPlace(NamedTuple):
    """Whole lines in a buffer, which are decoded where they lie."""

    buffer: bytearray
    start: int
    end: int

    def copy(self) -> bytes:
        return bytes(memoryview(self.buffer)[self.start : self.end])


class Joiner:
    """Holds back the unfinished line. A long one waits on disk, so that refusing it takes no memory."""

    def __init__(self) -> None:
        self._start = SpooledTemporaryFile(_LONGEST_IN_MEMORY)  # noqa: SIM115
        self._length = 0
        self._problem: str | None = None  # why the line that is being held is lost

    @property
    def held_bytes(self) -> int:
        return self._length

    def add(self, text: bytes) -> Iterator[Lines]:
        # A carriage return at the very end may be the first half of a line's end.
        end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
        if not end:
            self._hold(text)
            return
        start = 0
        if self._length:
            start = text.find(b"\n") + 1 or text.find(b"\r") + 1
            self._hold(text[:start])
            yield self._take()
        if start < end:
            yield text[start:end]
        self._hold(text[end:])

    def end(self) -> Iterator[Lines]:
        if self._length:
            yield self._take()

    def close(self) -> None:
        with suppress(OSError):
            self._start.close()

    def _hold(self, text: bytes) -> None:
        self._length += len(text)
        if self._length > LONGEST_LINE:
            self._problem = f"longer than the limit of {LONGEST_LINE:,} bytes"
        if not self._problem:
            try:
                self._start.write(text)
                self._start.flush()
            except OSError as error:
                self._problem = f"too long to be kept in TMPDIR: {error.strerror}"

    def _take(self) -> Lines:
        line: Lines
        if self._problem:
            line = LostLine(self._problem)
        elif self._length > _LONGEST_IN_MEMORY:
            line = LongLine(self._start, self._length)
        else:
            self._start.seek(0)
            line = self._start.read()
        self.close()
        self._start = SpooledTemporaryFile(_LONGEST_IN_MEMORY)  # noqa: SIM115
        self._length, self._problem = 0, None
        return line


def _split(text: bytes) -> list[bytes]:
    """The lines, with or without their ends."""
    if b"\r" in text:
        return text.splitlines()
    return io.BytesIO(text).readlines()  # several times as fast


def one_by_one(text: Lines | InPlace) -> list[Lines]:
    if isinstance(text, InPlace):
        text = text.copy()
    return [*_split(text)] if isinstance(text, bytes) else [text]


def lost(line: Lines, reason: str) -> LostLine:
    if isinstance(line, LostLine):
        return line
    start = line.read(_LONGEST_IN_MEMORY) if isinstance(line, LongLine) else line
    return LostLine(reason, probable_mbid(start))


def count_lines(text: Lines) -> int:
    """Of a text that ends with a line's end."""
    return (text.count(b"\n") or text.count(b"\r")) if isinstance(text, bytes) else 1


class Format(Enum):
    DUMP = auto()
    MESSAGES = auto()


@dataclass(frozen=True)
class BadLine:
    number: int | None  # None if it was written out of its turn
    reason: str
    mbid: str | None = None


@dataclass
class Parsed:
    """What came of some lines. A bad one gives a refused envelope."""

    envelopes: list[Envelope] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # each envelope's line

    def cut_to(self, most: int) -> bool:
        """Keep the lines up to that many good ones. Returns whether there were as many."""
        good = [at for at, envelope in enumerate(self.envelopes) if not envelope.refusal]
        if len(good) < most:
            return False
        end = good[most - 1] + 1
        del self.envelopes[end:], self.numbers[end:]
        return True

    def bad_lines(self) -> list[BadLine]:
        pairs = zip(self.numbers, self.envelopes, strict=True)
        return [BadLine(number, each.refusal.reason, each.mbid) for number, each in pairs if each.refusal]


@dataclass
class Parser:
    """Parses one source's lines in their order. A copy can go on in another process."""

    data_type: DataType
    likely_format: Format  # for the lines that come before any that shows it
    with_catalogue: bool = False
    validates: bool = False  # also find what only ingest would otherwise refuse
    format: Format | None = None
    lines: int = 0  # so far
    has_good_line: bool = False
    first_bad_lines: list[BadLine] = field(default_factory=list)  # those before any good one

    @classmethod
    def for_source(cls, source: Source, *, with_catalogue: bool = False, validates: bool = False) -> Parser:
        data_type = source.data_type
        file_name = source.location.name.lower().replace("_", "-")
        is_plural = data_type.name in file_name  # as the names of files of messages are
        likely = Format.MESSAGES if is_plural and data_type.has_queue else Format.DUMP
        return cls(data_type, likely, with_catalogue, validates)

    def parse(self, texts: Iterable[Lines | InPlace]) -> Iterator[Parsed]:
        """Raises Unreadable if the file is not what it should be."""
        parsed = Parsed()
        for text in texts:
            envelopes = self._skim(text) if isinstance(text, InPlace) else self._parse_lines(text)
            for envelope in envelopes:
                parsed.envelopes.append(envelope)
                parsed.numbers.append(self.lines)
                if len(parsed.numbers) == _BATCH_LINES:
                    yield parsed
                    parsed = Parsed()
        if parsed.numbers:
            yield parsed

    def _skim(self, text: InPlace) -> Iterator[Envelope]:
        """A good line of a dump is not copied. Any other goes the usual way."""
        buffer, start, end = text
        if self.validates or buffer.find(b"\r", start, end) >= 0:
            yield from self._parse_lines(text.copy())
            return
        skim = translator(self.data_type, with_catalogue=self.with_catalogue).skim
        while start < end:
            line = InPlace(buffer, start, start := buffer.find(b"\n", start, end) + 1)
            envelope = None
            if self.has_good_line and self.format is Format.DUMP and buffer[line.start] == _OPENING_BRACE:
                with suppress(BadMessage, MemoryError):
                    envelope = skim(memoryview(buffer)[line.start : line.end])
            if envelope:
                self.lines += 1
                yield envelope
            else:
                yield from self._parse_lines(line.copy())

    def _parse_lines(self, text: Lines) -> Iterator[Envelope]:
        if isinstance(text, LongLine):
            try:
                text = text.read()
            except MemoryError:
                text = lost(text, _TOO_LONG)
        if isinstance(text, LostLine):
            self.lines += 1
            yield self._refuse(BadMessage(text.reason), text.mbid)
        elif text.isspace():
            self.lines += count_lines(text)
        else:
            for line in _split(text):
                self.lines += 1
                line = line.removeprefix(codecs.BOM_UTF8)
                if line and not line.isspace() and (envelope := self._parse_line(line)):
                    yield envelope

    def require_records(self) -> None:
        """Call this after the last line."""
        if not self.has_good_line:
            raise self._wrong_format()

    def _parse_line(self, line: bytes) -> Envelope | None:
        """None for a marker: we make our own."""
        is_checked = self.validates or not self.has_good_line
        try:
            shown = self.format or self._recognize(line)
            if (shown or self.likely_format) is Format.DUMP:
                translate = translator(self.data_type, with_catalogue=self.with_catalogue)
                envelope = translate(line) if is_checked else translate.skim(line)
            elif self.data_type.embedding:
                raise BadMessage(f"a message, and {self.data_type.name} come only as a dump's lines")
            elif (head := decode(HEAD, line)).is_record:
                envelope = Envelope(line.strip(), head.valid_mbid())
            else:
                return None
            if is_checked:
                decode(record_decoder(self.data_type), envelope.body)
        except BadMessage as bad:
            return self._refuse(bad.with_traceback(None), _mbid_of_bad(line))
        except MemoryError:
            return self._refuse(BadMessage(_TOO_LONG), probable_mbid(line))
        self.format, self.has_good_line = shown, True
        return envelope

    def _refuse(self, refusal: BadMessage, mbid: str | None) -> Envelope:
        if not self.has_good_line:
            self.first_bad_lines.append(BadLine(self.lines, refusal.reason))
            if len(self.first_bad_lines) >= _MOST_BAD_FIRST_LINES:
                raise self._wrong_format()
        return Envelope(b"", mbid, refusal)

    def _recognize(self, line: bytes) -> Format | None:
        """None if this line does not show the file's format."""
        entry = decode(_KEYS, line)
        is_message = bytes(entry.get("type", b"")) in _MESSAGE_KINDS or b'"target_mbid"' in line
        if is_message or not _MESSAGE_KEYS.isdisjoint(entry):
            shown, signs = Format.MESSAGES, _MESSAGE_FIELDS
        elif "title" in entry or any("-" in key for key in entry) or b'"target-type"' in line:
            shown, signs = Format.DUMP, _TELLTALES
        elif self._fits_only_a_message(entry):
            return Format.MESSAGES
        else:
            return None
        matches = {entity: len(keys.intersection(entry)) for entity, keys in signs.items()}
        likeliest = max(matches, key=matches.__getitem__)
        if matches[likeliest] > matches.get(self.data_type.entity, 0):
            raise Unreadable(f"of the wrong entity: it holds {likeliest}s, not {self.data_type.name}")
        return shown

    def _fits_only_a_message(self, entry: dict[str, Raw]) -> bool:
        """A dump's areas are objects, and its releases and release groups have a title for a name."""
        has_area_as_text = any(bytes(entry.get(key, b"")).startswith(b'"') for key in _AREA_KEYS)
        has_name_for_title = "name" in entry and self.data_type.title_key != "name"
        return self.data_type.has_queue and (has_area_as_text or has_name_for_title)

    def _wrong_format(self) -> Unreadable:
        if not self.first_bad_lines:
            return Unreadable("empty: it holds no records")
        first = self.first_bad_lines[0]
        return Unreadable(
            f"in the wrong format: it should hold one JSON {self.data_type.entity} a line,"
            f" as MusicBrainz's JSON dumps do (line {first.number}: {first.reason})"
        )


def _mbid_of_bad(line: bytes) -> str | None:
    """A line that is garbled, and not just cut short, may be the remains of several entities."""
    try:
        _ANY_JSON.decode(line)
    except msgspec.DecodeError as error:
        if "truncated" not in str(error):
            return None
    except RecursionError:
        pass
    return probable_mbid(line)
