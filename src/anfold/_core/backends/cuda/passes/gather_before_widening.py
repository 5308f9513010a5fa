"""Keeps a table in half precision when only its wider copy is gathered from."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, producer, rewrite
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.ops.primitives.indexing import Gather
from anfold._core.ops.primitives.movement import Movement


def gather_before_widening(graph: Graph) -> Graph:
    """A gather's table must be in memory, and a cast need not be.

    picked = gather(reshape(widen(scores)), target)   ->   picked = widen(gather(reshape(scores), target))

    Cross-entropy under autocast would otherwise store all of its scores in float32, to pick one from each row.
    """

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if not isinstance(node.op, Gather) or (narrow := _before_widening(emit, inputs[0])) is None:
            return None
        return [emit(node.op, narrow, inputs[1]).cast(node.output.dtype)]

    wanted = any(isinstance(node.op, Gather) and _path_to_cast(node.inputs[0]) for node in graph.nodes)
    return rewrite(graph, rule) if wanted else graph


def _path_to_cast(table: Term) -> list[Node]:
    """The widening cast that `table` is a view of, and then the moves that make that view. Empty if there is none."""
    path, node = list[Node](), producer(table)
    while node and isinstance(node.op, Movement):
        path.insert(0, node)
        node = producer(node.inputs[0])
    widens = node and isinstance(node.op, Cast) and node.inputs[0].dtype.itemsize < table.dtype.itemsize
    return [node, *path] if node and widens else []


def _before_widening(emit: GraphEmitter, table: Term) -> Term | None:
    if not (path := _path_to_cast(table)):
        return None
    narrow: Term = path[0].inputs[0]
    for move in path[1:]:
        narrow = emit(move.op, narrow, sizes=move.sizes)
    return narrow
