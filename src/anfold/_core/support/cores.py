"""How much of the machine this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def allowed_cores() -> set[int]:
    """The cores that it may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time its container, or any other control group above it, grants. Infinite if none."""
    quotas = [math.inf]
    for folder, files in _control_groups(root):
        with contextlib.suppress(OSError, ValueError):  # the group is not mounted here, or its quota is "max"
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0 and period > 0:
                quotas.append(quota / period)
    return min(quotas)


def _control_groups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each group's folder, and its files with the quota and the period. A container sees its own group as the top."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for line in memberships:
        controllers, _, path = line.partition(":")[2].partition(":")
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # version 2
                yield root / "sys/fs/cgroup" / level, ("cpu.max",)
            elif "cpu" in controllers.split(","):
                yield root / "sys/fs/cgroup/cpu" / level, ("cpu.cfs_quota_us", "cpu.cfs_period_us")
