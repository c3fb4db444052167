"""A file on a web server as a stream, which goes on where it stopped when its connection breaks."""

import io
import logging
import os
import re
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

import httpx
from xxhash import xxh3_128

from db.errors import Outage
from db.retrying import LONGEST_RETRY_AFTER, Retry
from procs.dumps.errors import AccessRefused, NotFound, NotYet, TryLater
from procs.dumps.events import download_listener
from procs.dumps.proxies import proxy_for, proxy_variable
from procs.dumps.silence import telling_of_silence
from procs.runtime.errors import Failure
from procs.runtime.settings import without_secrets

_GONE = (404, 410)
_NO_HEAD = (403, 405, 501)  # the first is from an address that is signed for GET alone
_ABOUT_RANGE = (206, 400, 412, 416)
_SLOW_DOWN = (429, 503)
_CONTENT_RANGE = re.compile(r"bytes +(?:(?P<first>\d+)-(?P<last>\d+)|\*)/(?P<size>\d+|\*)", re.IGNORECASE)
_LONGEST_INTERVAL = 4
_PATIENCE_UNDER_WAY = 10  # times the timeout: giving up then would waste all that has come
_LARGEST_SMALL_FILE = 2**20

for _library in ("httpx", "httpcore"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)  # they would log addresses, and so tokens


class _Unavailable(Outage):
    longest_delay = 30.0

    def __init__(self, problem: str, retry_after: float = 0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class _Unreachable(_Unavailable):
    longest_delay = 4.0  # asking costs the server nothing


class Head(NamedTuple):
    size: int | None
    validator: str | None  # changes when the file does


@dataclass(frozen=True)
class Url:
    address: str = field(repr=False)  # it may hold a token
    timeout: float
    pace: Pace | None = None

    def __str__(self) -> str:
        return without_secrets(self.address)

    def __truediv__(self, name: str) -> Url:
        path, mark, query = self.address.partition("?")
        return replace(self, address=f"{path.rstrip('/')}/{name}{mark}{query}")

    @property
    def parent(self) -> Url:
        path, mark, query = self.address.partition("?")
        return replace(self, address=f"{path.rstrip('/').rpartition('/')[0]}{mark}{query}")

    @property
    def name(self) -> str:
        return self._parts[-1]

    @property
    def folders(self) -> tuple[str, ...]:
        return self._parts[:-1]

    def open(self) -> IO[bytes]:
        return self.open_at(0)

    def open_at(self, position: int) -> IO[bytes]:
        return io.BufferedReader(_Download(self, position))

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
            response.read()  # nothing, and that keeps the connection for the next question
            if response.status_code in _NO_HEAD:
                response = _request(self, "GET")
            with closing(response):
                _require_success(self, response)
                size = None if _is_encoded(self, response) else _length(response)
                return Head(size or None, _stamp(response))

        return _retrying(self, ask, self.timeout)

    @property
    def _parts(self) -> tuple[str, ...]:
        return tuple(map(unquote, urlsplit(self.address).path.rstrip("/").split("/")))


class _Download(io.RawIOBase):
    def __init__(self, url: Url, start: int) -> None:
        self._url = url
        self._response: httpx.Response | None = None
        self._parts: Iterator[bytes] = iter(())
        self._unread = memoryview(b"")
        self._start = self._position = start
        self._digest = xxh3_128()  # of all that has come
        self._stamp: str | None = None
        self._validator: str | None = None
        self._size: int | None = None
        self._range_end: int | None = None  # if this response is a range
        self._takes_ranges = True
        self._is_unframed = False  # this response ends only by closing its connection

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
        try:
            while self._position != self._size:
                part = b"" if self._response else self._connect()
                if part := part or next(self._parts, b""):
                    self._position += len(part)
                    self._digest.update(part)
                    return part
                if self._has_ended():
                    break
                was_whole_range = self._position == self._range_end
                self._hang_up()
                if not was_whole_range:  # a cache may send a file in slices
                    raise httpx.ReadError("it ended early")
        except BaseException:
            self._hang_up()
            raise
        return b""

    def _has_ended(self) -> bool:
        """Ask this at the end of a response."""
        if self._size is None and self._is_unframed:  # then a broken connection looks just like the end
            self._size = self._url.head().size
        if self._size is None:
            return self._range_end is None
        return self._position >= self._size

    def _connect(self) -> bytes:
        """Returns any new bytes that it had to read."""
        self._range_end = None
        if self._position and self._takes_ranges:
            headers = {"Range": f"bytes={self._position}-"}
            if self._validator:
                headers["If-Range"] = self._validator
            response = self._get(headers)
            if response.status_code not in _ABOUT_RANGE:
                return self._start_over(response)
            if (rest := self._go_on(response)) is not None:
                return rest
            self._hang_up()
        return self._start_over(self._get({}))

    def _get(self, headers: dict[str, str]) -> httpx.Response:
        response = self._response = _request(self._url, "GET", headers)
        if self._position and response.status_code in _GONE:
            raise NotYet(f"{self._url} was withdrawn while it was being downloaded: try again later.")
        if not (headers and response.status_code in _ABOUT_RANGE):
            _require_success(self._url, response)
        self._parts = filter(
            None, _decoded(response) if _is_encoded(self._url, response) else response.iter_raw()
        )
        return response

    def _go_on(self, response: httpx.Response) -> bytes | None:
        """For the answer to a range. None if it is of no use, so that the whole file must be asked for."""
        stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
        if not stated or _is_encoded(self._url, response):
            return None
        size = None if stated["size"] == "*" else int(stated["size"])
        if stated["first"] and None not in (size, self._size) and size != self._size:
            raise self._changed()
        if self._stamp and _stamp(response) not in (None, self._stamp):
            return None
        if stated["first"] is None:  # it has nothing past our position
            if size != self._position:
                return None
            self._size, self._parts = size, iter(())
            return b""
        first, end = int(stated["first"]), int(stated["last"]) + 1
        if not first <= self._position < end:
            return None
        self._size, self._range_end, self._is_unframed = size or self._size, end, False
        if not self._stamp:
            self._stamp, self._validator = _stamp(response), _validator(response)
        return self._skip(self._position - first, lambda _known: None)

    def _start_over(self, response: httpx.Response) -> bytes:
        """The server sends the file from its start, so it must send the same again."""
        is_encoded = _is_encoded(self._url, response)
        size = None if is_encoded else _length(response)
        if size is not None and size < self._position:
            raise self._changed()
        digest = xxh3_128()
        self._parts = chain(filter(None, [self._skip(self._start, lambda _unwanted: None)]), self._parts)
        rest = self._skip(self._position - self._start, digest.update)
        if digest.digest() != self._digest.digest():
            raise self._changed()
        self._size, self._stamp, self._validator = size, _stamp(response), _validator(response)
        self._takes_ranges = not is_encoded  # a range would count the encoded bytes
        self._is_unframed = size is None and not is_encoded and "Transfer-Encoding" not in response.headers
        return rest

    def _skip(self, count: int, use: Callable[[bytes], object]) -> bytes:
        """Returns what has come beyond those bytes."""
        rest = b""
        while count:
            if not (part := next(self._parts, b"")):
                raise httpx.ReadError("it ended early")
            use(part[:count])
            count, rest = max(count - len(part), 0), part[count:]
        return rest

    def _changed(self) -> TryLater:
        return TryLater(f"{self._url} changed while it was being downloaded: try again later.")


class Pace:
    """Keeps the requests to one server apart, and further apart once it has asked us to slow down."""

    def __init__(self, requests_a_second: float) -> None:
        self._interval = 1 / requests_a_second
        self.next_at = 0.0
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            time.sleep(max(self.next_at - time.monotonic(), 0))
            self.next_at = time.monotonic() + self._interval

    def slow_down(self, pause: float) -> None:
        self._interval = min(self._interval * 2, _LONGEST_INTERVAL)
        self.next_at = time.monotonic() + max(pause if pause <= LONGEST_RETRY_AFTER else 0, self._interval)


class _Transport(httpx.BaseTransport):
    """Chooses a proxy for each request, and so for each step of a redirection."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return _transport_through(proxy_for(request.url, os.environ)).handle_request(request)


@cache
def _transport_through(proxy: str | None) -> httpx.HTTPTransport:
    """It trusts the system's certificates, or SSL_CERT_FILE."""
    trusted = ssl.create_default_context()
    is_secure = proxy and proxy.startswith("https:")
    through = proxy and httpx.Proxy(proxy, ssl_context=trusted if is_secure else None)
    return httpx.HTTPTransport(verify=trusted, proxy=through or None)


@cache
def _client() -> httpx.Client:
    headers = {
        "User-Agent": f"brainztableinator/{version('brainztableinator')}",
        "Accept-Encoding": "identity",
    }
    return httpx.Client(headers=headers, follow_redirects=True, transport=_Transport(), trust_env=False)


def _request(url: Url, method: str, headers: dict[str, str] | None = None) -> httpx.Response:
    if url.pace:
        url.pace.wait()
    request = _client().build_request(method, url.address, headers=headers, timeout=url.timeout)
    response = _client().send(request, stream=True)
    if url.pace and response.status_code in _SLOW_DOWN:
        url.pace.slow_down(_retry_after(response))
    return response


def _is_encoded(url: Url, response: httpx.Response) -> bool:
    """Against our wish. But some servers say so of any file that is gzip by itself."""
    coding = response.headers.get("Content-Encoding", "").strip().lower()
    return coding not in ("", "identity") and not url.name.lower().endswith("gz")


def _decoded(response: httpx.Response) -> Iterator[bytes]:
    """httpx would take a gzip stream that is cut short for a whole one."""
    if not response.headers["Content-Encoding"].strip().lower().endswith("gzip"):
        yield from response.iter_bytes()
        return
    unpacker = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        yield from map(unpacker.decompress, response.iter_raw())
    except zlib.error as error:
        raise httpx.DecodingError(str(error)) from None
    if not unpacker.eof:
        raise httpx.ReadError("it ended early")


def _stamp(response: httpx.Response) -> str | None:
    """It changes when the file does."""
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "") or None


def _length(response: httpx.Response) -> int | None:
    text = response.headers.get("Content-Length", "")
    return int(text) if text.isdecimal() else None


def _validator(response: httpx.Response) -> str | None:
    """For If-Range, which takes no weak tag, and a date only from a server that gives no tag."""
    tag: str = response.headers.get("ETag", "")
    if tag:
        return tag if tag.startswith('"') else None
    return str(response.headers.get("Last-Modified", "")) or None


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
        raise Failure(f"{url}: the server answers {status}{_through_proxy(url)}.")


def _retrying[T](url: Url, job: Callable[[], T], patience: float) -> T:
    listener = download_listener.get()
    is_waiting = False

    def tell(reason: str | None) -> None:
        nonlocal is_waiting
        if reason or is_waiting:
            listener(reason and f"{url} cannot be fetched now: {reason}")
        is_waiting = bool(reason)

    def attempt() -> T:
        try:
            with telling_of_silence(tell, url.pace.next_at if url.pace else 0):
                return job()
        except (
            httpx.UnsupportedProtocol,
            httpx.TooManyRedirects,
            httpx.InvalidURL,
            httpx.DecodingError,
        ) as error:
            raise Failure(f"{url} cannot be fetched ({type(error).__name__}).") from None
        except httpx.TransportError as error:
            raise _Unreachable(_explain(url, error) + _through_proxy(url)) from None

    try:
        result = Retry(_Unavailable, patience, tell=tell).call(attempt)
    except _Unavailable as last:
        raise TryLater(f"{url} cannot be fetched now: {last}. Try again later.", last.retry_after) from None
    tell(None)
    return result


def _through_proxy(url: Url) -> str:
    variable = proxy_variable(httpx.URL(url.address), os.environ)
    return f" (through the proxy in {variable})" if variable else ""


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
        moment = parsedate_to_datetime(text)
        return max((moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)
    return 0
