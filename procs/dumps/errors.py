"""The ways in which reading a source, or loading it, fails."""

from procs.runtime.errors import Failure


class BadFile(Failure):
    """Nothing more can be read from this source."""


class WrongChecksum(BadFile):
    """It is not the file that it should be, so not even its version can be believed."""

    @classmethod
    def of(cls, file: object) -> WrongChecksum:
        return cls(f"{file} has another checksum than SHA256SUMS lists: download it again")


class NewerFormat(BadFile):
    """Only a later release of this program can read it."""


class Unreadable(Exception):
    """The same, from code that does not know the source. The message completes "FILE is …"."""


class DatabaseUnfit(Failure):
    """Only a person can mend the database, so waiting for it would be in vain."""


class TooOld(Failure):
    """A newer dump is stored."""


class TryLater(Failure):
    """A download cannot be had now, and may be later."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds  # how long the server has asked us to wait


class NotYet(TryLater):
    """A dump is still being uploaded, or has made way for the next."""


class Busy(NotYet):
    """Someone else has a type's tables or its lease for now."""


class AccessRefused(Failure):
    """The server wants a token or a login, or another one."""


class NotFound(TryLater):
    """The server says that there is no such file."""


class NoRedirects(Failure):
    """It concerns no type."""

    def __init__(self, cause: Failure) -> None:
        super().__init__(f"The merged MBIDs are left as they were. {cause}")
