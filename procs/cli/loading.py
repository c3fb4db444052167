"""Feeding the private stack and watching it store the records: what `local` and `demo` share."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.live import Live

from procs.cli.output import complain, console, count, notify
from procs.cli.publishing import LINE_SECONDS, publish_visibly
from procs.cli.status import render
from procs.dumps.feed import Finished, Options
from procs.dumps.sources import Source
from procs.errors import Failure
from procs.local.stack import Stack

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopped_by_signals(*, is_failure: bool) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
        raise KeyboardInterrupt

    for number in _ENDING_SIGNALS:
        signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if is_failure:
            raise Failure("Stopped before everything was stored. Running it again is safe.") from None


def load(
    stack: Stack, sources: Sequence[Source], limit: int | None, *, quietly: bool = False
) -> dict[str, Any]:
    summary = publish_visibly(sources, Options(stack.settings, limit), stack.require_running)
    document = _wait_until_stored(stack, summary.finished)
    if not quietly:
        console().print(render(document))
    if refused := document["totals"]["dead_lettered"]:
        complain(f"Records refused: {refused:,}")
        for name, entry in document["types"].items():
            for refusal in entry["refusals"]:
                notify(f"  {name}: {refusal['count']:,} × {refusal['reason']} (last: {refusal['last_mbid']})")
    return {"ok": summary.ok and not refused, **summary.figures(), "totals": document["totals"]}


def serve_until_stopped(stack: Stack) -> None:
    notify("Serving. Ctrl-C stops everything; the data stays.")
    assert stack.service.process
    while stack.service.process.poll() != 0:  # as after `supervisorctl shutdown`
        stack.require_running()
        time.sleep(0.5)


def _wait_until_stored(stack: Stack, finished: dict[str, Finished]) -> dict[str, Any]:
    last_line = time.monotonic()
    with Live(console=console(stderr=True), transient=True, auto_refresh=False) as live:
        while True:
            if document := stack.progress():
                if all(_is_stored(document["types"][name], sent) for name, sent in finished.items()):
                    return document
                if live.console.is_terminal:
                    live.update(render(document), refresh=True)
                elif time.monotonic() - last_line >= LINE_SECONDS:
                    last_line, totals = time.monotonic(), document["totals"]
                    reasons = {entry["reason"] for entry in document["types"].values()} - {None}
                    notify(
                        "; ".join(
                            [
                                f"Storing {count(totals['rate'])}/s, backlog {count(totals['backlog'])}",
                                *reasons,
                            ]
                        )
                    )
            time.sleep(0.1)


def _is_stored(entry: dict[str, Any], sent: Finished) -> bool:
    if not (entry["complete"] and entry["backlog"] == 0):
        return False
    latest = entry["imports"][0]
    handled = entry["acknowledged"] + entry["dead_lettered"]
    return bool(
        latest["completed_at"] >= sent.marked_at and not latest["needs_count"] and handled >= sent.records
    )
