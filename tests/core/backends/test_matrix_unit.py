"""Products of bfloat16: on an emulated AMX everywhere, and on the unit or the vector instructions where they exist."""

import itertools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from core.backends.amx_emulator import emulated
from core.ops.samples import graph_of
from fuzz.tuning import guard_bytes, tuned
from ml_dtypes import bfloat16

import anfold
from anfold._core.backends.cpu import amx, machine_code
from anfold._core.backends.cpu.kernels import Multiply, TileMultiply, TilePack
from anfold._core.backends.cpu.passes import use_matrix_unit
from anfold._core.backends.cpu.target import Processor, host
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir import dtypes
from anfold._core.ops.interpreter import interpret
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.runtime import memory
from anfold._core.runtime.arrays import as_numpy, share_numpy
from anfold._core.support.settings import settings

SAPPHIRE_RAPIDS = Processor(
    "x86_64-unknown-linux-gnu", "sapphirerapids", "+avx,+avx2,+avx512f,+avx512bw,+avx512bf16,+amx-tile,+amx-bf16"
)


@pytest.fixture(params=["emulated", *["real"] * (amx.is_available() or host.has_fast_bfloat16)])
def unit(request, monkeypatch):
    monkeypatch.setattr(settings, "gpu", settings.gpu)
    monkeypatch.setattr(settings, "product_precision", "highest")
    if request.param == "real":
        yield
    else:
        with emulated():
            yield


@pytest.fixture
def tiles(unit):
    if not amx.is_available():
        pytest.skip("only the matrix unit is fast enough for three products")


def numbers(shape, order="C"):
    """Whole ones, which bfloat16 holds and whose sums have one answer."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32, order=order)


def kernels_of(plan):
    return [launch.kernel for launch in plan.launches if isinstance(launch.kernel, TileMultiply | TilePack)]


def product(left, right, batch=0, depth=1, threads=1):
    graph, arrays = graph_of(Contract(batch, depth), [left, right]), [share_numpy(left), share_numpy(right)]
    with tuned(threads, small=False), guard_bytes():
        program = compile_graph(graph, [array.meta for array in arrays])
        result = as_numpy(program(arrays)[0]).copy()
    assert not memory.overruns
    return result, program.plan


def check(left, right, batch=0, depth=1, threads=1):
    found, plan = product(left, right, batch, depth, threads)
    (wanted,) = interpret(graph_of(Contract(batch, depth), [left, right]), [left, right])
    assert len(kernels_of(plan)) == 2
    assert np.array_equal(found, wanted), (left.shape, left.strides, right.shape, right.strides)
    return plan


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_remainders_of_the_square(unit, dtype, orders):
    anfold.set_float32_matmul_precision("medium")
    sides = (8, 15, 16, 17, 31, 32, 33, 64, 77)
    for rows, depth, columns in zip(sides, sides[3:] + sides[:3], sides[5:] + sides[:5]):
        left, right = numbers((rows, depth), orders[0]), numbers((depth, columns), orders[1])
        check(left.astype(dtype), right.astype(dtype))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "threads"),
    [
        pytest.param(70, 555, 75, 1, id="blocks of depth"),
        pytest.param(9, 530, 810, 1, id="blocks of columns"),
        pytest.param(9, 200, 2001, 3, id="tasks across the columns"),
        pytest.param(999, 70, 65, 3, id="tasks down the rows"),
        pytest.param(9, 6144, 19, 1, id="split along the depth"),
    ],
)
def test_blocks_and_tasks(unit, rows, depth, columns, threads):
    anfold.set_float32_matmul_precision("medium")
    plan = check(numbers((rows, depth)), numbers((depth, columns)), threads=threads)
    assert plan.bands[-1].tasks >= threads


def test_batches_and_several_axes_in_each_role(unit):
    anfold.set_float32_matmul_precision("medium")
    left, right = numbers((3, 2, 5, 8, 7, 10)), numbers((3, 2, 7, 9, 5, 7))
    check(left[:, :, :, 1:, :, 1:], right, 2, 2, 3)
    check(left[:, :, ::-1, :, :, 8::-1], np.broadcast_to(right[:1], right.shape), 2, 2)
    check(np.broadcast_to(left[:, :1, :1, :, :, :1], (3, 2, 5, 8, 7, 9)), right[..., ::2], 2, 2)


def test_a_left_operand_whose_runs_are_whole_squares(unit):
    """The vector instructions read such an operand where it lies."""
    left, right = numbers((2, 13, 3, 9, 97)).astype(bfloat16), numbers((2, 9, 64, 41)).astype(bfloat16)
    check(left[..., 1:65], right, 1, 2, 2)
    check(left[:, ::-1, :, ::-1, 32:96], right, 1, 2)
    check(numbers((37, 1056)).astype(bfloat16), numbers((1056, 33)).astype(bfloat16))


def test_bits_do_not_depend_on_the_threads(unit):
    anfold.set_float32_matmul_precision("medium")
    left, right = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((200, 530), (530, 40)))
    (alone, _), (shared, plan) = (product(left, right, threads=threads) for threads in (1, 3))
    assert plan.bands[-1].tasks > 1 and np.array_equal(alone, shared)


def test_each_precision_keeps_its_bits(tiles, monkeypatch):
    monkeypatch.setitem(use_matrix_unit.LEAST_SIDE, 3, 8)
    a, b = (anfold.randn(shape, generator=anfold.Generator().manual_seed(1)) for shape in ((40, 50), (50, 30)))
    exact, bits = a.double() @ b.double(), {}
    for precision in ("highest", "medium", "high", "highest"):
        anfold.set_float32_matmul_precision(precision)
        left = a.clone().requires_grad_()
        (found := left @ b).backward(exact.float())
        pairs = (found, exact), (left.grad, exact @ b.double().t())
        bits[precision] = [-math.log2((x - y).norm().item() / y.norm().item()) for x, y in pairs]
    for medium, high, highest in zip(bits["medium"], bits["high"], bits["highest"]):
        assert 8 < medium < 10 and 16 < high < 20 < highest


def test_three_products_keep_infinities(tiles, monkeypatch):
    monkeypatch.setitem(use_matrix_unit.LEAST_SIDE, 3, 8)
    anfold.set_float32_matmul_precision("high")
    left, right = np.zeros((8, 8), np.float32), np.full((8, 8), 0.5, np.float32)
    left[:4, 0], right[0, 1] = [np.inf, -np.inf, np.nan, np.finfo(np.float32).max], 0.4999
    for a, b in ((left, right), (right.T, left.T)):
        found, plan = product(a, b)
        assert kernels_of(plan)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(found, a @ b, rtol=2**-15)


def on_the_unit(step):
    """For each product of a jitted function, whether it runs there."""
    launches = [launch for kernel in anfold.explain(step).kernels for launch in kernel._launches]
    return [isinstance(launch.kernel, TileMultiply) for launch in launches if isinstance(launch.kernel, Multiply)]


def used_by(function, *tensors):
    (step := anfold.jit(function))(*tensors)
    return any(on_the_unit(step))


def test_what_stays_in_full_precision(unit):
    x, image, conv = anfold.ones(16, 16), anfold.ones(2, 8, 6, 6), anfold.nn.functional.conv2d
    assert not used_by(anfold.mm, x, x)
    anfold.backends.cuda.matmul.allow_tf32 = True
    assert settings.product_precision == "highest"
    anfold.set_float32_matmul_precision("medium")
    assert used_by(anfold.mm, x, x)
    assert not used_by(conv, image, anfold.ones(8, 8, 3, 3))
    assert not any(used_by(anfold.nn.functional.linear, y, y) for y in (x.half(), x.double(), x.long()))


def attention(fw, *operands):
    return fw.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)


LAYERS = {
    "linear": (lambda fw, x, w, b: fw.nn.functional.linear(x, w, b).tanh(), (3, 13, 40), (24, 40), (24,)),
    "convolution": (lambda fw, x, w: fw.nn.functional.conv2d(x, w, padding=1), (2, 12, 7, 7), (10, 12, 3, 3)),
    "strided convolution": (
        lambda fw, x, w: fw.nn.functional.conv2d(x, w, stride=2, padding=1, groups=2),
        (2, 16, 8, 8),
        (16, 8, 3, 3),
    ),
    "attention": (attention, *[(1, 2, 40, 16)] * 3),
    "addmm with a row": (lambda fw, *operands: fw.addmm(*operands), (24,), (13, 40), (40, 24)),
    "addmm": (lambda fw, *operands: fw.addmm(*operands, beta=0.5, alpha=3), (13, 24), (13, 40), (40, 24)),
    "baddbmm": (lambda fw, *operands: fw.baddbmm(*operands, alpha=0.3), (2, 1, 24), (2, 13, 40), (2, 40, 24)),
    "addbmm": (lambda fw, *operands: fw.addbmm(*operands), (13, 24), (2, 13, 40), (2, 40, 24)),
    "einsum": (lambda fw, *operands: fw.einsum("bik,bjk->bij", *operands), (2, 13, 40), (2, 24, 40)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_under_autocast(unit, jit, name):
    function, *shapes = LAYERS[name]

    def step(fw, *operands):
        with fw.autocast("cpu", dtype=fw.bfloat16, enabled=fw is anfold):
            result = function(fw, *operands)
        return result, *fw.autograd.grad(result.float().square().sum(), operands)

    arrays = [np.random.default_rng(n).standard_normal(shape, np.float32) / 3 for n, shape in enumerate(shapes)]
    ours = jit(lambda *operands: step(anfold, *operands))
    found = ours(*[anfold.tensor(each, requires_grad=True) for each in arrays])
    for got, wanted in zip(found, step(torch, *[torch.tensor(each, requires_grad=True) for each in arrays])):
        assert (torch.tensor(got.tolist()) - wanted).norm() < 2**-6 * wanted.norm()
    if jit is anfold.jit:
        assert set(on_the_unit(ours)) == {True}


def test_attention_that_gives_its_weights(unit):
    layer, x = anfold.nn.MultiheadAttention(32, 2, 0.1).bfloat16(), anfold.ones(12, 2, 32).bfloat16()
    (step := anfold.jit(lambda: layer(x, x, x)[0].sum().backward()))()
    assert set(on_the_unit(step)) == {True}


@pytest.mark.parametrize("start", [(8,), (8, 8)])
def test_a_product_and_what_is_added_to_it_are_rounded_once(unit, start):
    left, right = anfold.ones(8, 257).bfloat16(), anfold.ones(257, 8).bfloat16()
    assert anfold.addmm(anfold.full(start, -256.0).bfloat16(), left, right).tolist() == [[1] * 8] * 8


def test_casts_are_left_to_the_packing(unit):
    step = anfold.jit(anfold.autocast("cpu")(anfold.nn.functional.linear))
    assert step(anfold.ones(64, 40), anfold.ones(24, 40)).tolist() == [[40] * 24] * 64
    assert [kernel.ops for kernel in anfold.explain(step).kernels] == [("matmul", "cast")]


@pytest.mark.parametrize("kind", [TileMultiply, TilePack])
def test_the_real_instructions_compile(kind):
    for dtype, along_depth in itertools.product((dtypes.float32, dtypes.bfloat16), (False, True)):
        module = llvm.parse_assembly(str(machine_code.generate(kind(dtype, along_depth), SAPPHIRE_RAPIDS)))
        module.verify()
        with machine_code._target_machine(SAPPHIRE_RAPIDS) as machine:
            text = machine.emit_assembly(module)
        assert "call" not in text  # there is no runtime library to call
        assert ("ps2bf16" in text) == (dtype is dtypes.float32)
        counts = [text.count(name) for name in ("ldtilecfg", "tdpbf16ps", "tilestored", "tilerelease")]
        assert counts == ([1, 4, 4, 1] if kind is TileMultiply else [0] * 4)


def test_the_vector_instructions_compile(monkeypatch):
    monkeypatch.setattr(amx, "is_available", lambda: False)
    zen = Processor(SAPPHIRE_RAPIDS.triple, "znver4", "+avx,+avx2,+avx512f,+avx512bw,+avx512bf16")
    module = llvm.parse_assembly(str(machine_code.generate(TileMultiply(dtypes.bfloat16, True), zen)))
    with machine_code._target_machine(zen) as machine:
        text = machine.emit_assembly(module)
    assert text.count("vdpbf16ps") == 16 and "tile" not in text
