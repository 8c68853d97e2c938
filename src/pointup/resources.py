"""The CPU cores and memory available to this process, within a container's limits."""

import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pointup.errors import InputError

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def resolve_thread_count(threads: int | None) -> int:
    """Validate `threads`. None becomes the number of cores that the affinity mask and CPU quota allow."""
    if threads is not None:
        with suppress(TypeError):
            if operator.index(threads) >= 1:
                return int(threads)
        raise InputError(f"threads must be an integer of at least 1, got {threads!r}")
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        counts += [math.ceil(quota / period) for quota, period in _read_cgroup_limits("cpu", filenames)]
    return min(counts)


def get_memory_limit() -> int:
    """Return the size of physical memory or the control group's limit, whichever is less, in bytes."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for filenames in (["memory.max"], ["memory.limit_in_bytes"]):
        limits += [limit for (limit,) in _read_cgroup_limits("memory", filenames)]
    return min(limits)


def _read_cgroup_limits(controller: str, filenames: list[str]) -> Iterator[list[int]]:
    """Yield the integers in `filenames` for each control group of this process that sets a limit."""
    if not CGROUP_MEMBERSHIP_PATH.exists():
        return
    for line in CGROUP_MEMBERSHIP_PATH.read_text("utf-8", "surrogateescape").splitlines():
        _, controllers, group_name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = CGROUP_DIRECTORY / (controller if controllers else "")  # version 2 names no controller
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            with suppress(OSError):
                values = " ".join((mount / ancestor / name).read_text() for name in filenames).split()
                if values[0].isdigit():  # "max" or -1 means unlimited
                    yield list(map(int, values))
