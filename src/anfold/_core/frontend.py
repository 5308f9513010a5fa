"""The private names that pickles from version 0.1.0 hold and that have moved since. Only unpickling imports this."""

# ruff: noqa: F401
import functools
import sys
from collections.abc import Callable
from typing import Any

from anfold._core.functions.api import Generator, Size, Tensor, device, finfo, iinfo, layout, memory_format
from anfold._core.functions.copying import rebuild_tensor
from anfold._core.functions.reductions import Extremes, ValuesAndIndices
from anfold._core.ir.layout import Ints, Layout

rebuild = rebuild_tensor
rebuild_on_gpu = functools.partial(rebuild_tensor, device="cuda")


def rebuild_in_order(order: Ints, build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    tensor = build(*arguments)
    tensor._layout = Layout.dense(tensor._shape, order)
    return tensor


# `frontend` was a package. This one module answers for each of its files that a pickle of data can name.
for _file in ("copying", "devices", "element_types", "generators", "properties", "reductions"):
    sys.modules[f"{__name__}.{_file}"] = sys.modules[__name__]
