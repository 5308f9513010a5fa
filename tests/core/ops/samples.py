"""One table of samples drives every test of every op."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import ALL, FLOATS, NUMBERS, bool_, float32, float64, int64
from anfold._core.ir.emitter import named
from anfold._core.ir.graph import build_graph
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType
from anfold._core.ops.composites.convolution import Sliding
from anfold._core.ops.primitives.control import Foreign, Host


class Sample(NamedTuple):
    """An operand is a shape, to be filled with numbers of the dtype under test from `domain`, or else a fixed array."""

    op: Op
    operands: tuple
    sizes: tuple = ()
    dtypes: frozenset = FLOATS
    domain: tuple = (-2, 2)
    derivatives: int = 2  # how many orders finite differences can confirm
    constants: tuple = ()  # results that the gradient rule holds constant

    def arrays(self, dtype, seed=0):
        rng = np.random.default_rng(seed)

        def filled(shape):
            if dtype.is_floating_point:
                return np.asarray(rng.uniform(*self.domain, shape)).astype(dtype.numpy)
            return np.asarray(rng.integers(0, 2, shape) if dtype is bool_ else rng.integers(-9, 10, shape)).astype(
                dtype.numpy
            )

        return [filled(each) if isinstance(each, tuple) else each for each in self.operands]


def type_of(array):
    return TensorType(dtypes.BY_NUMPY[array.dtype], array.shape)


def graph_of(op, arrays, sizes=()):
    return build_graph(lambda emit, *terms: emit.apply(op, terms, sizes), tuple(map(type_of, arrays)))


class Reversed(Host):
    """Stands for the ops that run in Python."""

    name = "reversed_on_host"

    def infer(self, inputs, sizes):
        return inputs

    def evaluate(self, inputs, sizes):
        return [x[::-1] for x in inputs]

    def bind(self, types):
        def run(inputs, outputs):
            for type, x, out in zip(types, inputs, outputs):
                out[:] = np.frombuffer(x, type.dtype.numpy).reshape(type.shape)[::-1].tobytes()

        return run


def elements_at(address, type, layout):
    """A NumPy view of the memory at an address."""
    size = type.dtype.itemsize
    memory = (ctypes.c_char * (layout.span()[1] * size)).from_address(address)
    return np.ndarray(type.shape, type.dtype.numpy, memory, strides=[stride * size for stride in layout.strides])


class NumpyWork(Foreign):
    """Stands for another library's work. `rule` gives the types of the results of `function`."""

    function: Callable
    rule: Callable

    def infer(self, inputs, sizes):
        vars(self)["results"] = len(results := self.rule(inputs))
        return results

    def bind_at(self, types, layouts):
        count = len(types) - self.results
        vars(self)["layouts"], places = layouts[:count], [*zip(types, layouts)]

        def run(addresses):
            arrays = [elements_at(address, *place) for address, place in zip(addresses, places, strict=True)]
            for out, result in zip(arrays[count:], self.function(*arrays[:count]), strict=True):
                out[...] = result

        return run


def _index(bound, *shape):
    return np.random.default_rng(1).integers(0, bound, shape)


def _elementwise(names, arity, **options):
    for op in map(named, names.split()):
        yield Sample(op, ((3, 19), (19,))[:arity], dtypes=op.dtypes, **options)


def _cond(taken):
    types = (TensorType(float64, (3, 19)), TensorType(float64, (19, 3)))
    first = build_graph(lambda emit, x, y: [(x @ y).exp() @ x, x], types)
    second = build_graph(lambda emit, x, y: [x * x.call("sin"), y.transpose()], types)
    return Sample(
        named("cond", first, second), (np.array(taken), (3, 19), (19, 3)), dtypes={float64}, domain=(-0.5, 0.5)
    )


CUBE, MASK = (3, 5, 19), _index(2, 3, 19).astype(bool)
SLICE, WINDOWS = named("slice", (0, 1, 2), (0,)), named("windows", (1, 2))
SLICE_SIZES, WINDOW_SIZES = (1, 1, 1, 1, 2, 2, 2, 17, 1), (2, 2, 1, 3, 2, 2)
FEW = frozenset({float32, float64, dtypes.bfloat16, dtypes.int8})  # one of each width, where an op only moves bits

PRIMITIVES = [
    *_elementwise("copy recomputed neg abs sign floor ceil trunc round relu bitwise_not", 1),
    *_elementwise("exp exp2 expm1 sin cos atan sinh cosh tanh sigmoid erf erfc", 1),
    *_elementwise("sqrt log log1p", 1, domain=(0.2, 3)),
    *_elementwise("tan asin acos", 1, domain=(-0.9, 0.9)),
    *_elementwise("lgamma", 1, domain=(2.5, 6), derivatives=0),
    *_elementwise("add sub mul copysign maximum minimum atan2 layout_like wait eq ne lt le", 2),
    *_elementwise("div fmod pow", 2, domain=(0.3, 2)),
    *_elementwise("quotient bitwise_and bitwise_or bitwise_xor shift_left shift_right philox", 2),
    *[
        Sample(named("cast", to), ((3, 19),), dtypes=ALL, derivatives=2 * (to is float64))
        for to in sorted(ALL, key=str)
    ],
    Sample(named("where"), (MASK, (3, 19), (3, 1)), dtypes=ALL),
    Sample(named("require", ValueError, "sample", "never"), ((3, 19), np.ones(19, bool)), dtypes=FEW),
    Sample(named("constant", float32, dtypes.encode(-0.0, float32)), (), dtypes={float32}, derivatives=0),
    *[Sample(named("iota"), (), (length,), {int64}) for length in (0, 1, 37)],
    Sample(named("reshape"), (CUBE,), (15, 19), FEW),
    Sample(named("permute", (2, 0, 1)), (CUBE,), dtypes=FEW),
    Sample(named("broadcast"), ((5, 1),), CUBE, FEW),
    Sample(SLICE, (CUBE,), SLICE_SIZES, FEW),
    Sample(named("flip", (0, 2)), (CUBE,), dtypes=FEW),
    Sample(WINDOWS, (CUBE,), WINDOW_SIZES, FEW),
    Sample(named("diagonal", 2, 1), (CUBE,), (2, 1, 4), FEW),
    *[Sample(named(name), (CUBE,), dtypes=FEW) for name in ("dense", "dense_rows")],
    Sample(named("concat", 1), ((3, 19), (3, 0), (3, 2)), dtypes=FEW),
    Sample(named("concat", 0, True), ((3, 19), (1, 19)), dtypes=FEW),
    *[
        Sample(named(name, (2,), False), (CUBE,), dtypes=ALL, domain=(0.5, 1.5))
        for name in ("sum", "prod", "amax", "amin")
    ],
    *[Sample(named(name, (0, 1), True), (CUBE,), dtypes=FEW, domain=(0.5, 1.5)) for name in ("sum", "prod", "amax")],
    Sample(named("sum", (0, 2), False), (CUBE,), dtypes=FEW),
    *[Sample(named(name, (1,), False), (shape,)) for name in ("sum", "prod") for shape in ((3, 0), (0, 3), (3, 1))],
    *[
        Sample(named(name, axis), ((4, 11),), dtypes=NUMBERS if axis else FEW)
        for name in ("cumsum", "cumprod")
        for axis in (0, 1)
    ],
    Sample(named("running_max", 1), (CUBE,), dtypes=FEW, derivatives=0),
    *[Sample(named("argsort", down), (CUBE,), dtypes=ALL) for down in (False, True)],
    Sample(named("argsort", True), ((3, 70),), sizes=(2, 5), dtypes=ALL),
    *[Sample(named("argsort", False), (shape,), dtypes={float32}) for shape in ((3, 0), (3, 1))],
    Sample(named("gather", 1, False), (CUBE, _index(5, 2, 4)), dtypes=FEW),
    Sample(named("gather", 2, True), (CUBE, _index(19, 3, 5, 21)), dtypes=FEW),
    Sample(named("gather", 0, False), ((5,), _index(5)), dtypes={float64}),
    Sample(named("gather", 0, False), ((5, 3), _index(5, 0)), dtypes={float64}),
    *[
        Sample(named("scatter", 1, False, how), (CUBE, (3, 8, 19), _index(5, 8)), dtypes=FEW, domain=(0.5, 1.5))
        for how in ("add", "mul", "max", "min")
    ],
    Sample(named("scatter", 1, True, "add"), ((3, 5), (3, 19), _index(5, 3, 19)), dtypes=ALL),
    Sample(named("scatter", 0, True, "add"), ((3, 19), (4, 19), _index(3, 4, 19)), dtypes=FEW),
    Sample(named("scatter", 0, False, ""), ((5, 19), (3, 19), np.array([4, 0, 2])), dtypes=FEW),
    Sample(named("scatter", 0, False, "add"), ((5, 3), (0, 3), _index(5, 0)), dtypes={float64}),
    Sample(named("update", SLICE, ""), (CUBE, (2, 17)), SLICE_SIZES, FEW),
    Sample(named("update", WINDOWS, "add"), (CUBE, (3, 2, 8, 2, 3)), WINDOW_SIZES, FEW),
    Sample(named("matmul", 0, 1), ((7, 5), (5, 19)), dtypes=NUMBERS),
    Sample(named("matmul", 1, 2), ((2, 3, 2, 4, 5), (2, 4, 5, 3, 3))),
    Sample(named("wide_contract", 1, 1), ((2, 9, 11), (2, 11, 10))),
    *[
        Sample(named("matmul", 0, 1), pair, dtypes={float64})
        for pair in (((5,), (5,)), ((3, 0), (0, 2)), ((0, 3), (3, 2)))
    ],
    Sample(named("matmul", 0, 0), ((3,), (19,)), dtypes={float64}),
    _cond(True),
    _cond(False),
    Sample(Reversed(), ((3, 19), (4,)), dtypes={float32, int64}, derivatives=0),
]

IMAGE, SLIDING, EPS = (2, 4, 7, 6), Sliding((2, 1), ((1, 1), (0, 1)), (1, 2)), np.array(0.1)
TOKENS, STATE, WIDE = (2, 5, 3), np.array([7, 11]), frozenset({float32, float64})

COMPOSITES = [
    sample._replace(dtypes=sample.dtypes & WIDE or sample.dtypes)
    for sample in [
        *[Sample(op, ((3, 19),)) for op in (named("gelu", False), named("gelu", True), named("silu"))],
        *[Sample(named(name, 1), (CUBE,)) for name in ("softmax", "log_softmax")],
        Sample(named("cross_entropy", 2), ((6, 19), _index(4, 6)), constants=(1, 2)),
        Sample(named("mean", (0, 2), False), (CUBE,)),
        Sample(named("sum_to"), (CUBE,), (5, 1)),
        Sample(named("arg_extreme", 1, False, True), (CUBE,)),
        Sample(named("fill"), ((19,),), (3, 19)),
        Sample(named("split", 2), (CUBE,), (4, 0, 15)),
        Sample(named("unbind", 0, 3), (CUBE,)),
        Sample(named("stack", 1), ((3, 19), (3, 19))),
        Sample(named("after"), ((3, 19), (2,))),
        Sample(named("stop_gradient"), ((3, 19),), derivatives=0),
        Sample(named("check_index", "sample", True), (_index(9, 19) - 4,), (5,), {int64}),
        Sample(named("linear"), (TOKENS, (7, 3), (7,))),
        Sample(named("moments", (0, 2)), (CUBE,)),
        Sample(named("layer_norm", (2,)), (CUBE, (19,), (19,), EPS)),
        Sample(named("batch_norm", (0, 2)), (CUBE, (5, 1), (5, 1), EPS)),
        Sample(named("group_norm", (2, 3)), (IMAGE, (4, 7, 1), (4, 7, 1), EPS)),
        Sample(named("standardize"), ((3, 19), (19,), (19,), EPS, (19,), (19,)), domain=(0.5, 2)),
        *[Sample(named("convolution", SLIDING, groups), (IMAGE, (4, 4 // groups, 3, 2), (4,))) for groups in (1, 2, 4)],
        Sample(named("convolution_input", SLIDING, 1), ((2, 3, 4, 5), (3, 4, 3, 2)), (7, 6)),
        Sample(named("convolution_weight", SLIDING, 1), (IMAGE, (2, 3, 4, 5)), (3, 2)),
        *[Sample(named(name, (3, 2), SLIDING), (IMAGE,)) for name in ("sum_pool", "max_pool")],
        Sample(named("attention", True), (TOKENS, TOKENS, TOKENS, np.array(0.5)), dtypes={float64}, constants=(1, 2)),
        Sample(
            named("attention", False),
            (TOKENS, TOKENS, TOKENS, np.array(0.5), (5, 5)),
            dtypes={float64},
            constants=(1, 2),
        ),
        Sample(named("recurrence", named("elman_step", False), 1, 1, False), ((2, 3), (4, 2, 3), (3, 3))),
        Sample(
            named("recurrence", named("lstm_step", False), 2, 1, True),
            ((2, 3), (2, 3), (3, 2, 12), (12, 3), (12,)),
            dtypes={float64},
        ),
        *[Sample(named(name, float32), (STATE,), (3, 19), {float32}, derivatives=0) for name in ("uniform", "normal")],
        Sample(named("random_bits", int64), (STATE,), (3, 19), {int64}),
    ]
]

SAMPLES = PRIMITIVES + COMPOSITES


def label(sample):
    return sample.op.name
