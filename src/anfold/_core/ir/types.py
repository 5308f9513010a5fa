"""The type of a value."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from anfold._core.ir.dtypes import DType
from anfold._core.ir.extents import Shape, Symbolic, UnknownExtentError


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        size = math.prod(self.shape)
        if type(size) is Symbolic:
            raise UnknownExtentError(self.shape)
        return size  # type: ignore[return-value]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


Types: TypeAlias = tuple[TensorType, ...]
