"""A file on a web server as a stream, which goes on where it stopped when its connection breaks."""

import io
import logging
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.metadata import version
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import httpx
from xxhash import xxh3_128

from db.errors import Outage
from db.retrying import Retry
from procs.dumps.errors import AccessRefused, NotFound, NotYet, TryLater
from procs.runtime.errors import Failure
from procs.runtime.settings import without_secrets

T = TypeVar("T")

_GONE = (404, 410)
_PATIENCE_UNDER_WAY = 10  # times the timeout: giving up then would waste all that has come
_LARGEST_SMALL_FILE = 2**20

for _library in ("httpx", "httpcore"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)  # they would log addresses, and so tokens


class _Unavailable(Outage):
    longest_delay = 30.0

    def __init__(self, problem: str, retry_after: float = 0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class Head(NamedTuple):
    size: int | None
    validator: str | None  # changes when the file does


@dataclass(frozen=True)
class Url:
    address: str = field(repr=False)  # it may hold a token
    timeout: float

    def __str__(self) -> str:
        return without_secrets(self.address)

    def __truediv__(self, name: str) -> "Url":
        path, mark, query = self.address.partition("?")
        return Url(f"{path.rstrip('/')}/{name}{mark}{query}", self.timeout)

    @property
    def parent(self) -> "Url":
        path, mark, query = self.address.partition("?")
        return Url(f"{path.rstrip('/').rpartition('/')[0]}{mark}{query}", self.timeout)

    @property
    def name(self) -> str:
        return self._parts[-1]

    @property
    def folders(self) -> tuple[str, ...]:
        return self._parts[:-1]

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Download(self))

    def read_small(self) -> bytes:
        with self.open() as file:
            content = file.read(_LARGEST_SMALL_FILE + 1)
        if len(content) > _LARGEST_SMALL_FILE:
            raise Failure(f"{self} is far larger than it should be: is that the right address?")
        return content

    def head(self) -> Head:
        """Raises NotFound if there is no such file."""

        def ask() -> Head:
            response = _request(self, "HEAD")
            if response.status_code in (405, 501):  # it does not know HEAD
                response.close()
                response = _request(self, "GET")
            elif response.request.method == "HEAD":
                response.read()  # nothing, and that keeps the connection for the next question
            with closing(response):
                _require_success(self, response)
                return Head(_length(response), _validator(response))

        return _retrying(self, ask, self.timeout)

    @property
    def _parts(self) -> tuple[str, ...]:
        return tuple(map(unquote, urlsplit(self.address).path.rstrip("/").split("/")))


class _Download(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self._url = url
        self._response: httpx.Response | None = None
        self._parts: Iterator[bytes] = iter(())
        self._unread = memoryview(b"")
        self._position = 0
        self._digest = xxh3_128()  # of all that has come
        self._validator: str | None = None
        self._size: int | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            patience = self._url.timeout * (_PATIENCE_UNDER_WAY if self._position else 1)
            self._unread = memoryview(_retrying(self._url, self._next_part, patience))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _hang_up(self) -> None:
        response, self._response = self._response, None
        if response:
            response.close()

    def _next_part(self) -> bytes:
        if self._position == self._size:
            return b""
        try:
            part = b"" if self._response else self._connect()
            part = part or next(self._parts, b"")
            if not part and self._size is not None and self._position < self._size:
                raise httpx.ReadError("it ended early")
        except BaseException:
            self._hang_up()
            raise
        self._position += len(part)
        self._digest.update(part)
        return part

    def _connect(self) -> bytes:
        """Returns any new bytes that it had to read."""
        headers = {"Range": f"bytes={self._position}-"} if self._position else {}
        if self._position and self._validator:
            headers["If-Range"] = self._validator
        response = self._response = _request(self._url, "GET", headers)
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise self._changed()
        if self._position and response.status_code in _GONE:
            raise NotYet(f"{self._url} was withdrawn while it was being downloaded: try again later.")
        _require_success(self._url, response)
        self._parts = filter(None, response.iter_raw())
        if response.status_code == httpx.codes.PARTIAL_CONTENT:
            if not self._follows_on(response.headers.get("Content-Range", "")):
                raise self._changed()
            return b""
        self._validator = _validator(response)
        self._size = _length(response)
        return self._skip_what_we_have()

    def _follows_on(self, content_range: str) -> bool:
        """Whether a range, such as `bytes 100-999/1000`, is the rest of the file that we have begun."""
        span, _, size = content_range.removeprefix("bytes ").partition("/")
        is_same_size = self._size is None or size in (str(self._size), "*")
        return is_same_size and span.startswith(f"{self._position}-")

    def _skip_what_we_have(self) -> bytes:
        """The server starts over, so it must send the same again."""
        digest, left, rest = xxh3_128(), self._position, b""
        while left:
            if not (part := next(self._parts, b"")):
                raise self._changed()
            digest.update(part[:left])
            left, rest = max(left - len(part), 0), part[left:]
        if digest.digest() != self._digest.digest():
            raise self._changed()
        return rest

    def _changed(self) -> TryLater:
        return TryLater(f"{self._url} changed while it was being downloaded: try again later.")


@cache
def _client() -> httpx.Client:
    """It takes its proxy from the usual variables, and trusts the system's certificates or SSL_CERT_FILE."""
    headers = {
        "User-Agent": f"brainztableinator/{version('brainztableinator')}",
        "Accept-Encoding": "identity",
    }
    return httpx.Client(headers=headers, follow_redirects=True, verify=ssl.create_default_context())


def _request(url: Url, method: str, headers: dict[str, str] | None = None) -> httpx.Response:
    request = _client().build_request(method, url.address, headers=headers, timeout=url.timeout)
    return _client().send(request, stream=True)


def _length(response: httpx.Response) -> int | None:
    text = response.headers.get("Content-Length", "")
    return int(text) if text.isdecimal() else None


def _validator(response: httpx.Response) -> str | None:
    tag: str = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified")


def _require_success(url: Url, response: httpx.Response) -> None:
    status = response.status_code
    if status in _GONE:
        raise NotFound(f"{url} is not there.")
    if status in (408, 425, 429) or response.is_server_error:
        problem = f"the server answers {status} {httpx.codes.get_reason_phrase(status)}"
        raise _Unavailable(problem, _retry_after(response))
    if status in (400, 401, 403):
        raise AccessRefused(f"{url}: the server refuses access ({status}).")
    if not response.is_success:
        raise Failure(f"{url}: the server answers {status}.")


def _retrying(url: Url, job: Callable[[], T], patience: float) -> T:
    def attempt() -> T:
        try:
            return job()
        except (httpx.UnsupportedProtocol, httpx.TooManyRedirects, httpx.InvalidURL) as error:
            raise Failure(f"{url} cannot be fetched ({type(error).__name__}).") from None
        except httpx.TransportError as error:
            raise _Unavailable(_explain(url, error)) from None

    try:
        return Retry(_Unavailable, patience).call(attempt)
    except _Unavailable as last:
        raise TryLater(f"{url} cannot be fetched now: {last}. Try again later.", last.retry_after) from None


def _explain(url: Url, error: BaseException) -> str:
    """Never in the error's own words, which can quote the request."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice = "to trust a private authority, set SSL_CERT_FILE"
            raise Failure(f"{url} has a bad certificate: {cause.verify_message} ({advice}).") from None
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.ProxyError):
        return "the proxy refuses"
    return "the server has stalled" if isinstance(error, httpx.TimeoutException) else "the connection broke"


def _retry_after(response: httpx.Response) -> float:
    text = response.headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return int(text[:9])
    with suppress(ValueError, TypeError):
        return max((parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds(), 0)
    return 0
