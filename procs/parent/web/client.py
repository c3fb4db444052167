"""Asks a running service for its `/progress`."""

import json
from http.client import HTTPException
from typing import Any
from urllib.request import ProxyHandler, build_opener

from procs.runtime.errors import Failure

_TIMEOUT = 3


class ServiceUnreachable(Failure):
    pass


def fetch_progress(url: str, advice: str = "check that it is up") -> dict[str, Any]:
    try:
        with build_opener(ProxyHandler({})).open(f"{url}/progress", timeout=_TIMEOUT) as response:
            document = json.load(response)
    except (OSError, HTTPException, ValueError) as error:
        problem = getattr(error, "reason", error)
    else:
        if isinstance(document, dict) and document.get("service") == "brainztableinator":
            return document
        problem = "another program answered"
    raise ServiceUnreachable(f"No service at {url} ({problem}): {advice}.")
