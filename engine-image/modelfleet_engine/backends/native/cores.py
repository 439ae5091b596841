"""Counts the cores that this process can use, from its CPU affinity and its cgroup's quota."""

import math
import os
from pathlib import Path


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = quota_cores(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))
    return cores if quota is None else min(cores, math.ceil(quota))


def quota_cores(mount: Path, memberships: str) -> float | None:
    """Returns the tightest CPU quota on the process's cgroup (v1 or v2) or its ancestors, or None."""
    quotas = []
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Try each ancestor: a container often sees its own cgroup at the root, whatever path is listed.
        relative = Path(group.lstrip("/"))
        for part in (relative, *relative.parents):
            if controllers:
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                numbers = [_read(mount / "cpu" / part / name).strip() for name in names]
            else:
                numbers = _read(mount / part / "cpu.max").split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
