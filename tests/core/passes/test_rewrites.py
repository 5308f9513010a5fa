"""Each pass from graph to graph, before and after."""

import textwrap

import numpy as np
import pytest

from anfold._core.backends.cpu.ops import Product
from anfold._core.backends.cpu.passes.place_products import ProductPlacer
from anfold._core.ir.dtypes import float16, float32, int64
from anfold._core.ir.graph import build_graph
from anfold._core.ir.layout import Layout
from anfold._core.ir.printer import format_graph
from anfold._core.ir.types import TensorType
from anfold._core.ir.verifier import MalformedError, verify_graph
from anfold._core.ops.composites.activations import Silu
from anfold._core.ops.composites.normalization import BatchNorm
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.lowered.physical import Assemble, Fused, Loop, Strided
from anfold._core.ops.primitives.indexing import CheckIndex, Scatter
from anfold._core.ops.primitives.movement import pad
from anfold._core.passes.fusion.cluster import Region, cluster
from anfold._core.passes.fusion.outline import outline
from anfold._core.passes.fusion.protect import protect
from anfold._core.passes.graph.expand import expand
from anfold._core.passes.graph.merge_products import merge_products
from anfold._core.passes.graph.merge_sums import merge_sums
from anfold._core.passes.graph.simplify import simplify
from anfold._core.passes.graph.split_batch_norm import split_batch_norm
from anfold._core.passes.layout.lay_out import lay_out
from anfold._core.passes.layout.pull_views import pull_views


def graph_of(function, *shapes):
    """A shape given as a list is that of an index."""
    types = tuple(TensorType(int64 if isinstance(shape, list) else float32, tuple(shape)) for shape in shapes)
    return build_graph(lambda emit, *inputs: function(*inputs), types)


def physical(function, *shapes, layouts=None):
    graph = expand(graph_of(function, *shapes))
    return lay_out(graph, layouts or [Layout.dense(tuple(shape)) for shape in shapes], {}, placer=ProductPlacer())


def fused(function, *shapes, refusals=None):
    graph = physical(function, *shapes)
    return outline(graph, cluster(graph, [] if refusals is None else refusals))


def names(graph):
    verify_graph(graph)
    return [getattr(node.op, "label", node.op.name) for node in graph.nodes]


def ops(graph, kind):
    return [node.op for node in graph.nodes if isinstance(node.op, kind)]


def test_simplify_folds_shares_and_drops():
    def function(x):
        _ = -x
        return [(x * 1).exp() + x.exp()]

    assert format_graph(simplify(graph_of(function, (3,)))) == textwrap.dedent("""\
        def graph(v0: float32[3]):
            v1: float32[3] = exp(v0)
            v2: float32[3] = add(v1, v1)
            return v2""")


def test_simplify_keeps_what_special_values_could_tell_apart():
    before = graph_of(lambda x: [x * 0, x + 0, x * 0.0, x * -0.0, x - x], (3,))
    assert names(simplify(before)) == ["constant", "mul", "add", "constant", "mul", "sub"]


def test_simplify_keeps_a_check_whose_result_is_unused():
    def function(x, index):
        x.emit(CheckIndex("gather", False), index, sizes=(3,))
        return [x]

    assert names(simplify(graph_of(function, (3,), [2]))) == ["check_index"]


def test_expand_leaves_only_primitives():
    before = graph_of(lambda x: [x.emit(Silu(), x)], (3,))
    assert (names(before), names(expand(before))) == (["silu"], ["sigmoid", "mul"])


def test_thin_products_that_are_added_become_one():
    before = graph_of(lambda a, b, c, x, y, z: [a @ x + b @ y + c @ z], *[(32, 2)] * 3, *[(2, 32)] * 3)
    after = merge_products(before)
    assert names(after) == ["concat", "concat", "matmul"]
    assert [value.shape for value in after.nodes[-1].inputs] == [(32, 6), (6, 32)]


@pytest.mark.parametrize("depth, also_returned", [(64, False), (2, True)])
def test_products_stay_apart_if_deep_or_read_elsewhere(depth, also_returned):
    def function(a, b, c, x):
        first = a @ x
        return [first + b @ x + c @ x, *[first] * also_returned]

    before = graph_of(function, *[(32, depth)] * 3, (depth, 32))
    assert names(merge_products(before)).count("matmul") == 3


@pytest.mark.parametrize("shape", [(256, 3), (8, 3, 64), (8, 3, 8, 8), (8, 3, 4, 4, 4), (1, 3, 64, 64)])
def test_batch_norm_splits_into_statistics_and_update(shape):
    def function(x):
        return x.emit.apply(BatchNorm((0, *range(2, x.rank))), [x, x.lift(1), x.lift(0), x.lift(1e-5)])

    after = names(split_batch_norm(graph_of(function, shape)))
    assert "batch_norm" not in after and after.count("moments") == 2 and after[-1] == "standardize"


def test_movement_becomes_strides():
    after = physical(lambda x: [x.transpose().slice(0, 1, 2).exp()], (3, 4))
    assert names(after) == ["exp", "strided"]
    assert ops(after, Loop)[0].views == (Layout((3, 2), (4, 1), 1),)
    assert ops(after, Strided)[0].layout == Layout((2, 3), (1, 2))


def test_joins_that_fill_memory_alike_are_made_once():
    def function(a, b):
        join = a.emit.concat
        return [join([a, b], 0).exp(), join([a.transpose(), b.transpose()], 1).exp(), join([b, a], 0).exp()]

    assert names(physical(function, (3, 4), (3, 4))).count("assemble") == 2


def test_a_result_lies_as_its_largest_operand_does():
    channels_last = Layout.dense((2, 3, 4, 5), (0, 2, 3, 1))
    after = physical(lambda b, x: [b + x], (3, 1, 1), (2, 3, 4, 5), layouts=[Layout.dense((3, 1, 1)), channels_last])
    assert ops(after, Strided)[0].layout == channels_last


def test_a_reshape_copies_only_if_strides_cannot_say_it():
    assert names(physical(lambda x: [x.reshape((12,))], (3, 4))) == ["strided"]
    assert names(physical(lambda x: [x.transpose().reshape((12,))], (3, 4))) == ["copy", "strided"]


def test_transposes_fold_into_a_product():
    after = physical(lambda a, b: [a.transpose() @ b.transpose()], (5, 3), (4, 5))
    assert names(after) == ["product", "strided"]
    assert (ops(after, Product)[0].left.strides, ops(after, Product)[0].right.strides) == ((1, 3), (1, 5))


def test_padding_on_two_axes_is_one_assembly():
    after = physical(lambda x: [pad(x, {0: (1, 1), 1: (2, 0)})], (3, 4))
    assert [len(op.places) for op in ops(after, Assemble)] == [4]


def test_a_long_sum_down_columns_is_cut_into_parts():
    assert [loop.domain for loop in ops(physical(lambda x: [x.sum([0])], (2048, 16)), Loop)] == [(8, 256, 16), (8, 16)]
    assert [loop.domain for loop in ops(physical(lambda x: [x.sum([1])], (16, 2048)), Loop)] == [(16, 2048)]


def test_a_prime_number_of_rows_is_cut_into_parts_and_a_rest():
    domains = [loop.domain for loop in ops(physical(lambda x: [x.sum([0])], (2053, 16)), Loop)]
    assert domains == [(8, 256, 16), (8, 16), (5, 16), (16,)]


def test_a_slice_moves_to_the_operands():
    before = physical(lambda x: [-x.exp().slice(0, 1, 4, 2)], (10,))
    assert [loop.domain for loop in ops(before, Loop)] == [(10,), (4,)]
    assert [loop.views for loop in ops(pull_views(before), Loop)] == [(Layout((4,), (2,), 1),), (Layout((4,), (1,)),)]


@pytest.mark.parametrize("name, domain", [("neg", (5, 3)), ("exp", (3,))])
def test_a_broadcast_moves_only_through_cheap_ops(name, domain):
    after = pull_views(physical(lambda x, b: [x + b.call(name)], (5, 3), (3,)))
    assert ops(after, Loop)[0].domain == domain


def test_outlining_finds_parameters_and_outputs():
    def function(x, w, unused):
        shared = (x + 1).exp()
        return [(shared * x) @ w, shared]

    after = fused(function, (4, 4), (4, 4), (4, 4))
    assert names(after) == ["add_exp_mul", "product", "strided", "strided"]
    kernel = after.nodes[0]
    assert kernel.inputs == after.inputs[:1] and len(kernel.outputs) == 2
    assert names(kernel.op.body) == ["constant", "add", "exp", "mul"]


def test_a_merge_that_would_make_a_cycle_is_refused_with_the_reason():
    def function(x, w):
        first = x.exp()
        return [first @ w + first]

    refusals = []
    assert names(fused(function, (4, 4), (4, 4), refusals=refusals))[:3] == ["exp", "product", "add"]
    assert [refusal[:2] for refusal in refusals] == [("exp", "add")]
    assert "needs the one and is needed by the other" in refusals[0].reason


def test_outlining_refuses_empty_regions_and_cycles():
    graph = physical(lambda x, w: [x.exp() @ w], (4, 4), (4, 4))
    regions = cluster(graph, [])
    for broken in (regions[::-1], [Region({}, None, 0), *regions]):
        with pytest.raises(MalformedError):
            outline(graph, broken)


def test_a_cheap_producer_is_computed_again_and_a_costly_one_stored():
    def kernels(name):
        def function(x):
            shared = x.call(name)
            return [shared.sum([0]), shared.sum([1])]

        return [names(op.body) for op in ops(fused(function, (4, 6)), Fused)]

    assert kernels("neg") == [["neg", "sum"], ["neg", "sum"]]
    assert sorted(kernels("exp")) == [["exp", "sum"], ["sum"]]


def test_a_kept_operand_is_copied_before_a_scatter():
    before = fused(lambda x, u, i: [x.emit(Scatter(0, False, "add"), x, u, i)], (4,), (2,), [2])
    assert names(protect(before, {})) == ["protective_copy", "scatter_add", "strided"]
    assert names(protect(before, {0: 0})) == ["scatter_add", "strided"]


def test_merge_sums_adds_before_it_sums():
    before = graph_of(lambda a, b, c, d: [d.sum([0]) + (a.sum([0]) + b.sum([0]) + c.sum([0]))], *[(3, 2)] * 4)
    after = merge_sums(before)
    assert names(after) == ["add", "add", "add", "sum"]
    arrays = list(np.arange(24, dtype=np.float32).reshape(4, 3, 2))
    assert interpret(after, arrays)[0].tolist() == [132, 144]


@pytest.mark.parametrize("case", ["read elsewhere", "other axes", "half precision", "large"])
def test_merge_sums_leaves_alone(case):
    def function(*inputs):
        inputs = [x.cast(float16) for x in inputs] if case == "half precision" else inputs
        a, b, c, d = (x.sum([int(case == "other axes" and x is inputs[1])]) for x in inputs)
        return [a + b + c + d, *[b] * (case == "read elsewhere")]

    before = graph_of(function, *[(300, 300) if case == "large" else (3, 3)] * 4)
    assert merge_sums(before) is before


def test_regions_share_a_kernel_only_if_they_are_alike():
    def function(a, b, c, d):
        return [(a * 2).exp(), (b * 2).exp(), (c * 3).exp(), (d * 2).exp()]

    first, twin, other_constant, other_size = ops(fused(function, (5,), (5,), (5,), (6,)), Fused)
    assert first is twin and len({first, other_constant, other_size}) == 3
