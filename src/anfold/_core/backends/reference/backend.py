"""NumPy as a device. It has no passes and no kernels, so it shares no mistake with the backends that it checks."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph
from anfold._core.ir.layout import Layout
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.interpreter import interpret
from anfold._core.runtime.arrays import Array, as_numpy, copy_from_numpy, meta_of
from anfold._core.runtime.backend import Compilation, HostMemory, Lender, Pass, Refusal, ResultPlace
from anfold._core.runtime.device import CPU, Device
from anfold._core.runtime.memory import ForeignBuffer

REFERENCE = Device("reference")


class ReferenceProgram:
    def __init__(self, graph: Graph, request: Compilation) -> None:
        self.plan = Plan([], [], [])
        self.refusals: Sequence[Refusal] = ()
        self._graph, self._metas, self._devices = graph, request.metas, request.result_devices
        self._homes = {output: place for place, output in request.donated.items()}

    @property
    def result_places(self) -> Sequence[ResultPlace]:
        return [
            ResultPlace(None, 0, meta_of(value.dtype, Layout.dense(known(value.shape)), device))
            for output, (value, device) in enumerate(zip(self._graph.outputs, self._devices))
            if output not in self._homes
        ]

    def source_of(self, launch: Launch) -> str:
        return ""

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        # All results are copied before any is written home, since one may be a view of a donated input.
        results = list(map(copy_from_numpy, interpret(self._graph, list(map(_elements, inputs)))))
        for output, place in self._homes.items():
            _elements(inputs[place])[...] = as_numpy(results[output])
        return [
            inputs[self._homes[output]] if output in self._homes else _labelled(result, device)
            for output, (result, device) in enumerate(zip(results, self._devices))
        ]

    def run_at(self, addresses: array.array[int], lender: Lender | None = None) -> list[Array]:
        results = self([Array(ForeignBuffer(None, at, 0), 0, meta) for at, meta in zip(addresses, self._metas)])
        return [result for output, result in enumerate(results) if output not in self._homes]

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        return self(inputs)

    def confirm(self) -> None:
        pass


class ReferenceBackend(HostMemory):
    device = REFERENCE
    passes: Sequence[Pass] = ()
    dlpack_type: int | None = None

    def describe(self) -> str:
        return "an interpreter in NumPy"

    def compile(self, request: Compilation) -> ReferenceProgram:
        return ReferenceProgram(request.run_passes(request), request)


def _labelled(array: Array, device: Device) -> Array:
    """The same memory as an array of `device`. The CPU and the reference can each read the other's."""
    return Array(array.buffer, array.offset, meta_of(array.type.dtype, array.meta.layout, device))


def _elements(array: Array) -> NDArray[Any]:
    return as_numpy(_labelled(array, CPU))
