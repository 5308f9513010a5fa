"""How much of the machine this process may use."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

from threadpoolctl import ThreadpoolController

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def allowed_cores() -> set[int]:
    """The cores that it may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0) | openmp_cores()


def openmp_cores() -> set[int]:
    """The cores over which an OpenMP library in this process spreads its threads, if it was told to bind them.

    Such a library, like PyTorch's, binds the main thread to one core, and each new thread inherits that. Only the
    library still knows which cores the process had before.
    """
    cores: set[int] = set()
    if any(os.environ.get(name) for name in BINDING_VARIABLES):
        for controller in ThreadpoolController().select(user_api="openmp").lib_controllers:
            library = controller.dynlib
            for place in range(library.omp_get_num_places() if hasattr(library, "omp_get_num_places") else 0):
                numbers = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, numbers)
                cores.update(numbers)
    return cores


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
