"""Ops whose NumPy reference is also how they run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.extents import known
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.primitives.control import Host, HostFunction


class InNumpy(Host):
    """A pure function that no fixed nest of loops can compute. `evaluate` must accept any elements without raising."""

    has_effect = False
    mergeable = True

    def bind(self, types: Types) -> HostFunction:
        results = self.infer(types, ())

        def run(inputs: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
            with np.errstate(all="ignore"):
                found = self.evaluate(list(map(_elements, inputs, types)), ())
                for out, result in zip(map(_elements, outputs, results), found, strict=True):
                    out[...] = result

        return run


def _elements(memory: memoryview, type: TensorType) -> NDArray[Any]:
    return np.frombuffer(memory, type.dtype.numpy).reshape(known(type.shape))
