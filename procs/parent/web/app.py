"""The read-only HTTP interface. Every answer comes from memory."""

import base64
import hashlib
import re
from collections.abc import Callable
from importlib.resources import files

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from procs.parent.monitor import Monitor
from procs.parent.status import Health
from procs.parent.web.metrics import Metrics

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def web_app(monitor: Monitor, outcome: Callable[[], str | None] = lambda: None) -> Starlette:
    page = (files("procs.parent.web") / "page.html").read_text(encoding="utf-8")
    page_headers = _HEADERS | {"Content-Security-Policy": _policy(page)}

    async def status_page(_request: Request) -> Response:
        return HTMLResponse(page, headers=page_headers)

    async def health(_request: Request) -> Response:
        document = monitor.health()
        return _json(document, 200 if document["status"] is Health.HEALTHY else 503)

    async def progress(request: Request) -> Response:
        history = {"history": monitor.history()} if "history" in request.query_params else {}
        return _json(monitor.progress() | history | {"outcome": outcome()})

    async def live(_request: Request) -> Response:
        return _json({"status": "alive"})

    async def metrics(_request: Request) -> Response:
        return Response(generate_latest(Metrics(monitor)), 200, _HEADERS, CONTENT_TYPE_PLAIN_0_0_4)

    routes = [Route(f"/{endpoint.__name__}", endpoint) for endpoint in (health, progress, live, metrics)]
    return Starlette(routes=[Route("/", status_page), *routes])


def _json(document: object, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status_code, _HEADERS, "application/json")


def _policy(page: str) -> str:
    """The page may run its own script and ask us for figures, and nothing else."""
    [script] = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline';"
        " connect-src 'self'; img-src data:"
    )
