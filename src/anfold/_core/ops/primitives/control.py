"""Ops that steer differentiation and execution rather than compute."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from anfold._core.ir.dtypes import DType, bool_
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, replay
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import Types
from anfold._core.loops.scalars import LoopBuilder, Scalar
from anfold._core.ops.composite import Composite, pullback
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.movement import Slice

HostFunction: TypeAlias = Callable[[Sequence[memoryview], Sequence[memoryview]], None]  # takes inputs and outputs


class StopGradient(Composite):
    differentiable = False

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inputs


class Wait(Elementwise):
    """The first operand. It counts as a reader of the second, so no pass can run it, or what follows it, earlier."""

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        return operands[0]

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return np.broadcast_arrays(*inputs)[:1]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        return operands[0]

    def partials(self, use: Use) -> Gradients:
        return use.dout, None


class After(Composite):
    """The first operand, as a new value that exists only once the others do. Work that starts from it is done anew."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[:1]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, *others = inputs
        for earlier in others:
            if earlier.type.size:
                axes = tuple(range(earlier.rank))
                x = emit(Wait(), x, emit(Slice(axes, axes), earlier, sizes=(0, 1, 1) * earlier.rank))
        return [x]

    def backward(self, use: Use) -> Gradients:
        return use.dout, *[None] * (len(use.inputs) - 1)


class Cond(Op):
    """`cond(predicate, operands...)` runs one of two graphs on the operands."""

    if_true: Graph
    if_false: Graph
    interned = False

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return any(node.op.has_effect for node in self.if_true.nodes + self.if_false.nodes)

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        if inputs[0].dtype is not bool_ or inputs[0].shape:
            raise self.refuse(f"the condition must be one boolean, got {inputs[0]}")
        first, second = (tuple(value.type for value in graph.outputs) for graph in (self.if_true, self.if_false))
        if first != second:
            given = " and ".join(f"({', '.join(map(str, types))})" for types in (first, second))
            raise self.refuse(f"both branches must give the same types, got {given}")
        return first

    def backward(self, use: Use) -> Gradients:
        """A branch between the two gradients, each of which runs its own forward again."""
        predicate, *operands = use.inputs
        wants, given = use.wants[1:], [dout for dout in use.douts if not isinstance(dout, Zero)]

        def gradients(branch: Graph, emit: Emitter, *inputs: Term) -> list[Term]:
            rest = iter(inputs[len(operands) :])
            douts = [Zero(emit, dout.type) if isinstance(dout, Zero) else next(rest) for dout in use.douts]
            found = pullback(branch, emit, replay(branch, emit, inputs), douts, wants)
            return [dx or Zero(emit, x.type) for x, dx, wanted in zip(inputs, found, wants) if wanted]

        if_true, if_false = (functools.partial(gradients, branch) for branch in (self.if_true, self.if_false))
        results = iter(use.emit.cond(predicate, if_true, if_false, [*operands, *given]))
        return [None, *[next(results) if wanted else None for wanted in wants]]


class Host(Op):
    """Runs in Python, between two native calls, as a collective does. It is never dropped or merged with another."""

    has_effect = True
    mergeable = False
    communicates: ClassVar[bool] = False  # it starts a collective
    in_place: ClassVar[bool] = False  # the first result is the memory of the first operand, which nothing else reads

    def bind(self, types: Types) -> HostFunction:
        """The function that fills the outputs from inputs of these types.

        It gets the row-major bytes of each, which are theirs only while it runs. Work that goes on after that must be
        ended by a later op with the same operands. It runs after kernels have driven the interpreter out of the
        processor's caches, so do here whatever can be done once.
        """
        raise NotImplementedError


class Foreign(Host):
    """Work of another library on the memory of the program's own device. It has at least one result.

    It is dropped if its results are unused, unless a subclass sets `has_effect`. Those that do run in the order of
    their nodes. One instance may serve for many sizes, and the plan is then rebound to them like any other.
    """

    has_effect = False
    interned = False
    waits: ClassVar[bool] = False  # it reads from a GPU on the way, so its program cannot be recorded there

    @property
    def may_fail(self) -> bool:
        return True

    @property
    def lender(self) -> Any:
        """On a GPU, the `Lender` on whose stream it works, for a program that has been given none."""
        return None

    def bind_at(self, types: Types, layouts: Sequence[Layout]) -> Callable[[Sequence[int]], None]:
        """The function that fills the outputs, given the addresses of the first elements of the inputs and outputs.

        These have those types and lie at those layouts. No stride is negative, and the outputs are row-major.
        On a GPU the function only queues work on the lender's stream, and is not called again once that is recorded.
        """
        raise NotImplementedError
