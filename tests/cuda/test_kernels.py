"""Graphs give on the GPU what they give on the CPU, or in NumPy. Many share a program, since compiling is slow."""

import itertools
import math

import numpy as np
import pytest
from core.ops.samples import SAMPLES, type_of

import anfold
from anfold._core.backends.cuda import blas, machine_code
from anfold._core.backends.cuda.passes import order_scatters
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import ALL, FLOATS, INTEGERS, bfloat16, float16, float32, float64
from anfold._core.ir.emitter import named
from anfold._core.ir.graph import build_graph
from anfold._core.loops.kernels import Nest, stages
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.primitives.control import Host
from anfold._core.passes.graph.expand import expand
from anfold._core.runtime.arrays import as_numpy, copy_from_numpy, moved
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.support.settings import GpuFlags, settings

pytestmark = pytest.mark.usefixtures("gpu")
TOLERANCE = {float16: 2e-3, bfloat16: 1.6e-2, float32: 2e-5, float64: 1e-12}


def normal(*shape, dtype=float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype.numpy)


def on_cpu(graph, arrays):
    inputs, graph = [copy_from_numpy(array) for array in arrays], expand(graph)
    return map(as_numpy, compile_graph(graph, [array.meta for array in inputs])(inputs))


def agree(cases, oracle=interpret):
    """Each case is a name, a function of an emitter and terms, and arrays. Gives the GPU's program."""
    arrays, names = [array for _, _, operands in cases for array in operands], []

    def everything(emit, *terms):
        rest = iter(terms)
        for name, function, operands in cases:
            for result in function(emit, *itertools.islice(rest, len(operands))):
                names.append(name)
                yield emit(named("transfer", CUDA, CPU), result)

    graph = build_graph(everything, tuple(map(type_of, arrays)))
    inputs = [moved(copy_from_numpy(array), CUDA) for array in arrays]
    program = compile_graph(graph, [array.meta for array in inputs])
    for name, got, wanted in zip(names, program(inputs), oracle(graph, arrays), strict=True):
        assert got.meta.device is CUDA and got.type == type_of(wanted)
        found, dtype = as_numpy(moved(got, CPU)), got.type.dtype
        if dtype.is_floating_point:
            found, wanted, bound = found.astype(np.float64), wanted.astype(np.float64), TOLERANCE[dtype]
            np.testing.assert_allclose(found, wanted, rtol=bound, atol=bound, err_msg=name)
            assert (np.signbit(found) == np.signbit(wanted))[(wanted == 0) & (found == 0)].all(), name
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=name)
    return program


def case(op, *arrays, sizes=()):
    return f"{op} of {[str(type_of(array)) for array in arrays]}", lambda emit, *x: emit.apply(op, x, sizes), arrays


@pytest.mark.parametrize("dtype", sorted(ALL, key=str), ids=str)
def test_every_op(dtype):
    chosen = [sample for sample in SAMPLES if dtype in sample.dtypes and not isinstance(sample.op, Host)]
    agree([case(sample.op, *sample.arrays(dtype), sizes=sample.sizes) for sample in chosen])


@pytest.mark.parametrize("dtype", [float32, bfloat16, float16, dtypes.int64, dtypes.int8, dtypes.uint8], ids=str)
def test_extreme_values(dtype):
    low, high = dtypes.extremes(dtype)
    numbers = [low, high, 0, 1, -1, 7, 64, 100] + [-0.0, math.nan, 2.5, 6e-8] * dtype.is_floating_point
    x = np.frombuffer(b"".join(dtypes.encode(number, dtype) for number in numbers), dtype.numpy)
    binary = "add sub mul fmod lt eq " + ("div pow copysign" if dtype in FLOATS else "quotient shift_left shift_right")
    unary = "neg abs " + ("round exp sigmoid tanh" if dtype in FLOATS else "bitwise_not")

    def together(emit, x):
        pairs = [x.unsqueeze(1).call(name, x) for name in binary.split()]
        return [*pairs, x.call("maximum", 1), x.lift(1).call("minimum", x), *map(x.call, unary.split())]

    casts = ("casts", lambda emit, x: [x.cast(target) for target in sorted(ALL, key=str)], [x])
    orders = [case(named("argsort", down), np.tile(x, 3)) for down in (False, True)]
    agree([("arithmetic", together, [x]), casts, *orders, case(named("amax", (0,), False), x)], oracle=on_cpu)


def test_every_way_to_share_a_reduction():
    rows = [(300, 12), (11, 20), (11, 67), (3, 512), (3, 1031), (2, 768), (2, 4096), (1, 40_000), (1, 300_007)]
    columns = [(5, 37), (70, 37), (18, 4100), (3, 50, 16), (2000, 3), (2, 9000, 8), (128, 20, 128)]
    program = agree(
        [
            *[case(named("sum", (1,), False), np.abs(normal(*shape))) for shape in rows],
            *[case(named("sum", (len(shape) - 2,), False), np.abs(normal(*shape))) for shape in columns],
            *[
                case(named("softmax", axis), normal(40, 264, dtype=kind))
                for axis in (0, 1)
                for kind in (float32, bfloat16)
            ],
            case(named("moments", (0, 2)), normal(6, 5, 24) + 100),
            case(named("arg_extreme", 1, False, True), normal(3, 700).round()),
            case(named("amin", (1,), False), normal(3, 700) > -2.8),
            case(named("cumsum", 0), normal(40, 4096)),
            case(named("argsort", True), normal(2, 777).round(1)),
        ]
    )
    source = "".join(map(program.source_of, program.plan.launches))
    for form in ("<4, 1,", "<192, 1,", "<1024, 1,", "<8, 32,", "<128, 8,", "WIDTH = 8", "WIDTH = 4", "double t"):
        assert form in source


def nests_of(program):
    return [launch for launch in program.plan.launches if isinstance(launch.kernel, Nest)]


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(547, 768, bfloat16), (4099, 67, float32), (1400, 192, float32)]
)
def test_sums_down_the_columns_join_the_kernel_that_reduces_the_rows(rows, columns, dtype):
    def backward(emit, x, dy):
        terms = x.widen() * dy.widen()
        dx = (dy.widen() - x.widen() * terms.mean([1], keep=True)).cast(dtype)
        return dx, terms.mean([0]), dy.reduce("amax", [0])

    program = agree(
        [("norm", backward, [normal(rows, columns, dtype=dtype), normal(1, rows, columns, dtype=dtype)[0]])]
    )
    assert [launch.shape for launch in nests_of(program) if math.prod(launch.shape) >= rows * columns] == [
        (rows, columns)
    ]


@pytest.mark.parametrize("shape", [(563, 1100), (90_001, 3), (41, 101, 64)])
def test_sums_down_the_columns_join_a_pointwise_kernel(shape):
    def biased(emit, x, scale):
        y = x.exp() * scale
        return y, y.mean(range(len(shape) - 1)), (x > 0).cast(dtypes.int64).sum(range(len(shape) - 1))

    program = agree([("bias", biased, [normal(*shape), normal(*shape[:1], *[1] * len(shape[1:]))])])
    assert sum(math.prod(launch.shape) == math.prod(shape) for launch in nests_of(program)) == 1


@pytest.mark.parametrize(("classes", "pitch"), [(20_003, 20_008), (9000, 9000), (70_001, 70_008), (9001, 9001)])
def test_cross_entropy_reads_half_precision_scores_once(classes, pitch):
    def loss(emit, x, target):
        scores = x.widen().slice(1, 0, classes)
        each, top, excess = emit.apply(named("cross_entropy", -100), [scores, target])
        return each, (scores - top - excess).cast(bfloat16)

    program = agree([("loss", loss, [normal(3, pitch, dtype=bfloat16), np.array([5, -100, classes - 1])])])
    (launch,) = [launch for launch in nests_of(program) if math.prod(launch.shape) > 3]
    assert all(o.allocation.dtype is bfloat16 for o in launch.operands if o.allocation.size > 3)
    assert ("WIDTH = 8" in program.source_of(launch)) == (pitch % 8 == 0)


@pytest.mark.parametrize("rotation", ["slices", "chunks"])
def test_a_rotary_embedding_and_its_gradient_are_one_kernel_each(rotation):
    def step(x, cos, sin, dy):
        x = x.detach().requires_grad_()
        q = x.transpose(0, 1)
        first, second = q.chunk(2, -1) if rotation == "chunks" else (q[..., :8], q[..., 8:])
        y = (q * cos + anfold.cat((-second, first), -1) * sin).bfloat16()
        return y.detach(), *anfold.autograd.grad(y, x, dy.transpose(0, 1))

    x, dy, cos, sin = (*anfold.randn(2, 5, 3, 16).bfloat16(), *anfold.randn(2, 5, 16))
    compiled = anfold.jit(step)
    wanted, found = compiled(x, cos, sin, dy), compiled(*[each.cuda() for each in (x, cos, sin, dy)])
    assert all(got.cpu().equal(expected) for got, expected in zip(found, wanted))
    assert len(anfold.explain(compiled).kernels) <= 2


def test_an_activation_is_computed_again_for_its_gradient():
    def step(x, weight):
        weight = weight.detach().requires_grad_()
        h = x @ weight
        y = 0.5 * h * (1 + anfold.tanh(0.8 * (h + 0.04 * h**3)))
        return anfold.autograd.grad((y @ weight).square().sum(), weight)[0]

    operands, compiled = anfold.randn(2, 8, 8) / 2, anfold.jit(step)
    anfold.testing.assert_close(compiled(*operands.cuda()).cpu(), step(*operands), rtol=1e-4, atol=1e-4)
    assert sum("tanh" in kernel.ops for kernel in anfold.explain(compiled).kernels) == 2


@pytest.mark.parametrize("dtype", [anfold.bfloat16, anfold.float16], ids=str)
def test_max_pooling_pads_its_operand_in_half_precision(dtype):
    def pool(x):
        return anfold.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)

    x, compiled = anfold.randn(2, 8, 15, 15).to(dtype), anfold.jit(pool)
    x[0, 0], x[0, 1, 0, 0] = -math.inf, math.nan
    values, places = pool(x.float())
    for found in (compiled(x), compiled(x.cuda())):
        anfold.testing.assert_close(
            [y.cpu() for y in found], [values.to(dtype), places], rtol=0, atol=0, equal_nan=True
        )
    assert not any("(float*)" in kernel.source for kernel in anfold.explain(compiled).kernels)


def test_moments_of_parts_take_one_pass():
    x = normal(8, 512, 64) + 10_000
    x[0, :, 0], x[1, 0, 1], x[2, 7, 2] = 3.1, math.inf, -math.inf
    program = agree([case(named("moments", (1,)), x)], oracle=on_cpu)
    assert max(max(stages(launch.kernel)) for launch in nests_of(program)) == 1


def test_vector_accesses_only_where_aligned():
    def slices(emit, x):
        return [x.slice(1, start, 8, step).exp() for start in (0, 1, 4, 8) for step in (1, 2)] + [
            emit(named("flip", (1,)), x).exp()
        ]

    kinds = (float64, float32, float16)
    agree([(f"{dtype} {width}", slices, [normal(3, width, dtype=dtype)]) for dtype in kinds for width in (24, 26)])


@pytest.mark.parametrize("deterministic", [False, True])
def test_scatter_add_is_atomic_unless_deterministic(deterministic):
    settings.gpu = GpuFlags(deterministic=deterministic)
    index, op = np.random.default_rng(0).integers(0, 5, 90), named("scatter", 0, False, "add")
    shapes = [(dtype, width) for dtype in (float32, float64, dtypes.int64, dtypes.int32) for width in (16, 7)]
    cases = [case(op, normal(5, width, dtype=dtype), normal(90, width, dtype=dtype), index) for dtype, width in shapes]
    program = agree(cases)
    assert sum("add_atomically" in program.source_of(each) for each in program.plan.launches) == 8 * (not deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_scatter_with_another_output(deterministic):
    def messages(emit, base, u, index):
        return emit(named("scatter", 0, False, "add"), base * 2, m := u.exp(), index), m

    settings.gpu = GpuFlags(deterministic=deterministic)
    index = np.random.default_rng(0).integers(0, 5, 90)
    program = agree([(f"{n} wide", messages, [normal(5, n), normal(90, n), index]) for n in (16, 7)])
    sources = [program.source_of(each) for each in program.plan.launches if "exp" in each.origin.ops]
    assert [source.count("add_atomically") for source in sources] == [not deterministic] * 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_scatters_in_the_order_of_their_targets(monkeypatch, deterministic):
    def layers(emit, h, weight, source, target):
        for _ in range(2):
            messages = emit(named("gather", 0, False), h, source) * weight
            h = emit(named("scatter", 0, False, "add"), h, messages, target) / 64
        return [h]

    monkeypatch.setattr(order_scatters, "LEAST_ELEMENTS", 0)
    settings.gpu = GpuFlags(deterministic=deterministic)
    source, target = (np.random.default_rng(0).random((2, 333)) ** 3 * 37).astype(np.int64)
    program = agree([(str(n), layers, [normal(37, n), normal(333, 1), source, target]) for n in (64, 67)])
    assert sum(launch.origin.name == "order" for launch in program.plan.launches) == 2
    assert sum(launch.kernel.reordered for launch in nests_of(program)) == 4


@pytest.mark.parametrize("combine", ["", "add", "max"])
def test_an_ordered_scatter_has_the_bits_of_a_serial_one(monkeypatch, combine):
    settings.gpu = GpuFlags(deterministic=True)
    index, found = np.random.default_rng(0).integers(0, 9, (3, 100)), []
    for least in (128, math.inf):
        monkeypatch.setattr(order_scatters, "LEAST_SERIAL_STEPS", least)
        for shape, axis in (((9,), 0), ((9, 12), 0), ((2, 9, 200), 1)):
            arrays = [normal(*shape), normal(*shape[:axis], 3, 100, *shape[axis + 1 :]), index]
            program = agree([case(named("scatter", axis, False, combine), *arrays)])
            assert any(launch.kernel.reordered for launch in nests_of(program)) == (least == 128)
            found.append(as_numpy(moved(program([moved(copy_from_numpy(x), CUDA) for x in arrays])[0], CPU)).tobytes())
    assert found[:3] == found[3:]


def products(dtypes):
    def multiply(emit, a, b):
        stacked, turned = a.unsqueeze(0).broadcast((2, 20, 35)), b.transpose()
        return [
            a @ turned,
            a.transpose() @ a.slice(1, 3, 17),
            a.slice(1, 0, 17, 2) @ emit(named("flip", (0,)), turned.slice(0, 2, 17)),
            stacked @ b.reshape((2, 9, 35)).transpose(),
            a.slice(0, 1, 1) @ turned,
            a.slice(1, 1, 1) @ turned.slice(0, 2, 1),
            a @ emit.full(turned.type, 2),
        ]

    return [
        (dtype.name, multiply, [(normal(rows, 35) * 2).astype(dtype.numpy) for rows in (20, 18)]) for dtype in dtypes
    ]


def test_products_at_any_strides():
    agree(products(sorted(FLOATS | INTEGERS - {dtypes.int16}, key=str)))


def test_products_that_the_library_refuses(simulator, monkeypatch):
    monkeypatch.setattr(simulator.blas, "refuses", ("DEFAULT", "BIAS"))
    monkeypatch.setattr(blas, "plan_product", blas.plan_product.__wrapped__)
    agree(products(sorted(FLOATS, key=str)))
    assert not simulator.blas.computed


@pytest.mark.parametrize("refused", [(), ("BIAS",)], ids=["epilogue", "refused"])
def test_biases(simulator, monkeypatch, refused):
    def layers(emit, x, weight, bias):
        biases = [
            bias.slice(0, 0, 5),
            bias.slice(0, 1, 5),
            bias.slice(0, 0, 5, 2),
            emit.full(bias.type, 2).slice(0, 0, 5),
        ]
        return [emit(named("linear"), x, weight, each) for each in biases]

    monkeypatch.setattr(simulator.blas, "refuses", refused)
    monkeypatch.setattr(blas, "plan_product", blas.plan_product.__wrapped__)
    shapes = [(2, 3, 7), (5, 7), (10,)]
    agree([(str(kind), layers, [normal(*shape, dtype=kind) for shape in shapes]) for kind in (float32, bfloat16)])
    assert simulator.blas.computed == ["COMPUTE_32F" + " BIAS" * (not refused)] * 8


@pytest.mark.parametrize("architecture", [75, 80, 100, 120])
def test_other_architectures_compile(architecture):
    scatter = case(named("scatter", 0, False, "add"), normal(5, 16), normal(3, 16), np.arange(3))
    program = agree([scatter, *[case(named("softmax", 1), normal(2, 40, dtype=half)) for half in (float16, bfloat16)]])
    texts = list(map(program.source_of, program.plan.launches))
    assert machine_code.compile_unit(machine_code.unit_of(texts), architecture)
