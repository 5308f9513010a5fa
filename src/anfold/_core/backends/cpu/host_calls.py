"""Runs the ops of a CPU program that need Python."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from anfold._core.backends.cpu.arguments import place_of
from anfold._core.loops.kernels import Exchange
from anfold._core.loops.launches import Launch, Operand
from anfold._core.ops.primitives.collectives import AllGather, CollectiveCall
from anfold._core.ops.primitives.control import Host


class HostCall:
    """Runs an op in Python, on views of a call's buffers."""

    def __init__(self, launch: Launch) -> None:
        assert isinstance(launch.kernel, Host)
        inputs, outputs = _sides(launch)
        self._run = launch.kernel.bind(tuple(operand.type for operand in inputs))
        self._inputs, self._outputs = list(map(_viewer, inputs)), list(map(_viewer, outputs))

    def __call__(self, bases: Sequence[int], owner: object) -> None:
        self._run([view(bases, owner) for view in self._inputs], [view(bases, owner) for view in self._outputs])


def shortcut(launch: Launch) -> Launch | None:
    """A native launch that usually does the work of this op for the host, and fails its one check when it cannot."""
    op = launch.kernel
    if type(op) is not AllGather:
        return None
    inputs, outputs = _sides(launch)
    details = op.group.kernel_details(CollectiveCall(op.label, inputs[0].type))
    return Launch(Exchange(), (), [inputs[0], outputs[0]], launch.origin, 0, details=details) if details else None


def _sides(launch: Launch) -> list[list[Operand]]:
    return [[operand for operand in launch.operands if operand.writes is writes] for writes in (False, True)]


def _viewer(operand: Operand) -> Callable[[Sequence[int], object], memoryview]:
    (base, offset), span = place_of(operand), ctypes.c_char * operand.type.nbytes

    def view(bases: Sequence[int], owner: object) -> memoryview:
        memory: Any = span.from_address(bases[base] + offset)
        memory.owner = owner  # work that was started may outlast a call that fails
        return memoryview(memory).cast("B")

    return view
