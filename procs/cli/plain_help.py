"""Help without the Python types and the ranges that Typer puts beside each argument."""

import re
from typing import Any

from typer.core import TyperCommand


class PlainCommand(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        text = re.sub(r"<[\w\[\]]+>", lambda found: " " * len(found[0]), super().get_help(ctx))
        return re.sub(r"\s+\[[\d<=]*x[<>]=\d+\]|;\s+x>=\d+", "", text)
