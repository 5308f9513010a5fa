"""Runs the ops of a plan that need Python."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from anfold._core.backends.cpu.arguments import place_of
from anfold._core.ir.types import TensorType, Types
from anfold._core.loops.kernels import Exchange
from anfold._core.loops.launches import Launch, Operand, Plan
from anfold._core.ops.collectives import AllGather, Call
from anfold._core.ops.control import Host


class HostCall:
    def __init__(self, launch: Launch) -> None:
        assert isinstance(launch.kernel, Host)
        inputs, outputs = _sides(launch)
        self._run = launch.kernel.bind(_types(inputs))
        self._inputs, self._outputs = list(map(_bytes_of, inputs)), list(map(_bytes_of, outputs))

    def __call__(self, memories: Mapping[int, memoryview]) -> None:
        self._run([memories[b][part] for b, part in self._inputs], [memories[b][part] for b, part in self._outputs])


class HostMemory:
    """Opens to Python the bases that a plan's ops for the host use."""

    def __init__(self, plan: Plan) -> None:
        ends: dict[int, int] = {}
        for launch in plan.launches:
            for base, part in map(_bytes_of, launch.operands if isinstance(launch.kernel, Host) else ()):
                ends[base] = max(ends.get(base, 0), part.stop)
        self.spans = {base: ctypes.c_char * end for base, end in ends.items()}

    def open(self, addresses: Sequence[int], owner: object) -> dict[int, memoryview]:
        """The views keep `owner` alive, since work that was started may outlast a call that fails."""
        memories = {}
        for base, span in self.spans.items():
            memory: Any = span.from_address(addresses[base])
            memory.owner = owner
            memories[base] = memoryview(memory).cast("B")
        return memories


def shortcut(launch: Launch) -> Launch | None:
    """A native launch that usually does the work of this op for the host, and fails its one check when it cannot."""
    op = launch.kernel
    if type(op) is not AllGather:
        return None
    inputs, outputs = _sides(launch)
    details = op.group.kernel_details(Call(op.label, _types(inputs)[0]))
    return Launch(Exchange(), (), [inputs[0], outputs[0]], launch.origin, 0, details=details) if details else None


def _sides(launch: Launch) -> list[list[Operand]]:
    return [[operand for operand in launch.operands if operand.writes is writes] for writes in (False, True)]


def _types(operands: Sequence[Operand]) -> Types:
    return tuple(TensorType(operand.storage.dtype, operand.layout.shape) for operand in operands if operand.storage)


def _bytes_of(operand: Operand) -> tuple[int, slice]:
    assert operand.storage is not None
    base, start = place_of(operand)
    return base, slice(start, start + operand.layout.size * operand.storage.dtype.itemsize)
