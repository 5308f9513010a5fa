"""The radix sort against NumPy's stable sort, on rows long enough to reach every part of it."""

import numpy as np
import pytest
from core.ops.test_values import graph_of
from fuzz.tuning import guard_bytes, tuned

import anfold
from anfold._core.compiler.eager import run
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.dtypes import ALL, widened
from anfold._core.ops.primitives.reductions import Argsort
from anfold._core.runtime import memory
from anfold._core.runtime.arrays import as_numpy, share_numpy

LENGTH = 6007
RANKS = [(), (0, 1), (0, 5), (0, 700), (LENGTH // 2, 1), (40, 3), (LENGTH - 2, 2)]


def rows_of(dtype):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 256, LENGTH * dtype.itemsize, np.uint8)
    anything = bits % 2 > 0 if dtype.name == "bool" else bits.view(dtype.numpy)
    steps = np.arange(LENGTH)
    special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf] if dtype.is_floating_point else [0, 1, -1]
    others = [rng.standard_normal(LENGTH) * 9, steps, -steps, steps * 0, rng.choice(special, LENGTH)]
    clustered = 1 << rng.integers(0, 63, LENGTH)  # every level of buckets leaves most records together
    return np.stack([anything, *[row.astype(dtype.numpy) for row in (*others, clustered)]])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", sorted(ALL, key=str), ids=str)
def test_ranks(dtype, descending):
    op = Argsort(descending)
    with np.errstate(all="ignore"):
        rows = rows_of(dtype)
        (order,) = op.evaluate([rows.astype(widened(dtype).numpy)], ())
    for ranks in RANKS:
        first, count = ranks or (0, LENGTH)
        got = as_numpy(run(op, [share_numpy(rows)], ranks)[0])
        np.testing.assert_array_equal(got, order[:, first : first + count], err_msg=str(ranks))


@pytest.mark.parametrize(("descending", "threads"), [(False, 2), (True, 5)])
@pytest.mark.parametrize("dtype", sorted(ALL, key=str), ids=str)
def test_one_row_among_threads(dtype, descending, threads):
    op = Argsort(descending)
    with np.errstate(all="ignore"):
        rows = rows_of(dtype)
        (order,) = op.evaluate([rows.astype(widened(dtype).numpy)], ())
    with tuned(threads), guard_bytes():
        for length in (3, 300, LENGTH):
            arrays = [share_numpy(row[:length]) for row in rows]
            program = compile_graph(graph_of(op, [rows[0, :length]], ()), [arrays[0].meta])
            assert [band.threads for band in program.plan.bands][-1] > 1
            for array, wanted in zip(arrays, order):
                np.testing.assert_array_equal(as_numpy(program([array])[0]), wanted[wanted < length])
    assert not memory.overruns


def test_a_long_row_within_another_tensor(jit):
    x = anfold.randn(2, 70_000)
    for row in range(2):
        found = jit(lambda x, row=row: x[row, 5:].argsort() + 1)(x)
        np.testing.assert_array_equal(found.numpy(), np.argsort(x[row, 5:].tolist(), kind="stable") + 1)


@pytest.mark.parametrize(("dtype", "least"), [(np.int8, -128), (np.int64, -(2**63)), (np.int64, 2**63 - 256)])
@pytest.mark.parametrize("shape", [(4, 5), (40, 50)], ids=["sorted", "counted"])
def test_unique_integers(shape, dtype, least):
    x = (np.random.default_rng(0).integers(0, 86, shape) * 3 + least).astype(dtype)
    got = anfold.tensor(x).unique(return_inverse=True, return_counts=True)
    for ours, theirs in zip(got, np.unique(x, return_inverse=True, return_counts=True), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
