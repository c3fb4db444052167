"""A container's limits, in both versions of the cgroup files."""

import pytest

from procs.dumps.loading import capacity
from procs.dumps.options import LoadOptions
from procs.runtime.resources import usable_cores, usable_memory

VERSION_1 = "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": "500000000\n"}, 3, 500e6),
        (
            "0::/pod/own\n",
            {
                "pod/own/cpu.max": "max 100000",
                "pod/cpu.max": "50000 100000",
                "pod/memory.max": "300000000",
                "pod/own/memory.max": "max",
            },
            1,
            300e6,
        ),
        (
            VERSION_1,
            {
                "cpu/cpu.cfs_quota_us": "400000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "400000000",
            },
            4,
            400e6,
        ),
        (
            VERSION_1,
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/docker/abc/memory.limit_in_bytes": "200000000",
            },
            32,
            200e6,
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, cores, memory):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    for name, content in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (cores, memory)


@pytest.mark.parametrize(
    ("memory", "asked", "workers"),
    [(10**10, None, 32), (512 * 2**20, None, 2), (10**8, None, 1), (10**8, 5, 5)],
)
def test_workers_follow_the_cores_and_the_memory_unless_a_number_is_given(
    monkeypatch, memory, asked, workers
):
    monkeypatch.setattr(capacity, "usable_cores", lambda: 32)
    monkeypatch.setattr(capacity, "usable_memory", lambda: memory)
    assert capacity.of_machine(LoadOptions(workers=asked)).workers == workers
