"""The kernel for copies that change the order in memory, and where it is chosen."""

import numpy as np
import pytest
from core.ops.samples import graph_of
from fuzz.tuning import guard_bytes, tuned

from anfold._core.backends.cpu.kernels import Transpose
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.emitter import named
from anfold._core.runtime import memory
from anfold._core.runtime.arrays import as_numpy, share_numpy


def run(op, *operands, threads=1):
    """The result, and whether it took a transposition."""
    arrays = list(map(share_numpy, operands))
    with tuned(threads), guard_bytes():
        program = compile_graph(graph_of(op, operands), [array.meta for array in arrays])
        result = as_numpy(program(arrays)[0]).copy()
    assert not memory.overruns
    return result, any(isinstance(launch.kernel, Transpose) for launch in program.plan.launches)


def numbers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(-30_000, 30_000, shape).astype(dtype)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.int64])
def test_remainders_of_tiles_and_blocks(dtype, threads):
    views = [numbers(*shape, dtype=dtype).T for shape in ((32, 8), (33, 9), (47, 65), (1025, 13), (70, 131))]
    views.append(numbers(3, 5, 40, 67, dtype=dtype)[::-1, 1:, :, 2:].transpose(0, 3, 2, 1))
    views.append(numbers(11, 35, 9, dtype=dtype).transpose(0, 2, 1))
    for x in views:
        found, transposed = run(named("dense"), x, threads=threads)
        assert transposed and np.array_equal(found, x), x.shape


def test_an_operand_in_another_order():
    x, y = numbers(70, 40), numbers(40, 70).T
    found, transposed = run(named("sub"), x, y)
    assert transposed and np.array_equal(found, x - y)


def test_what_is_left_to_a_loop():
    x = numbers(70, 40)
    assert not run(named("sub"), x, numbers(70, 1))[1]
    assert not run(named("sub"), x.T, x.T)[1]
    assert not run(named("dense"), numbers(2, 500).T)[1]
    assert not run(named("dense"), x.astype(np.uint8).T)[1]
