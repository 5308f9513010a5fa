"""Packs gradients into buckets, starts their exchange early, and fixes the order of all collectives."""

from collections.abc import Sequence

from anfold._core.ir.dtypes import DType, widened
from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.ops.primitives.collectives import (
    AverageGradients,
    Collective,
    Communicator,
    FinishSum,
    StartSum,
    SumBucket,
)
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.movement import Concat, Movement
from anfold._core.ops.primitives.sources import Generated

FIRST_BUCKET_BYTES = 256 << 10  # small, so that the exchange gets going early; each next bucket may be twice as large


def bucket_gradients(graph: Graph) -> Graph:
    """Exchange many gradients of one group and dtype at once. Their producers write straight into the bucket.

    a, b = average_gradients(da, db)   ->   bucket = sum_bucket(concat(da, db))
                                            a, b = split(bucket) / ranks

    The buckets depend on the operands' types alone, so ranks whose graphs differ still agree on them.
    """

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        op = node.op
        return op.in_buckets(inputs, _buckets(inputs, op.bucket_bytes)) if isinstance(op, AverageGradients) else None

    return rewrite(graph, rule) if _has(graph, AverageGradients) else graph


def _buckets(gradients: Sequence[Term], most_bytes: int) -> list[list[int]]:
    """The places of the gradients in each bucket. The operands come in the order in which they are likely ready."""
    full: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for place, gradient in enumerate(gradients):
        dtype = widened(gradient.dtype)
        places, nbytes = filling.pop(dtype, ([], 0))
        places.append(place)
        nbytes += gradient.type.size * dtype.itemsize
        if nbytes >= min(FIRST_BUCKET_BYTES << len(full), most_bytes):
            full.append(places)
        else:
            filling[dtype] = places, nbytes
    return full + [places for places, _ in filling.values()]


def overlap_gradients(graph: Graph) -> Graph:
    """Start each bucket's sum as soon as its gradients exist, and wait for it only where it stood.

    da = ...; db = ...; a = sum_bucket(da); ...   ->   da = ...; started = start_sum(da); db = ...
                                                       a = finish_sum(started, da); ...

    The collectives of one group still begin in their old order.
    """
    if not _has(graph, SumBucket):
        return graph

    def split(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if not isinstance(node.op, SumBucket):
            return None
        started = emit(StartSum(node.op.group, node.op.label), *inputs)
        return emit.apply(FinishSum(node.op.group, node.op.label), [started, *inputs])

    graph = rewrite(graph, split)
    movable = _packing_nodes(graph)
    places: dict[Node | None, int] = {None: -1}  # a node that moves shares the place of the last one that it needs
    latest: dict[Communicator, int] = {}
    for place, node in enumerate(graph.nodes):
        places[node] = max([places[value.node] for value in node.inputs], default=-1) if node in movable else place
        if isinstance(node.op, Collective) and not isinstance(node.op, FinishSum):
            places[node] = latest[node.op.group] = max(places[node], latest.get(node.op.group, -1))
    return Graph(graph.inputs, tuple(sorted(graph.nodes, key=places.__getitem__)), graph.outputs)


def _packing_nodes(graph: Graph) -> set[Node | None]:
    """The starts, and the light work that leads up to them: accumulating gradients and packing them."""
    found: set[Node | None] = set()
    needed: set[Node | None] = set()
    for node in reversed(graph.nodes):
        light = isinstance(node.op, Movement | Concat | Elementwise | Generated) and not node.op.has_effect
        if isinstance(node.op, StartSum) or (light and node in needed):
            found.add(node)
            needed.update(value.node for value in node.inputs)
    return found


def order_collectives(graph: Graph) -> Graph:
    """Chain all collectives by their tokens, so that no later pass can reorder them.

    a, _ = all_sum(x); b, _ = all_gather(y)   ->   a, token = all_sum(x); b, _ = all_gather(y, token)

    One chain runs through all groups: two ranks that share two groups must take them in the same order.
    """
    token: Sequence[Term] = ()

    def chain(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        nonlocal token
        if not isinstance(node.op, Collective):
            return None
        results = emit.copy(node, [*inputs, *token])
        token = results[1:]
        return results

    return rewrite(graph, chain) if _has(graph, Collective) else graph


def _has(graph: Graph, kind: type) -> bool:
    return any(isinstance(node.op, kind) for node in graph.nodes)
