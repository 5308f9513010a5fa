"""Runs the ops of a CPU program that need Python."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anfold._core.backends.cpu.arguments import place_of
from anfold._core.backends.cpu.kernels import Exchange
from anfold._core.loops.launches import Launch, Operand
from anfold._core.ops.primitives.collectives import AllGather, CollectiveCall
from anfold._core.ops.primitives.control import Foreign, Host
from anfold._core.passes.lowering.lower import bind_foreign
from anfold._core.support.recipes import is_recording


@dataclass(eq=False)
class HostCall:
    """Runs an op in Python, on a call's buffers."""

    launch: Launch

    def __post_init__(self) -> None:
        if not is_recording():  # an op binds itself to plain sizes, each time that the recipe is followed
            _ = self._run

    @functools.cached_property
    def _run(self) -> Callable[[Sequence[int], object], None]:
        return (_at_addresses if isinstance(self.launch.kernel, Foreign) else _on_views)(self.launch)

    def __call__(self, bases: Sequence[int], owner: object) -> None:
        self._run(bases, owner)


def _on_views(launch: Launch) -> Callable[[Sequence[int], object], None]:
    assert isinstance(launch.kernel, Host)
    inputs, outputs = _sides(launch)
    run = launch.kernel.bind(tuple(operand.type for operand in inputs))
    reads, writes = list(map(_viewer, inputs)), list(map(_viewer, outputs))
    return lambda bases, owner: run([view(bases, owner) for view in reads], [view(bases, owner) for view in writes])


def _at_addresses(launch: Launch) -> Callable[[Sequence[int], object], None]:
    run, places = bind_foreign(launch), list(map(place_of, launch.operands))
    return lambda bases, _: run([bases[base] + offset for base, offset in places])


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
