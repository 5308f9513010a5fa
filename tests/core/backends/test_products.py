"""The product routine, on whole numbers, so that any order of summing gives exactly one answer."""

import itertools

import numpy as np
import pytest
from core.ops.samples import graph_of
from fuzz.tuning import guard_bytes, tuned

from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.runtime import memory
from anfold._core.runtime.arrays import as_numpy, share_numpy


def numbers(shape, dtype, order="C"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype, order=order)


def check(left, right, batch=0, depth=1, threads=2):
    """Gives the plan, for the test to see which path was taken."""
    graph, arrays = graph_of(Contract(batch, depth), [left, right]), [share_numpy(left), share_numpy(right)]
    with tuned(threads, small=False), guard_bytes():
        program = compile_graph(graph, [array.meta for array in arrays])
        same = np.array_equal(as_numpy(program(arrays)[0]), interpret(graph, [left, right])[0])
    assert same and not memory.overruns, (left.shape, left.strides, right.shape, right.strides)
    return program.plan


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_every_remainder_of_the_tile(dtype, orders):
    columns = itertools.cycle((2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 24, 25, 31, 32, 33, 48, 65, 80))
    for rows, depth, _ in itertools.product(range(2, 19), (2, 7), range(4)):
        check(numbers((rows, depth), dtype, orders[0]), numbers((depth, next(columns)), dtype, orders[1]))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        pytest.param(301, 67, 131, np.float32, id="blocks of rows, and a packed left operand"),
        pytest.param(131, 300, 70, np.float64, id="the same in float64"),
        pytest.param(97, 1031, 101, np.float32, id="blocks of depth"),
        pytest.param(200, 250, 1043, np.float32, id="blocks of columns"),
        pytest.param(200, 300, 2409, np.float32, id="spans of columns"),
        pytest.param(13, 520, 1300, np.float64, id="the same in float64, with few rows"),
        pytest.param(7, 129, 1024, np.float32, id="a right operand with far rows"),
    ],
)
def test_blocks(rows, depth, columns, dtype, orders, threads):
    check(numbers((rows, depth), dtype, orders[0]), numbers((depth, columns), dtype, orders[1]), threads=threads)


def test_a_deep_product_is_split_along_its_depth():
    plan = check(numbers((9, 6144), np.float32, "F"), numbers((6144, 19), np.float32))
    assert "sum" in plan.launches[-1].origin.name


@pytest.mark.parametrize("depth", [2053, 2049, 2050, 4100])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_depth_without_good_divisors_is_split_too(depth, batch):
    left, right = numbers((*batch, depth, 9), np.float32).swapaxes(-1, -2), numbers((*batch, depth, 19), np.float32)
    assert [launch.origin.name for launch in check(left, right, len(batch)).launches].count("matmul") == 2


def test_a_wide_product_is_cut_across_its_columns():
    plan = check(numbers((5, 200), np.float32), numbers((200, 1001), np.float32), threads=3)
    assert plan.bands[-1].column_tasks > 1


def test_a_large_product_is_cut_both_ways():
    (*_, band) = check(numbers((333, 1100), np.float32), numbers((1100, 500), np.float32), threads=8).bands
    assert band.column_tasks > 1 and band.grain < band.units


@pytest.mark.parametrize("threads", [1, 5])
def test_batches_and_several_axes_in_each_role(threads):
    left, right = numbers((3, 2, 11, 14, 37, 10), np.float32), numbers((3, 2, 37, 9, 5, 7), np.float32)
    check(left[:, :, :, 1:, :, 1:], right, 2, 2, threads)
    check(left[:, :, ::-1, :, :, :9], np.broadcast_to(right[:1], right.shape), 2, 2, threads)
    check(np.broadcast_to(left[:, :1, :, :, :, :9], (3, 2, 11, 14, 37, 9)), right[..., ::2], 2, 2, threads)
