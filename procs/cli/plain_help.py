"""Help without the Python types that Typer puts beside each argument."""

import re
from typing import Any

from typer.core import TyperCommand


class PlainCommand(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        return re.sub(r"<[\w\[\]]+>", lambda found: " " * len(found[0]), super().get_help(ctx))
