import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from procs.cli.options import Json
from procs.cli.output import UNKNOWN, console, count, duration, print_json, styled, table
from procs.settings import load_settings

if TYPE_CHECKING:
    from rich.console import RenderableType

_HEADINGS = [
    *("Type", "State", ">Progress", ">Rate", ">Backlog", ">Time left"),
    *(">Inserted", ">Updated", ">Unchanged", ">Dead letters", ">Restarts", ">Memory"),
]
_WIDE_ENOUGH = 125


def status(
    watch: Annotated[bool, Option("--watch", "-w", help="Keep showing it, until Ctrl-C.")] = False,
    url: Annotated[str | None, Option(help="The service, if not at HEALTH_HOST and HEALTH_PORT.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a running service is doing. Exits with 1 unless it is healthy.

    Example: brainztableinator status --watch
    """
    from procs.progress_client import fetch_progress

    url = (url or "").strip().rstrip("/") or load_settings(with_database=False).health_url
    url = url if "://" in url else f"http://{url}"
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(url, as_json)
        return
    document = fetch_progress(url)
    if as_json:
        print_json(document)
    else:
        console().print(render(document))
    raise Exit(0 if document["status"] == "healthy" else 1)


def render(document: dict[str, Any]) -> "RenderableType":
    from rich.console import Group

    rows, notes = [], []
    for name, entry in document["types"].items():
        colour = "green" if entry["healthy"] else "red"
        rows.append([name, styled(entry["state"], colour), *_figures(entry)])
        if entry["reason"]:
            notes.append(styled(f"{name}: {entry['reason']}", colour))
        if entry["shortfall"]:
            notes.append(styled(f"{name}: {entry['shortfall']:,} announced records never arrived", "yellow"))
        if entry["vanished"]:
            notes.append(styled(f"{name}: {entry['vanished']:,} no longer in MusicBrainz; see `prune`", ""))
    overall = styled(document["status"], "green" if document["status"] == "healthy" else "red")
    rows.append(["all", overall, *_figures(document["totals"])])
    if console().width >= _WIDE_ENOUGH:
        return Group(table(_HEADINGS, rows), *notes)
    turned = zip((heading.lstrip(">") for heading in _HEADINGS), *rows, strict=True)
    first, *names = next(turned)
    return Group(table([first, *(f">{name}" for name in names)], turned), *notes)


def _figures(entry: dict[str, Any]) -> list[str]:
    progress, memory = entry["progress"], entry["memory_bytes"]
    return [
        UNKNOWN if progress is None else f"{int(progress * 100)} %",
        f"{count(entry['rate'])}/s",
        count(entry["backlog"]),
        duration(entry["eta_seconds"]),
        *(count(entry[key]) for key in ("inserted", "updated", "unchanged", "dead_lettered", "restarts")),
        UNKNOWN if memory is None else f"{memory / 1e6:.0f} MB",
    ]


def _watch(url: str, as_json: bool) -> None:
    from rich.live import Live

    from procs.progress_client import ServiceUnreachable, fetch_progress

    with Live(console=console(), auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                document = fetch_progress(url)
                view = render(document)
            except ServiceUnreachable as error:
                document, view = {"status": "unreachable", "reason": str(error)}, styled(error, "red")
            if as_json:
                print_json(document)
            elif console().is_terminal:
                live.update(view, refresh=True)
            else:
                console().print(view, "")
            time.sleep(1)
