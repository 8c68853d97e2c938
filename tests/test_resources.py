"""CPU and memory limits of containers."""

import os

import psutil
import pytest

from pointup import resources

UNLIMITED = 64, psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "5000"}, (3, 5000)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, UNLIMITED),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": str(2**62)}, (1, UNLIMITED[1])),
        ("0::/a/b", {"a/b/memory.max": "9000", "a/memory.max": "7000", "a/b/cpu.max": "4 2"}, (2, 7000)),
        (
            "2:cpu,cpuacct:/docker/a\n1:memory:/docker/a",  # a container sees its own group at the root
            {"cpu/cpu.cfs_quota_us": "8", "cpu/cpu.cfs_period_us": "2", "memory/memory.limit_in_bytes": "6"},
            (4, 6),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, UNLIMITED),
        (None, {}, UNLIMITED),
    ],
)
def test_limits_follow_control_groups(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (resources.resolve_thread_count(None), resources.get_memory_limit()) == expected
    assert resources.resolve_thread_count(100) == 100
