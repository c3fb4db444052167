"""Installs PostgreSQL and RabbitMQ from conda-forge, once for each user."""

import asyncio
import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from procs.runtime.errors import Failure

_PACKAGES = ["postgresql 18.*", "rabbitmq-server 4.2.*"]  # the series that the tests run on


def installed_servers(announce: Callable[[str], None]) -> Path:
    """The folder whose `bin` holds the servers."""
    # Under root, PostgreSQL runs as `nobody`, who cannot enter root's home.
    usual = Path("/var/cache") if os.geteuid() == 0 else Path(os.getenv("XDG_CACHE_HOME") or "~/.cache")
    cache = usual.expanduser().absolute() / "brainztableinator"
    prefix, ready = cache / "postgresql-18-rabbitmq-4", cache / "postgresql-18-rabbitmq-4/.ready"
    if ready.exists():
        return prefix
    umask = os.umask(0o022)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready.exists():
                announce(f"Installing PostgreSQL 18 and RabbitMQ 4.2 into {cache} (once)")
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(install_packages(_PACKAGES, prefix, cache / "packages"))
                ready.touch()
    except OSError as error:
        raise Failure(
            f"Cannot install the servers into {cache}: {error.strerror}."
            " Set XDG_CACHE_HOME to a writable folder."
        ) from None
    finally:
        os.umask(umask)
    return prefix


async def install_packages(specs: list[str], prefix: Path, downloads: Path) -> None:
    try:
        from rattler import VirtualPackage, install, solve
    except ImportError:
        raise Failure("This needs the `local` extra: install brainztableinator[local]") from None
    try:
        records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
        await install(records, prefix, cache_dir=downloads, show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        raise Failure(f"Could not install the servers from conda-forge: {error}") from None
