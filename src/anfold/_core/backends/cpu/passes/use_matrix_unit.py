"""Chooses the products that run on the matrix unit, or on the vector instructions that stand in for one."""

import math
from collections.abc import Sequence

from anfold._core.backends.cpu import amx
from anfold._core.backends.cpu.ops import RoundedContract
from anfold._core.backends.cpu.target import host
from anfold._core.ir.dtypes import bfloat16, float16, float32
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import Graph, Node, producer, rewrite
from anfold._core.ir.op import Op
from anfold._core.ops.composites.attention import Attention, AttentionBackward
from anfold._core.ops.composites.convolution import Convolving
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.ops.primitives.contraction import Contract, Linear, WideContract
from anfold._core.ops.primitives.movement import Concat, Movement
from anfold._core.ops.primitives.sources import constant_value
from anfold._core.passes.graph.expand import ExpandingEmitter
from anfold._core.support.settings import settings

TERMS = {"highest": 0, "high": 3, "medium": 1}  # how many bfloat16 products stand for one in float32
# The shortest side of a product that is worth it, for each number of terms. A thin one would mostly multiply padding,
# and splitting the operands for three terms takes a pass over each.
LEAST_SIDE = {1: 8, 3: 256}
GREATEST = float.fromhex("0x1.fep127")  # finite bfloat16


def use_matrix_unit(graph: Graph) -> Graph:
    """Expand the graph, with a `rounded_contract` for each product whose operands are bfloat16 or may be rounded to it.

    y = linear(x, cast(w, bfloat16))   ->   y = cast(rounded_contract(x, w transposed), bfloat16)

    Attention in bfloat16 so rounds its weights too. As in PyTorch, the precision that the user allows for float32
    products does not apply to convolutions.
    """
    terms = TERMS[settings.product_precision]
    if not terms and not any(value.dtype is bfloat16 for node in graph.nodes for value in node.inputs):
        return graph
    if not amx.is_available():
        if not host.has_fast_bfloat16:
            return graph
        terms = int(terms == 1)  # at twice the rate of float32, three terms would lose
    emit = _RoundingEmitter(terms)
    return rewrite(graph, lambda _, node, inputs: emit.simplified(node.op, inputs, node.sizes, node), emit)


class _RoundingEmitter(ExpandingEmitter):
    def __init__(self, float32_terms: int) -> None:
        super().__init__(keep_standalone=True)
        self._float32_terms = float32_terms
        self._terms: int | None = None  # chosen by the op that is being expanded, since that widens its operands
        self._sources: dict[Term, Term] = {}

    def simplified(self, op: Op, inputs: Sequence[Term], sizes: Shape, like: Node | None) -> Sequence[Term]:
        outer = self._terms
        self._terms = self._terms_for(op, inputs) if outer is None else outer
        try:
            if isinstance(op, Contract) and self._is_worth_rounding(op, *inputs):
                product = self._product(op, *inputs)
                return [product if isinstance(op, WideContract) else product.cast(inputs[0].dtype)]
            return super().simplified(op, inputs, sizes, like)
        finally:
            self._terms = outer

    def _is_worth_rounding(self, op: Contract, left: Term, right: Term) -> bool:
        if not self._terms or isinstance(op, RoundedContract):
            return False
        return _shortest_side(op, left, right) >= LEAST_SIDE[self._terms]

    def _terms_for(self, op: Op, inputs: Sequence[Term]) -> int | None:
        if not isinstance(op, Contract | Linear | Attention | AttentionBackward | Convolving):
            return 0 if any(term.dtype is float16 for term in inputs) else None
        if inputs[0].dtype is float32 and not isinstance(op, Convolving):
            return self._float32_terms
        return int(inputs[0].dtype is bfloat16)

    def _product(self, op: Contract, left: Term, right: Term) -> Term:
        if self._terms == 1:
            return self(RoundedContract(op.batch, op.depth), self._source(left), self._source(right))
        (left_high, left_finite, left_low), (right_high, right_finite, right_low) = _split(left), _split(right)
        left = self.concat([left_low, left_finite, left_high], left.rank - op.depth)
        right = self.concat([right_finite, right_low, right_high], op.batch)
        return self(RoundedContract(op.batch, op.depth), left, right)

    def _source(self, term: Term) -> Term:
        """A term that rounds to the same bfloat16 elements as `term`, without the casts that packing makes needless.

        A cast down stays if it has a producer to fuse with, which then writes half as much.
        """
        if term not in self._sources:
            self._sources[term], node = term, producer(term)
            if node and isinstance(node.op, Cast):
                (x,) = node.inputs
                if x.dtype is bfloat16 or (x.dtype is float32 and term.dtype is bfloat16 and x.node is None):
                    self._sources[term] = self._source(x)
            elif node and isinstance(node.op, Movement):
                self._sources[term] = self(node.op, self._source(node.inputs[0]), sizes=node.sizes)
            elif node and isinstance(node.op, Concat) and node.op.dense:  # a convolution's padding
                self._sources[term] = self(node.op, *[self._source(part).cast(bfloat16) for part in node.inputs])
            elif (number := constant_value(term)) is not None:
                self._sources[term] = self.constant(number, bfloat16)
        return self._sources[term]


def _shortest_side(op: Contract, left: Term, right: Term) -> int:
    axes = op.groups(left.rank, right.rank)
    sides = known([left.count(axes.rows), left.count(axes.left_depth), right.count(axes.columns)])
    return min(sides) if math.prod(known(left.shape)) else 0


def _split(x: Term) -> tuple[Term, Term, Term]:
    """`x` rounded to bfloat16; the same, but zero where `x` is not finite; and what the rounding lost.

    The products with the low parts use the second, or an infinity would meet a zero and give NaN.
    """
    finite = x.call("abs") < math.inf
    near = finite.select(x.call("minimum", GREATEST).call("maximum", -GREATEST), 0).cast(bfloat16)
    return finite.select(near, x.cast(bfloat16)), near, finite.select(x - near.widen(), 0).cast(bfloat16)
