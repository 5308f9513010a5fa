from anfold._core.communication.mpi import Alone
from anfold._core.ir.dtypes import bfloat16, float32, float64
from anfold._core.ir.graph import build_graph
from anfold._core.ir.types import TensorType
from anfold._core.ir.verifier import verify_graph
from anfold._core.ops.primitives.collectives import AllGather, AverageGradients, Collective, SumBucket
from anfold._core.passes.graph.collectives import (
    FIRST_BUCKET_BYTES,
    bucket_gradients,
    order_collectives,
    overlap_gradients,
)
from anfold._core.passes.graph.expand import expand
from anfold._core.passes.graph.simplify import simplify

SMALL = TensorType(float32, (2, 2))


def buckets_of(types, most_bytes):
    graph = build_graph(lambda emit, *xs: emit.apply(AverageGradients(Alone(), "test", most_bytes), xs), types)
    return [str(node.output.type) for node in bucket_gradients(graph).nodes if isinstance(node.op, SumBucket)]


def test_buckets_hold_one_dtype_and_half_precision_is_widened():
    types = (SMALL, TensorType(float64, (3,)), TensorType(bfloat16, (5,)))
    assert sorted(buckets_of(types, 2**20)) == ["float32[9]", "float64[3]"]


def test_buckets_double_up_to_the_cap():
    first = FIRST_BUCKET_BYTES // 4
    found = buckets_of((TensorType(float32, (first,)),) * 12, 4 * FIRST_BUCKET_BYTES)
    assert found == [f"float32[{count * first}]" for count in (1, 2, 4, 4, 1)]


def test_a_bucket_starts_after_its_gradient_and_the_bucket_before():
    def backward(emit, x):
        first = x @ x
        second = first @ x
        return emit.apply(AverageGradients(Alone(), "test", 0), [first + x, second @ x, second])

    graph = overlap_gradients(expand(build_graph(backward, (SMALL,))))
    verify_graph(graph)
    names = [node.op.name for node in graph.nodes if isinstance(node.op, Collective) or node.op.name == "matmul"]
    assert names == ["matmul", "start_sum", "matmul", "matmul", "start_sum", "start_sum", *["finish_sum"] * 3]


def test_equal_and_unused_collectives_stay_and_are_chained_across_groups():
    one, other = AllGather(Alone(), "test"), AllGather(Alone(), "test")
    graph = build_graph(lambda emit, x: [emit(op, x) for op in (one, one, other)][:0], (SMALL,))
    first, second, third = order_collectives(simplify(graph)).nodes
    assert (second.inputs[-1], third.inputs[-1]) == (first.outputs[-1], second.outputs[-1])
