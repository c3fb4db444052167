"""A round of `local`, from its start until it serves. The servers' programs are installed already."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.local import Local


def starts_round(_servers, _options):
    figures = {}
    with TemporaryDirectory(prefix="bench-") as name:
        local = Local(Path(name, "data"))
        for case in ("local, the first time", "local, again"):
            started = time.monotonic()
            with local.running() as process:
                local.wait_for_line(process, "Serving")
                serving = time.monotonic()
            figures[case] = {"seconds": serving - started, "s to stop": time.monotonic() - serving}
    return figures
