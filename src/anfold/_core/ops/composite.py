"""Composites, the differentiation of a whole graph that gives them a gradient for free, and how gradients add up."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

from anfold._core.ir.dtypes import HALVES, DType, float32
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, GraphEmitter, Value, build_graph, replay
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.primitives.arithmetic import present


class Composite(Op):
    """One node and one tape entry that stands for several ops. Eagerly it runs as one fused program.

    `expand` is all that a composite must declare. One that checks its operands, or whose expansion depends on
    sizes, also declares `infer`; one that can save memory or precision declares `backward`.
    """

    standalone: ClassVar[bool] = False  # large, often repeated, and gains nothing from fusing with its neighbours

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        raise NotImplementedError

    def expansion(self, inputs: Types, sizes: Shape) -> Graph:
        return build_graph(lambda emit, *terms: self.expand(emit, terms, sizes), inputs)

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return tuple(value.type for value in self.expansion(inputs, sizes).outputs)

    def backward(self, use: Use) -> Gradients:
        graph = self.expansion(tuple(term.type for term in use.inputs), use.sizes)
        return pullback(graph, use.emit, replay(graph, use.emit, use.inputs), use.douts, use.wants)


class WideAdd(Composite):
    """The sum of two gradients of one shape, each in half precision or float32, as `dtype`."""

    dtype: DType

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(self.dtype, inputs[0].shape),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [(inputs[0].widen() + inputs[1].widen()).cast(self.dtype)]


class Unrounded(NamedTuple):
    """The gradients of a half-precision value. They are added in float32, and only the last addition rounds."""

    earlier: Term  # one gradient, or the sum of several in float32
    last: Term


Total: TypeAlias = Term | Unrounded


def added(total: Total | None, gradient: Term) -> Total:
    """`gradient` may be one of the `parts` of another total, if the rest follows."""
    if total is None:
        return gradient
    if isinstance(total, Unrounded):
        return Unrounded(gradient.emit(WideAdd(float32), *total), gradient)
    return Unrounded(total, gradient) if total.dtype in HALVES or gradient.dtype in HALVES else total + gradient


def rounded(total: Total) -> Term:
    if not isinstance(total, Unrounded):
        return total
    earlier, last = total
    return earlier + last if earlier.dtype is last.dtype else last.emit(WideAdd(last.dtype), earlier, last)


def parts(total: Total) -> Sequence[Term]:
    """The terms that give this total again when they are `added` in their order."""
    return total if isinstance(total, Unrounded) else (total,)


def active_values(graph: Graph, wants: Sequence[bool]) -> set[Value]:
    """The values that depend differentiably on a wanted input."""
    active = {value for value, wanted in zip(graph.inputs, wants) if wanted}
    for node in graph.nodes:
        if node.op.differentiable and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if value.dtype.is_floating_point)
    return active


def pullback(
    graph: Graph,
    emit: Emitter,
    terms: Mapping[Value, Term],
    douts: Sequence[Term],
    wants: Sequence[bool],
    inner: Sequence[Value] = (),
) -> list[Term | None]:
    """The gradients of a graph's inputs and then of `inner`, given those of its outputs and each of its values."""
    active = active_values(graph, wants)
    totals: dict[Value, Total] = {}

    def accumulate(values: Sequence[Value], gradients: Gradients) -> None:
        for value, gradient in zip(values, map(present, gradients)):
            if gradient is not None and value in active:
                totals[value] = added(totals.get(value), gradient)

    accumulate(graph.outputs, douts)
    for node in reversed(graph.nodes):
        if any(value in totals for value in node.outputs):
            if isinstance(emit, GraphEmitter) and node.source is not None:
                emit.source = node.source
            inputs, outputs = [terms[value] for value in node.inputs], [terms[value] for value in node.outputs]
            incoming = [rounded(totals.pop(value, Zero(emit, value.type))) for value in node.outputs]
            totals.update(pair for pair in zip(node.outputs, incoming) if pair[0] in inner)
            wanted = [value in active for value in node.inputs]
            accumulate(node.inputs, node.op.backward(Use(emit, inputs, node.sizes, outputs, incoming, wanted)))
    return [rounded(totals[value]) if value in totals else None for value in (*graph.inputs, *inner)]
