"""A stand-in on loopback for MusicBrainz's two download servers. It can misbehave on request."""

import json
import mmap
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN = "s3cret-t0ken"


class DumpServer:
    """Serves `folder/full` under /dumps, and `folder/hourly` under /api/json-dumps."""

    def __init__(self, folder, tls=None):
        self.full, self.hourly = folder / "full", folder / "hourly"
        self.last_packet = 0
        self.knows_ranges = True
        self.mishaps = {}  # by the end of a path: what happens to its next GETs, in turn
        self.mishap_methods = ("GET",)
        self.requests = []
        self.released = threading.Event()  # ends each stall
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"owner": self}))
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "MUSICBRAINZ_DUMPS_URL": f"{self.url}/dumps",
            "METABRAINZ_API_URL": f"{self.url}/api",
        }
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def downloads(self):
        """The archives that have been fetched since the last call."""
        requests, self.requests = self.requests, []
        return [each for each in requests if each.method == "GET" and each.path.endswith(".tar.xz")]

    def close(self):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()


def _mapped(file):
    """A benchmark's archive can have gigabytes."""
    if file.stat().st_size < 2**26:
        return file.read_bytes()
    with file.open("rb") as opened:
        return memoryview(mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ))


class _Request:
    def __init__(self, handler):
        self.method, self.headers, self.target = handler.command, handler.headers, handler.path
        self.path = urlsplit(handler.path).path
        self.time = time.monotonic()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner = self.owner
        owner.requests.append(request := _Request(self))
        path = request.path.removeprefix("/moved")
        waiting = next((each for end, each in owner.mishaps.items() if path.endswith(end)), None)
        mishap = waiting.pop(0) if waiting and self.command in owner.mishap_methods else None
        if callable(mishap):
            mishap = mishap()
        token = parse_qs(urlsplit(self.path).query).get("token")
        if path.startswith("/api") and token != [TOKEN]:
            return self._answer(403 if token else 400)
        if path == "/api/replication-info":
            return self._answer(
                200, json.dumps({"last_packet": f"replication-{owner.last_packet}.tar.bz2"}).encode()
            )
        if mishap == "busy":
            return self._answer(503, headers={"Retry-After": "1"})
        if mishap == "come back tomorrow":
            return self._answer(429, headers={"Retry-After": "86400"})
        if mishap == "redirect":
            return self._answer(302, headers={"Location": f"/moved{self.path}"})
        is_hourly = path.startswith("/api/json-dumps/")
        file = (owner.hourly if is_hourly else owner.full) / path.split("/", 3 if is_hourly else 2)[-1]
        if mishap == "withdrawn" or not file.is_file():
            return self._answer(404)
        content, status, headers = _mapped(file), 200, {}
        if owner.knows_ranges:
            headers["ETag"] = f'"{file.stat().st_mtime_ns}"'
            if (asked := self.headers["Range"]) and self.headers["If-Range"] in (None, headers["ETag"]):
                start = int(asked.removeprefix("bytes=").removesuffix("-"))
                headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
                content, status = content[start:], 206
        return self._answer(status, content, headers, mishap)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _answer(self, status, content=b"", headers=(), mishap=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(content[: len(content) // 2] if mishap in ("break", "stall") else content)
        if mishap == "stall":
            self.owner.released.wait(30)
        self.close_connection = mishap in ("break", "stall")
