"""Figures as people read them."""

import re

UNKNOWN = "unknown"


def count_text(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def counted(number: int, plural: str) -> str:
    """Such as "1 record" or "1,200 records"."""
    is_singular = number == 1 and plural != "series"
    return f"{number:,} {re.sub('ies$', 'y', plural).removesuffix('s') if is_singular else plural}"


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def duration_text(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} days"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
