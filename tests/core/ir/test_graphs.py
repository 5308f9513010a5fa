"""The graph IR's printer and verifier."""

import pytest

from anfold._core.ir.dtypes import bool_, float32
from anfold._core.ir.graph import Graph, GraphEmitter, build_graph
from anfold._core.ir.printer import format_graph
from anfold._core.ir.types import TensorType
from anfold._core.ir.verifier import MalformedError, verify_graph
from anfold._core.ops.primitives.control import Cond

MATRIX = TensorType(float32, (2, 3))


def example():
    return build_graph(lambda emit, x: [(x * 2).sum([1]).reshape((1, 2))], (MATRIX,))


def branching(branch):
    return build_graph(lambda emit, *terms: emit.apply(Cond(branch, example()), terms), (TensorType(bool_, ()), MATRIX))


def test_a_graph_prints_like_python():
    assert format_graph(example()).splitlines() == [
        "def graph(v0: float32[2, 3]):",
        "    v1: float32[] = constant(float32, 2.0)",
        "    v2: float32[2, 3] = mul(v0, v1)",
        "    v3: float32[2] = sum(v2, axes=(1,), keep=False)",
        "    v4: float32[1, 2] = reshape(v3, sizes=[1, 2])",
        "    return v4",
    ]


def test_subgraphs_print_before_their_node():
    text = format_graph(branching(example()))
    assert (
        text.index("    def if_true(") < text.index("    def if_false(") < text.index("cond(v0, v1, if_true, if_false)")
    )


def test_well_formed_graphs_pass():
    verify_graph(example())
    verify_graph(branching(example()))


def wrongly_typed(graph):
    emit = GraphEmitter()
    return emit.finish(emit.add(graph.nodes[2].op, [emit.input(MATRIX)], (), [MATRIX]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: Graph(g.inputs * 2, g.nodes, g.outputs), "listed twice"),
        (lambda g: Graph(g.inputs, g.nodes[::-1], g.outputs), "not defined before"),
        (lambda g: Graph(g.inputs, g.nodes + g.nodes[-1:], g.outputs), "belongs to another node"),
        (lambda g: Graph(g.inputs, g.nodes[:-1], g.outputs), "output is not defined"),
        (lambda g: branching(Graph((), g.nodes, g.outputs)), "not defined before"),
        (wrongly_typed, r"should give float32\[2\]"),
    ],
)
def test_malformed_graphs_are_rejected(damage, message):
    with pytest.raises(MalformedError, match=message):
        verify_graph(damage(example()))
