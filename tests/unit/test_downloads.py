"""Whatever RFC 9110 lets a server or a cache answer, and whatever curl takes for a proxy."""

import gzip
import socket
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from procs.dumps.download import Url
from procs.dumps.errors import TryLater
from procs.dumps.proxies import proxy_for
from procs.runtime.errors import Failure

FILE = bytes(range(250)) * 4
SIZE = len(FILE)


def answer(status, body=b"", *, cut=None, length=True, **headers):
    fields = {name.replace("_", "-"): value for name, value in headers.items()} | {"Connection": "close"}
    if length is not None:
        fields["Content-Length"] = len(body) if length is True else length
    head = f"HTTP/1.1 {status} X\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return head.encode() + b"\r\n" + body[:cut]


def part(first, end, size=SIZE, unit="bytes", **headers):
    return answer(206, FILE[first:end], Content_Range=f"{unit} {first}-{end - 1}/{size}", **headers)


def chunked(body, *, is_ended):
    head = answer(200, length=None, Transfer_Encoding="chunked")
    return head + b"%x\r\n%s\r\n" % (len(body), body) + b"0\r\n\r\n" * is_ended


@contextmanager
def serving(answers):
    """Yields the address, and the requests as they come."""
    requests = []

    def serve():
        with suppress(OSError):
            for each in answers:
                with listener.accept()[0] as connection:
                    requests.append(connection.recv(10_000).decode().lower())
                    connection.sendall(each)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield Url(f"http://127.0.0.1:{listener.getsockname()[1]}/file", timeout=1), requests
        listener.shutdown(socket.SHUT_RDWR)


BROKEN = answer(200, FILE, cut=400, ETag='"a"')
WHOLE = answer(200, FILE)


@pytest.mark.parametrize(
    "answers",
    {
        "the rest": [BROKEN, part(400, SIZE)],
        "the rest in slices": [BROKEN, part(400, 500), part(500, 900), part(900, SIZE)],
        "more than was asked for": [BROKEN, part(256, SIZE)],
        "a later part": [BROKEN, part(512, SIZE), WHOLE],
        "another letter case": [BROKEN, part(400, SIZE, unit="Bytes")],
        "no total": [BROKEN, part(400, SIZE, size="*")],
        "no ranges": [BROKEN, WHOLE],
        "416 for any range": [BROKEN, answer(416), WHOLE],
        "another node's tag": [BROKEN, part(400, SIZE, ETag='"b"'), WHOLE],
        "a break before our position": [BROKEN, answer(200, FILE, cut=100, length=None), WHOLE],
        "slices of an unknown total": [
            chunked(FILE[:400], is_ended=False),
            part(400, 700, size="*"),
            part(700, SIZE, size="*"),
            answer(416, Content_Range=f"bytes */{SIZE}"),
        ],
        "a break after the last byte": [
            chunked(FILE, is_ended=False),
            answer(416, Content_Range=f"bytes */{SIZE}"),
        ],
        "a break that looks like the end": [
            answer(200, FILE[:400], length=None),
            answer(200, length=SIZE),
            part(400, SIZE),
        ],
        "another weak tag": [answer(200, FILE, cut=400, ETag='W/"a"'), part(400, SIZE, ETag='W/"b"'), WHOLE],
        "416 for another variant": [BROKEN, answer(416, Content_Range="bytes */20"), WHOLE],
        "412 for any range": [BROKEN, answer(412), WHOLE],
        "gzip that a break ends": [
            answer(200, gzip.compress(FILE)[:-30], length=None, Content_Encoding="x-gzip"),
            answer(200, gzip.compress(FILE), Content_Encoding="x-gzip"),
        ],
        "gzip on the way": [
            answer(200, gzip.compress(FILE), cut=-30, Content_Encoding="gzip"),
            answer(200, gzip.compress(FILE), Content_Encoding="gzip"),
        ],
    }.items(),
    ids=lambda pair: pair[0],
)
def test_any_legal_answer_gives_the_file(answers):
    with serving(answers[1]) as (url, requests):
        assert (url.read_small(), len(requests)) == (FILE, len(answers[1]))


@pytest.mark.parametrize(
    "later", [part(400, SIZE, size=SIZE + 1), answer(200, FILE[::-1]), answer(200, FILE[:300])]
)
def test_a_file_that_has_really_changed_is_noticed(later):
    with serving([BROKEN, later]) as (url, _), pytest.raises(TryLater, match="changed while"):
        url.read_small()


def test_a_weak_tag_is_not_sent_back_and_neither_is_the_date_beside_it():
    first = answer(200, FILE, cut=400, ETag='W/"a"', Last_Modified="Sat, 02 Jan 2027 00:10:01 GMT")
    with serving([first, part(400, SIZE)]) as (url, requests):
        assert (url.read_small(), "if-range" in requests[1]) == (FILE, False)


@pytest.mark.parametrize(
    ("answers", "size"),
    [
        ([answer(200, length=SIZE)], SIZE),
        ([answer(200, length=None)], None),
        ([answer(200, length=20, Content_Encoding="gzip")], None),
        *(([answer(status), WHOLE], SIZE) for status in (403, 405, 501)),
    ],
)
def test_any_legal_answer_to_head(answers, size):
    with serving(answers) as (url, _):
        assert url.head().size == size


@pytest.mark.parametrize(
    ("address", "environment", "proxy"),
    [
        ("https://a.example/", {"HTTPS_PROXY": "proxy.example"}, "http://proxy.example:1080"),
        ("https://a.example/", {"https_proxy": " http://p:80/ ", "HTTPS_PROXY": "q"}, "http://p/"),
        ("http://a.example/", {"HTTPS_PROXY": "p:1", "ALL_PROXY": "http://u:pw@q:2"}, "http://u:pw@q:2"),
        ("http://a.example/", {"HTTPS_PROXY": "socks5://p:1"}, None),
        ("http://a.example/", {"ALL_PROXY": "socks5h://p:1", "NO_PROXY": "*"}, None),
        ("http://a.example/", {"http_proxy": "p:1", "no_proxy": "fd00::/8, [::1] .EXAMPLE"}, None),
        ("http://bad-example/", {"http_proxy": "p:1", "no_proxy": "example,fd00::/8"}, "http://p:1"),
        ("http://[fd00::5]/", {"http_proxy": "p:1", "NO_PROXY": "fd00::/8"}, None),
        ("http://[::1]:81/", {"http_proxy": "p:1", "NO_PROXY": "[::1]"}, None),
        ("http://10.1.2.3/", {"http_proxy": "p:1", "NO_PROXY": "10.0.0.0/8"}, None),
        ("http://a.example/", {"http_proxy": "p:1", "NO_PROXY": "a.example:81"}, "http://p:1"),
    ],
)
def test_the_proxy_is_chosen_as_curl_would(address, environment, proxy):
    assert proxy_for(httpx.URL(address), environment) == proxy


@pytest.mark.parametrize("value", ["socks5://user:hunter2@p:1", "http://user:hunter2@p:x"])
def test_a_proxy_that_is_needed_and_cannot_be_used_is_named_without_its_password(value):
    with pytest.raises(Failure, match=r"^all_proxy should be") as refusal:
        proxy_for(httpx.URL("https://a.example/"), {"all_proxy": value})
    assert "hunter2" not in str(refusal.value)


def test_variables_that_a_download_does_not_need_cost_it_nothing(monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "fd00::/8,127.0.0.1")
    with serving([WHOLE]) as (url, _):
        assert url.read_small() == FILE


def test_a_proxy_that_is_down_is_named(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "example.org")
    with pytest.raises(TryLater, match="through the proxy in http_proxy"):
        Url("http://127.0.0.1:2/file", timeout=0.1).read_small()
