"""From pieces of text, which begin and end anywhere, to whole lines."""

import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

from procs.dumps.content import Content

LONGEST_LINE = 2**30
_LONGEST_IN_MEMORY = 32 * 2**20
_UNPACKED_AHEAD = 2


@dataclass(frozen=True)
class LostLine:
    reason: str


Text = bytes | LostLine  # some whole lines, or one that could not be read


class Joiner:
    """Holds back the unfinished line. A long one waits on disk, so that refusing it takes no memory."""

    def __init__(self, longest: int = LONGEST_LINE) -> None:
        self._longest = longest
        self._start = SpooledTemporaryFile(_LONGEST_IN_MEMORY)  # noqa: SIM115
        self._length = 0

    def add(self, text: bytes) -> Iterator[Text]:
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

    def end(self) -> Iterator[Text]:
        if self._length:
            yield self._take()

    def close(self) -> None:
        self._start.close()

    def _hold(self, text: bytes) -> None:
        self._length += len(text)
        if self._length <= self._longest:
            self._start.write(text)

    def _take(self) -> Text:
        length, self._length = self._length, 0
        with self._start as start:
            self._start = SpooledTemporaryFile(_LONGEST_IN_MEMORY)  # noqa: SIM115
            if length > self._longest:
                return LostLine(f"longer than the limit of {self._longest:,} bytes")
            start.seek(0)
            try:
                return start.read()
            except MemoryError:
                return LostLine("too long for the memory that is left")


def split(text: bytes) -> list[bytes]:
    """The lines, with or without their ends."""
    if b"\r" in text:
        return text.splitlines()
    return io.BytesIO(text).readlines()  # several times as fast


def count_lines(text: Text) -> int:
    """Of a text that ends with a line's end."""
    return 1 if isinstance(text, LostLine) else text.count(b"\n") or text.count(b"\r")


def texts_in_order(content: Content, longest: int = LONGEST_LINE) -> Iterator[Text]:
    """All of the source, checked to its end. Blocks are unpacked a little ahead, on other cores."""
    joiner, after_text = Joiner(longest), b""
    ahead: deque[tuple[int, Future[tuple[bytes, bytes]]]] = deque()
    pieces = content.pieces()
    try:
        with ThreadPoolExecutor(_UNPACKED_AHEAD) as threads:
            while True:
                while len(ahead) < _UNPACKED_AHEAD and (piece := next(pieces, None)):
                    ahead.append((piece.position, threads.submit(piece.unpack)))
                if not ahead:
                    break
                position, unpacking = ahead.popleft()
                text, after_text = unpacking.result()
                content.position = position
                yield from joiner.add(text)
                yield b""  # so that even a line without end shows progress
        content.finish(after_text)  # first, or the last line of a file that was cut short would be read
        yield from joiner.end()
    finally:
        joiner.close()
