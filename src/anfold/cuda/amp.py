"""The older spellings of `anfold.amp`, for the GPU."""

import functools

from anfold import amp
from anfold._core.ir.dtypes import DType

__all__ = ["GradScaler", "autocast"]

GradScaler = functools.partial(amp.GradScaler, "cuda")


def autocast(enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True) -> amp.autocast:
    """`anfold.autocast` for "cuda", which explains the arguments."""
    return amp.autocast("cuda", dtype, enabled, cache_enabled)
