"""Every op gives what its NumPy reference gives, eagerly and compiled."""

import itertools

import numpy as np
import pytest
from core.ops.samples import PRIMITIVES, SAMPLES, graph_of, label

import anfold
from anfold._core.compiler.eager import run
from anfold._core.ir.dtypes import BY_NUMPY, FLOATS, bool_, extremes, float32
from anfold._core.ir.op import REGISTRY
from anfold._core.ops.composite import Composite
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.lowered.physical import Looped, Physical
from anfold._core.ops.lowered.totals import Accumulate
from anfold._core.ops.primitives.arithmetic import Copy
from anfold._core.ops.primitives.control import Host
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.reductions import Argsort, Reduction, Scan
from anfold._core.ops.primitives.sources import Size
from anfold._core.runtime.arrays import as_numpy, copy_from_numpy, share_numpy
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor

TOLERANCE = {"float64": 1e-13, "float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}  # relative
ELEMENTWISE = [sample for sample in PRIMITIVES if isinstance(sample.op, Elementwise) and not sample.op.has_effect]


def compiled(op, arrays, sizes):
    @anfold.jit
    def function(*operands):
        return [apply(Copy(), x) for x in apply_all(op, *[apply(Copy(), x) for x in operands], sizes=sizes)]

    return [x._read() for x in function(*[Tensor._wrap(copy_from_numpy(array)) for array in arrays])]


def check(sample, arrays):
    op, sizes = sample.op, sample.sizes
    expected = interpret(graph_of(op, arrays, sizes), arrays)
    before = [array.tobytes() for array in arrays]
    for results in (run(op, [share_numpy(array) for array in arrays], sizes), compiled(op, arrays, sizes)):
        for result, wanted in zip(map(as_numpy, results), expected, strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            compare(op, result, wanted, str([array.dtype.name for array in arrays]))
    assert [array.tobytes() for array in arrays] == before


def compare(op, got, wanted, note):
    dtype = BY_NUMPY[wanted.dtype]
    if dtype not in FLOATS:
        np.testing.assert_array_equal(got, wanted, note)
        return
    got, wanted, tolerance = got.astype(np.float64), wanted.astype(np.float64), TOLERANCE[dtype.name]
    if isinstance(op, Elementwise):
        np.testing.assert_allclose(got, wanted, tolerance, 1e-38 * (dtype is float32), err_msg=note)
        signed = ~np.isnan(wanted) & (op.name not in ("maximum", "minimum"))  # of two zeros, either is the greater
        np.testing.assert_array_equal(np.signbit(got)[signed], np.signbit(wanted)[signed], note)
    else:  # a sum's rounding errors go with the size of its terms
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, 0, 2 * tolerance * size, err_msg=note)


def special_values(dtype):
    if dtype in FLOATS:
        sizes = (0.0, 1e-42, 1e-7, 0.5, 1, 1.5, 2, 2.5, 3, 30, 200, 6e4, 3e9, 1e30, np.inf)
        with np.errstate(over="ignore"):
            return np.array([np.nan, *sizes, *[-float(size) for size in sizes]]).astype(dtype.numpy)
    lowest, highest = extremes(dtype)
    return np.array([0, 1] if dtype is bool_ else [0, 1, -1, 2, 7, -7, 8, 63, 64, lowest, highest]).astype(dtype.numpy)


def one_dtype(sample):
    return float32 if float32 in sample.dtypes else max(sample.dtypes, key=str)


def test_every_primitive_has_a_sample():
    """Passes make the physical ops, binding replaces `Size`, and those for the host are tested with their callers."""
    elsewhere = Composite | Physical | Accumulate | Looped | Size | Host
    primitives = {op for op in REGISTRY.values() if op.__module__.startswith("anfold.")}
    leaves = {op for op in primitives if not op.__subclasses__() and not issubclass(op, elsewhere)}
    assert len(leaves) > 60
    assert not {op.name for op in leaves} - {sample.op.name for sample in PRIMITIVES}


@pytest.mark.parametrize("sample", SAMPLES, ids=label)
def test_each_dtype(sample):
    for dtype in sample.dtypes:
        check(sample, sample.arrays(dtype))


def spaced_and_reversed(x):
    return np.repeat(x[..., ::-1], 2, -1)[..., ::-2] if x.ndim else x


def repeated(x):
    return np.broadcast_to(x[..., :1], x.shape) if x.ndim and x.dtype.kind != "i" else x


@pytest.mark.parametrize("sample", SAMPLES, ids=label)
def test_strided_operands(sample):
    arrays = sample.arrays(one_dtype(sample))
    mixed = [arrange(x) for arrange, x in zip(itertools.cycle((lambda x: x.copy("F"), spaced_and_reversed)), arrays)]
    for operands in (mixed, [*map(spaced_and_reversed, arrays[:1]), *map(repeated, arrays[1:])]):
        check(sample, operands)


@pytest.mark.parametrize("sample", ELEMENTWISE, ids=label)
def test_elementwise_without_elements_or_axes(sample):
    arrays = sample.arrays(one_dtype(sample))
    check(sample, [x[..., :0] for x in arrays])
    check(sample, [x.ravel()[:1].reshape(()) for x in arrays])


@pytest.mark.parametrize("sample", [sample for sample in ELEMENTWISE if sample.op.name != "where"], ids=label)
def test_elementwise_on_every_pair_of_special_values(sample):
    for dtype in sample.dtypes:
        values = special_values(dtype)
        columns = np.repeat(values[:, None], len(values), 1)
        check(sample, [columns, values][: len(sample.operands)])


@pytest.mark.parametrize("sample", [s for s in PRIMITIVES if isinstance(s.op, Reduction | Scan | Argsort)], ids=label)
def test_nan_and_infinity_in_each_lane(sample):
    for special in (np.nan, np.inf, -np.inf):
        (x,) = sample.arrays(float32)
        x.flat[::23] = special
        check(sample, [x])
