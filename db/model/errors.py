"""The failure that a message can cause without any database."""

import re


class BadMessage(Exception):
    """Set this message aside. `reason` is the same for all messages with the same fault."""

    def __init__(self, problem: str, field: str = "") -> None:
        self.field = field
        without_positions = re.sub(r"\[\d+\]", "[]", field)
        self.reason = f"{without_positions}: {problem}" if field else problem
        super().__init__(self.reason)
