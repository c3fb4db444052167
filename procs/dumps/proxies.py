"""Which proxy a request takes, by the variables that curl reads."""

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress

import httpx

from procs.runtime.errors import Failure

_CURLS_PORT = 1080


def proxy_variable(url: httpx.URL, environment: Mapping[str, str]) -> str | None:
    """The one that names this request's proxy, if it takes one."""
    variable = _first_set(environment, f"{url.scheme}_proxy") or _first_set(environment, "all_proxy")
    exceptions = environment.get(_first_set(environment, "no_proxy") or "", "")
    return None if any(_names(entry, url) for entry in re.findall(r"[^,\s]+", exceptions)) else variable


def proxy_for(url: httpx.URL, environment: Mapping[str, str]) -> str | None:
    """A variable that this request does not need is never a failure."""
    if not (variable := proxy_variable(url, environment)):
        return None
    text = environment[variable].strip()
    with suppress(httpx.InvalidURL):
        proxy = httpx.URL(text if "://" in text else f"http://{text}")
        if proxy.scheme in ("http", "https") and proxy.host:
            # httpx forgets a port that is its scheme's usual one.
            has_port = proxy.scheme == "https" or re.search(r":\d+(/[^@]*)?$", text)
            return str(proxy if has_port else proxy.copy_with(port=_CURLS_PORT))
    # Its value is not quoted, since it may hold a password.
    raise Failure(
        f"{variable} should be an http:// or https:// proxy: change it, or add {url.host} to NO_PROXY."
    )


def _first_set(environment: Mapping[str, str], name: str) -> str | None:
    return next((each for each in (name, name.upper()) if environment.get(each, "").strip()), None)


def _names(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY covers that address: a domain, an IP address or a range, or `*`."""
    entry = entry.lower().rpartition("://")[2]
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry):
        entry = with_port[1]
        if int(with_port[2]) != (url.port or {"http": 80, "https": 443}.get(url.scheme)):
            return False
    with suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(
            re.sub(r"[][]", "", entry), strict=False
        )
    domain = entry.removeprefix("*.").strip(".")
    return entry == "*" or f".{url.host.rstrip('.')}".endswith(f".{domain}")
