"""Counts GPUs through the driver's management library, which does not initialise CUDA.

Once a process has initialised CUDA, no child that it forks can use a GPU. Asking whether there is one must not do that.
"""

import ctypes
import os
from typing import Any


def _library() -> Any:
    return ctypes.CDLL("libnvidia-ml.so.1")


def _installed_count() -> int | None:
    count = ctypes.c_uint()
    try:
        library = _library()
    except OSError:
        return None
    if library.nvmlInit_v2():
        return None
    failed = library.nvmlDeviceGetCount_v2(ctypes.pointer(count))
    library.nvmlShutdown()
    return None if failed else count.value


def visible_count() -> int | None:
    """How many GPUs CUDA would see. None if only CUDA can tell: NVML is missing, or the GPUs are chosen by UUID."""
    installed, chosen = _installed_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed is None or chosen is None:
        return installed
    indices: list[int] = []
    for entry in map(str.strip, chosen.split(",")):
        if entry and not entry.removeprefix("-").isdecimal():
            return None
        if not entry or not 0 <= int(entry) < installed:
            break  # CUDA ignores an invalid index and all that follow it
        indices.append(int(entry))
    return len(indices) if len(set(indices)) == len(indices) else None
