"""`Mapped`, which is any op applied to all samples, and the emitter that batches expansions and gradient rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

from numpy.typing import NDArray

from anfold._core.ir.emitter import Emitter, Gradients, Side, Term, UnknownValueError, Use, Zero
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import Graph, GraphEmitter, emit_cond_node, inferred, inline
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.batching.rules import Batch, Results, batch_by_rule
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.arithmetic import present
from anfold._core.ops.primitives.control import Cond, StopGradient
from anfold._core.ops.primitives.reductions import Sum
from anfold._core.support.errors import error


def sample_type(type: TensorType) -> TensorType:
    return TensorType(type.dtype, type.shape[1:])


class Sample(Term):
    """Has the type of one sample. `whole` holds all of them if `batched`, and else the value that they share."""

    __slots__ = ("batched", "whole")

    def __init__(self, emit: BatchingEmitter, whole: Term, batched: bool) -> None:
        self.emit = emit
        self.type = sample_type(whole.type) if batched else whole.type
        self.whole = whole
        self.batched = batched


class BatchingEmitter(Emitter):
    """Takes ops on one sample, and emits them on `outer` for `size` samples."""

    def __init__(self, outer: Emitter, size: int) -> None:
        self.outer, self.size = outer, size

    def samples(self, wholes: Sequence[Term], batched: Sequence[bool]) -> list[Term]:
        return [Sample(self, whole, each) for whole, each in zip(wholes, batched)]

    def whole(self, term: Term) -> Term:
        """All samples of `term`."""
        sample = cast("Sample", term.real())
        return sample.whole if sample.batched else sample.whole.broadcast((self.size, *sample.shape))

    def emit(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Term]:
        samples = cast("Sequence[Sample]", inputs)
        wholes, batched = [sample.whole for sample in samples], tuple([sample.batched for sample in samples])
        if True not in batched:
            return [Sample(self, result, False) for result in self.outer.apply(op, wholes, sizes)]
        return [Sample(self, result, True) for result in self.outer.apply(Mapped(op, batched), wholes, sizes)]

    def read(self, term: Term) -> NDArray[Any]:
        sample = cast("Sample", term.real())
        if sample.batched:
            raise error(UnknownValueError, "vmap", "a gradient rule must read a value that differs between the samples")
        return self.outer.read(sample.whole)

    def branch(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        return emit_cond_node(self, predicate, if_true, if_false, operands)


class Mapped(Composite):
    """`op` on each sample. The operands that are `batched`, and all results, hold the samples along a first axis.

    It is one node and one tape entry, as `op` is. So a rule runs once for each shape and not on every call.
    """

    op: Op
    batched: tuple[bool, ...]

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return self.op.has_effect

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.op.differentiable

    def _size(self, inputs: Types) -> int:
        return known(inputs[self.batched.index(True)].shape[:1])[0]

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        emit, size = GraphEmitter(), self._size(inputs)
        samples = [emit.input(sample_type(type) if each else type) for type, each in zip(inputs, self.batched)]
        return tuple([TensorType(type.dtype, (size, *type.shape)) for type in inferred(self.op, samples, sizes)])

    def _by_rule(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Results:
        size = self._size(tuple([term.type for term in inputs]))
        return batch_by_rule(self.op, Batch(emit, size, inputs, self.batched, sizes))

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        results = self._by_rule(emit, inputs, sizes)
        if results is not None:
            return results
        if not isinstance(self.op, Composite):
            raise error(NotImplementedError, "vmap", f"`{self.op.name}` cannot be applied to a batched tensor")
        batching = BatchingEmitter(emit, self._size(tuple([term.type for term in inputs])))
        return [*map(batching.whole, self.op.expand(batching, batching.samples(inputs, self.batched), sizes))]

    def backward(self, use: Use) -> Gradients:
        """A composite that no rule covers keeps its own gradient rule, which is batched in its turn."""
        types = tuple([term.type for term in use.inputs])
        size = self._size(types)
        if _expansion_keeps_gradient(self, types, use.sizes):
            return super().backward(use)
        batching = BatchingEmitter(use.emit, size)
        inputs, outputs = batching.samples(use.inputs, self.batched), [Sample(batching, y, True) for y in use.outputs]
        douts = [
            Zero(batching, sample_type(dout.type)) if isinstance(dout, Zero) else Sample(batching, dout, True)
            for dout in use.douts
        ]
        found = map(present, self.op.backward(Use(batching, inputs, use.sizes, outputs, douts, use.wants)))
        wholes = [batching.whole(dx) if dx is not None and wanted else None for dx, wanted in zip(found, use.wants)]
        return [dx if dx is None or each else use.emit(Sum((0,), False), dx) for dx, each in zip(wholes, self.batched)]

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        """Lets the passes that come before `expand` see the ops inside, such as convolutions and loops."""
        if self.differentiable and _expansion_keeps_gradient(self, tuple([term.type for term in inputs]), sizes):
            return self.expand(inputs[0].emit, inputs, sizes)
        return None


@functools.lru_cache(maxsize=4096)
def _expansion_keeps_gradient(mapped: Mapped, inputs: Types, sizes: Shape) -> bool:
    """Whether to differentiate the expansion is to use the op's gradient rule."""
    if not isinstance(mapped.op, Composite) or type(mapped.op).backward is Composite.backward:
        return True
    emit = GraphEmitter()
    return mapped._by_rule(emit, [*map(emit.input, inputs)], sizes) is not None


@batch_by_rule.register(Cond)
def _cond(op: Cond, batch: Batch) -> Results:
    """Where the samples may disagree, both sides run, and each sample takes its own results."""
    (predicate, *operands), batched = batch.inputs, batch.batched[1:]

    def side(graph: Graph, emit: Emitter, *wholes: Term) -> list[Term]:
        batching = BatchingEmitter(emit, batch.size)
        return [*map(batching.whole, inline(graph, batching, batching.samples(wholes, batched)))]

    if not batch.batched[0]:
        if_true, if_false = (functools.partial(side, graph) for graph in (op.if_true, op.if_false))
        return batch.emit.cond(predicate, if_true, if_false, operands)
    batching = BatchingEmitter(batch.emit, batch.size)
    chosen, *samples = batching.samples(batch.inputs, batch.batched)
    first, second = (
        inline(graph, batching, [only_where(taken, x) for x in samples])
        for graph, taken in ((op.if_true, chosen), (op.if_false, ~chosen))
    )
    return [batching.whole(chosen.select(a, b)) for a, b in zip(first, second)]


def only_where(taken: Term, x: Term) -> Term:
    """`x`, with a gradient only where `taken` holds. A side that is not taken may well give NaN for its gradient."""
    return taken.select(x, x.emit(StopGradient(), x)) if x.dtype.is_floating_point else x
