"""Where a source's bytes come from."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol


class Location(Protocol):
    """Its text, which is shown to the user, holds no secret."""

    @property
    def name(self) -> str:
        """The last part of its path."""

    @property
    def folders(self) -> tuple[str, ...]:
        """The other parts, outermost first."""

    def open(self) -> IO[bytes]:
        """A read returns less than it was asked for only at the end."""


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def folders(self) -> tuple[str, ...]:
        return self.path.parent.resolve().parts

    def open(self) -> IO[bytes]:
        return self.path.open("rb")


@dataclass(frozen=True)
class Descriptor:
    """Standard input, or the shell's `<(…)`. Our other processes reach it through the one that has it."""

    number: int
    owner: int = os.getpid()

    def __str__(self) -> str:
        return f"/dev/fd/{self.number}" if self.number else "standard input"

    @property
    def name(self) -> str:
        return str(self.number or "-")

    @property
    def folders(self) -> tuple[str, ...]:
        return ()

    def open(self) -> IO[bytes]:
        if self.number == 0 or self.owner == os.getpid():
            return os.fdopen(self.number, "rb", closefd=False)
        # Without O_NONBLOCK, opening a pipe whose writer has finished would wait for another.
        reopened = os.open(f"/proc/{self.owner}/fd/{self.number}", os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(reopened, True)
        return os.fdopen(reopened, "rb")
