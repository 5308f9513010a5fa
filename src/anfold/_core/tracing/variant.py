"""One trace of a jitted function, with its guards and its programs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from anfold._core.compiler.eager import copy_as, copy_into
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.differentiation.tape import Edge
from anfold._core.ir.dtypes import float64
from anfold._core.ir.graph import Graph
from anfold._core.ir.layout import Layout
from anfold._core.runtime.arrays import Array, ArrayMeta, as_numpy, copy_from_numpy, meta_of
from anfold._core.runtime.backend import Program
from anfold._core.runtime.device import CPU
from anfold._core.support.interrupts import InterruptsHeld
from anfold._core.support.lru import LruCache
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.host_scalars import Script
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.calls import Call, Differentiable, Freed
from anfold._core.tracing.effects import Effects
from anfold._core.tracing.guards import Guards
from anfold._core.tracing.handles import Aliasing, Handles, Identities
from anfold._core.tracing.trace import refusal

PROGRAMS_PER_TRACE = 8  # one for each arrangement in memory of the inputs

_SCALAR = meta_of(float64, Layout((), ()))
_meta = operator.attrgetter("meta")
_value = operator.attrgetter("value")
_storage = operator.attrgetter("_storage")


class Match(NamedTuple):
    """A variant whose guards hold, with the handles and host scalars of this call."""

    variant: Variant
    tensors: list[Tensor]
    numbers: list[Any]


class Tape(NamedTuple):
    """How a call joins the eager tape."""

    function: Differentiable
    ports: list[int]  # the handles whose histories it continues
    new_leaves: list[int]  # the ports whose handles only require grad once the function has run
    followed: list[int]  # the outputs that have a history


@dataclass(eq=False)
class Variant:
    """The graph's inputs are the storages of `state`, the arguments with stand-ins, `scalars` and `constants`."""

    graph: Graph
    state: list[int]  # places of handles, beginning with those whose storages are written
    scalars: list[int]  # places in the script
    constants: list[Array]  # ending with one for each port, which is never read
    guards: Guards
    script: Script
    handles: Handles
    aliasing: Aliasing
    identities: Identities
    effects: Effects
    tape: Tape | None
    freed: list[int]  # the outputs whose history the function has used up
    draws: bool  # whether it advances a random generator
    single_use: str | None  # why it can serve no later call, if so
    program: Program | None = None  # the one that ran last
    _metas: list[ArrayMeta] = field(default_factory=list)
    _programs: LruCache[Program] = field(default_factory=lambda: LruCache(PROGRAMS_PER_TRACE))
    _packed: tuple[list[Any], list[Array]] = field(default_factory=lambda: ([], []))

    def match(self, arguments: list[Tensor]) -> Match | None:
        if self.single_use or not self.guards.hold() or (numbers := self.script.run()) is None:
            return None
        tensors = self.handles.gather(arguments)
        return None if tensors is None else Match(self, tensors, numbers)

    def mismatch(self, arguments: list[Tensor]) -> str:
        """In words, why this variant cannot serve a call."""
        if failure := self.guards.failure() or self.single_use:
            return failure
        if self.script.run() is None:
            return "an optimizer's setting or counter changed, and Python code had depended on its value"
        if self.handles.gather(arguments) is None:
            return (
                "a tensor that it uses changed in type, requires_grad, hooks or aliasing, or gained or lost its .grad"
            )
        if self.identities.differ(arguments):
            return "it tells tensors apart by identity, as keys of a dict or with `is`, and an argument is another one"
        return "an argument shares elements with another tensor, and one of them is changed"

    def run(self, tensors: list[Tensor], numbers: list[Any], finished: Callable[[], object]) -> Any:
        """Either all of the call happens, and then `finished` is called, or none of it does."""
        effects = self.effects
        self.handles.check_histories(tensors)
        for place, _, followed in effects.assigned:
            if followed:
                tensors[place]._check_writable("jit")
        storages = list(map(_storage, map(tensors.__getitem__, self.state)))
        pinned = _make_writable(storages, len(effects.written))
        arrays = list(map(_value, storages))
        arrays += [tensor._read() for tensor in tensors[: effects.proxied]]
        arrays += self._scalar_arrays(numbers)
        arrays += self.constants
        if pinned or effects.assigned:
            written = {place: target for target, place in pinned}
            written |= {len(storages) + place: arrays[len(storages) + place] for place, _, _ in effects.assigned}
            _refuse_overlap(arrays, written)
            del written
        program = self._program_for(list(map(_meta, arrays)))
        with InterruptsHeld():
            results = program(arrays)
            if pinned or effects.overwrites():
                program.confirm()
            finished()
            del arrays
            result = effects.carry_out(tensors, results, self._histories(tensors, results), numbers)
            for target, place in pinned:
                copy_into(target, results[place])
        return result

    def _program_for(self, metas: list[ArrayMeta]) -> Program:
        if self.program is None or metas != self._metas:
            key, donated = tuple(metas), {place: place for place in range(len(self.effects.written))}
            program = self._programs.get(key) or self._programs.put(
                key, compile_graph(self.graph, metas, donated, repeated=True)
            )
            self.program, self._metas = program, metas
        return self.program

    def _scalar_arrays(self, numbers: list[Any]) -> list[Array]:
        wanted = list(map(numbers.__getitem__, self.scalars))
        if len(wanted) != len(self._packed[0]) or not all(map(operator.is_, wanted, self._packed[0])):
            buffer = copy_from_numpy(np.array(wanted, np.float64)).buffer
            self._packed = wanted, [Array(buffer, place * float64.itemsize, _SCALAR) for place in range(len(wanted))]
        return self._packed[1]

    def _histories(self, tensors: list[Tensor], results: Sequence[Array]) -> list[Edge | None]:
        """The history of each output."""
        tape = self.tape
        ports = [tensors[place]._grad_edge() for place in tape.ports] if tape else []
        self.effects.toggle(tensors)
        edges: list[Edge | None] = [None] * len(results)
        if tape is not None:
            for port in tape.new_leaves:
                ports[port] = tensors[tape.ports[port]]._grad_edge()
            call = Call(tape.function, [*self.constants[len(self.constants) - len(ports) :], *results], ports)
            for output in tape.followed:
                edges[output] = (call, output)
        for output in self.freed:
            edges[output] = (Freed((), (results[output].type,)), 0)
        return edges


def _refuse_overlap(arrays: Sequence[Array], written: dict[int, Array]) -> None:
    """Tensors that came from another library separately can share memory, which the program takes to be apart."""
    if not any(array.buffer.pins for array in written.values()):
        return
    shared = {place: array for place, array in (dict(enumerate(arrays)) | written).items() if array.buffer.pins}
    spans = {place: [array.address + end for end in array.meta.byte_span()] for place, array in shared.items()}
    begun: list[int] = []
    for place in sorted(spans, key=spans.__getitem__):
        begun = [other for other in begun if spans[other][1] > spans[place][0]]
        for other in begun:
            if (place in written or other in written) and _overlap(shared[place], shared[other]):
                raise refusal(
                    "writing to a tensor that shares memory with another through NumPy or DLPack",
                    "Make one tensor on that memory, and take views of it",
                )
        begun.append(place)


def _overlap(first: Array, second: Array) -> bool:
    """For arrays whose spans of addresses do, which may still interleave."""
    if first.meta.device is not CPU or second.meta.device is not CPU:
        return first.meta.device is second.meta.device
    return bool(np.shares_memory(as_numpy(first), as_numpy(second)))


def _make_writable(storages: list[Storage], count: int) -> list[tuple[Array, int]]:
    """Make sure that nothing else can read the first `count` storages.

    One whose memory another library holds is replaced by a copy, and is listed with its place to be written later.
    """
    pinned = []
    storage: Any
    for place, storage in enumerate(storages[:count]):
        storage.version += 1
        if storage.is_sole_owner() and storage.value.meta.dense:
            continue
        array = storage.value
        if array.buffer.pins:
            pinned.append((array, place))
            storages[place] = storage = Storage(array)
        elif array.meta.dense and array.meta.nbytes == array.buffer.nbytes:
            storage.claim()
            continue
        storage.value = copy_as(
            array,
            meta_of(array.type.dtype, Layout.dense(array.type.shape, array.meta.layout.order()), array.meta.device),
        )
    return pinned
