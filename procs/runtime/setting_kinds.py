"""The kinds of value that a setting can have. Each parser raises ValueError with what it should be."""

import math
import re
import ssl
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from db.model.data_types import QUEUE_TYPES, find_queue_type

LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_LONGEST_SECONDS = 2_000_000  # PostgreSQL's timeouts are 32-bit milliseconds
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(?P<port>\d+))?")


class Server(NamedTuple):
    host: str
    port: int | None = None

    def __str__(self) -> str:
        return (f"[{self.host}]" if ":" in self.host else self.host) + (f":{self.port}" if self.port else "")


Hosts = tuple[Server, ...]


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


port = whole_number(1, 65535)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= _LONGEST_SECONDS:
        raise ValueError(f"a number of seconds from 0 to {_LONGEST_SECONDS}, such as 30 or 0.5")
    return value


def positive_seconds(text: str) -> float:
    if not (value := seconds(text)):
        raise ValueError("a number of seconds above 0")
    return value


def switch(text: str) -> bool:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise ValueError("true or false")


def log_level(text: str) -> str:
    level = "WARNING" if text.strip().upper() == "WARN" else text.strip().upper()
    if level not in LOG_LEVELS:
        raise ValueError(f"one of {', '.join(LOG_LEVELS)}")
    return level


def hosts(text: str) -> Hosts:
    found: list[Server] = []
    for item in filter(None, map(str.strip, text.split(","))):
        if item.startswith("/") or re.fullmatch(r"[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,}", item):
            found.append(Server(item))  # a socket folder, or an IPv6 address without brackets
        elif (match := _HOST.fullmatch(item)) and 0 < int(match["port"] or 1) < 65536:
            found.append(Server(match["v6"] or match["name"], int(match["port"]) if match["port"] else None))
        else:
            found.clear()
            break
    if not found:
        raise ValueError("host, host:port or [::1]:port, or several with commas; not a URL")
    return tuple(found)


def data_types(text: str) -> tuple[str, ...]:
    found = {find_queue_type(item) for item in text.split(",") if item.strip()}
    if not found or None in found:
        raise ValueError(f"some of {', '.join(QUEUE_TYPES)}, with commas")
    return tuple(name for name, data_type in QUEUE_TYPES.items() if data_type in found)


def amqp_name(text: str) -> str:
    if len(text.encode()) > 200 or not text.isprintable():
        raise ValueError("printable text of at most 200 bytes")
    return text


def ca_file(text: str) -> str:
    try:
        ssl.create_default_context(cafile=text)
    except OSError:
        raise ValueError("the path of a readable file of PEM certificates") from None
    return text


def web_address(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or parts.query or parts.fragment or not text.isprintable():
        raise ValueError("an http:// or https:// address, with nothing after its path")
    return text.rstrip("/")
