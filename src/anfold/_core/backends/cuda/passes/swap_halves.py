"""Makes the exchange of a row's two halves, as in a rotary embedding, part of the arithmetic around it."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, GraphEmitter, Node, producer, rewrite
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.indexing import Update
from anfold._core.ops.primitives.movement import Broadcast, Concat, Flip, Slice
from anfold._core.ops.primitives.sources import constant_value

MOST_DEPTH = 4  # levels of arithmetic that are computed again for the other half


def swap_halves(graph: Graph) -> Graph:
    """Seen as [..., 2, n], a row has its halves exchanged by a flip, which is only a stride.

    concat(-x[n:], x[:n])   ->   where(is the first half, -flip(x), flip(x))

    The gradient puts each half into zeros, and becomes a `where` too. Both would otherwise go through memory.
    """
    return rewrite(graph, _rule) if any(_parts(node, node.inputs) for node in graph.nodes) else graph


def _rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
    if not (parts := _parts(node, inputs)):
        return None
    first, second = (_spread(part, half) for half, part in enumerate(parts))
    return [emit.iota(2, 1).eq(0).select(first, second).reshape(node.output.shape)]


def _parts(node: Node, inputs: Sequence[Term]) -> Sequence[Term] | None:
    """The two halves that `node` joins, if they are arithmetic on halves of other rows. One may be a constant."""
    op, parts = node.op, inputs
    if isinstance(op, Update) and not op.combine and (filler := _filler(inputs[0])) is not None:
        if (half := _half_picked(op.view, node, inputs[0])) is None:
            return None
        parts = [filler, inputs[1]] if half else [inputs[1], filler]
    elif not (isinstance(op, Concat) and op.axis == node.output.rank - 1 and len(inputs) == 2 and not op.dense):
        return None
    return parts if all(_is_on_halves(part, node.output, MOST_DEPTH) for part in parts) else None


def _filler(x: Term) -> Term | None:
    node = producer(x)
    is_filled = node and isinstance(node.op, Broadcast) and constant_value(node.inputs[0]) is not None
    return node.inputs[0] if node and is_filled else None


def _half_picked(view: object, node: Node, whole: Term) -> int | None:
    """Which half of the rows of `whole` a view with the sizes of `node` picks, if any."""
    if not isinstance(view, Slice) or view.axes != (whole.rank - 1,) or view.dropped:
        return None
    start, length, step = known(node.sizes)
    is_half = step == 1 and length > 1 and 2 * length == whole.shape[-1] and start in (0, length)
    return int(start != 0) if is_half else None


def _is_arithmetic(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and not node.op.has_effect and not node.op.costly


def _is_on_halves(x: Term, whole: Term, depth: int) -> bool:
    if not x.rank:
        return True
    node = producer(x)
    if node and isinstance(node.op, Slice):
        return node.inputs[0].shape == whole.shape and _half_picked(node.op, node, node.inputs[0]) is not None
    if node is None or not depth or not _is_arithmetic(node):
        return False
    return all(_is_on_halves(operand, whole, depth - 1) for operand in node.inputs)


def _spread(x: Term, half: int) -> Term:
    """A term of [..., 2, n] whose half of that number is `x`."""
    node = producer(x)
    if node is None or not x.rank:
        return x
    if not isinstance(node.op, Slice):
        return x.emit(node.op, *[_spread(operand, half) for operand in node.inputs], sizes=node.sizes)
    whole = node.inputs[0]
    if _half_picked(node.op, node, whole) == half:
        return _in_halves(whole)
    return _flipped(whole, MOST_DEPTH if _depth_is_within(whole, MOST_DEPTH) else 0)


def _depth_is_within(x: Term, depth: int) -> bool:
    """Whether a few ops make `x` of values that are in memory anyway."""
    node = producer(x)
    if node is None or not isinstance(node.op, Elementwise) or not x.rank:
        return True
    return depth > 0 and _is_arithmetic(node) and all(_depth_is_within(each, depth - 1) for each in node.inputs)


def _flipped(x: Term, depth: int) -> Term:
    if not x.rank or x.shape[-1] == 1:
        return x.unsqueeze(x.rank) if x.rank else x
    if depth and (node := producer(x)) and _is_arithmetic(node):
        return x.emit(node.op, *[_flipped(operand, depth - 1) for operand in node.inputs], sizes=node.sizes)
    return x.emit(Flip((x.rank - 1,)), _in_halves(x))


def _in_halves(x: Term) -> Term:
    return x.reshape((*x.shape[:-1], 2, known(x.shape)[-1] // 2))
