"""The cores and the memory that this process may use. A container's limits are in its cgroup's files."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    cores = [len(os.sched_getaffinity(0))]
    for folder in _cgroups(root, "cpu"):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or version_1:
            case [quota, period] if quota.isdecimal():  # no limit is "max" or -1
                cores.append(math.ceil(int(quota) / int(period)))
    return min(cores)


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += [int(word) for word in _words(folder / name) if word.isdecimal()]
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our own group's folder and all above it, in either version. A container may show only the top one."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = PurePath(group.lstrip("/"))
                yield from (top / each for each in (own, *own.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []
