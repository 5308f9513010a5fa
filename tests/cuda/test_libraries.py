"""What cuBLASLt and cuDNN are given, and the cases in which they are known to fail."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

import anfold
import anfold.nn.functional as F
from anfold._core.backends.cuda import blas
from anfold._core.backends.cuda.passes import place_routines
from anfold.testing import assert_close


def test_a_product_of_more_matrices_than_a_grid_holds(gpu):
    generator = anfold.Generator().manual_seed(0)
    left, right = (anfold.randn(shape, generator=generator) for shape in ((65_537, 1, 3), (65_537, 3, 3)))
    assert_close((left.cuda() @ right.cuda()).cpu(), left @ right)


def attend(query, key, value):
    query, key, value = (x.detach().requires_grad_() for x in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, scale=1.0)
    return [out.detach(), *anfold.autograd.grad(out, (query, key, value), anfold.ones_like(out))]


def check_attention(queries, keys, features, shift=0):
    """`shift` is added to every score."""
    generator = anfold.Generator().manual_seed(0)
    shapes = [(1, 1, count, features) for count in (queries, keys, keys)]
    query, key, _ = operands = [(anfold.randn(shape, generator=generator) / 4).half() for shape in shapes]
    query[..., 0], key[..., 0] = 1, shift
    found = anfold.jit(attend)(*[x.cuda() for x in operands])
    for got, wanted in zip(found, attend(*[x.double() for x in operands])):
        assert_close(got.cpu().double(), wanted, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("queries", "keys"), [(1, 128), (64, 64), (128, 128)])
def test_attention_whose_scores_are_all_very_negative(gpu, queries, keys):
    done = len(gpu.dnn.computed) if gpu else 0
    check_attention(queries, keys, 8, shift=-120)
    if gpu:
        assert [method for method, _ in gpu.dnn.computed[done:]] == ["sdpa", "sdpa_backward"]


@pytest.mark.parametrize(("keys", "features"), [(1, 8), (4, 136)], ids=["one key", "wide heads"])
def test_attention_that_cudnn_is_not_trusted_with(simulator, keys, features):
    check_attention(4, keys, features)
    assert not simulator.dnn.computed


def test_cudnn_deterministic_reaches_attention(simulator):
    anfold.backends.cudnn.deterministic = True
    check_attention(128, 128, 8)
    assert not simulator.dnn.computed


def with_gradients(function):
    def step(*operands):
        leaves = [x.detach().requires_grad_() for x in operands]
        result = function(*leaves)
        return result.detach(), *anfold.autograd.grad(result.square().sum(), leaves)

    return step


def check_step(function, *shapes, dtype=anfold.bfloat16):
    """Gives the compiled step."""
    generator, step = anfold.Generator().manual_seed(0), with_gradients(function)
    operands, compiled = (
        [(anfold.randn(shape, generator=generator) / 2).to(dtype) for shape in shapes],
        anfold.jit(step),
    )
    for got, wanted in zip(compiled(*[x.cuda() for x in operands]), step(*[x.double() for x in operands]), strict=True):
        assert (got.cpu().double() - wanted).norm() < 3 * anfold.finfo(dtype).eps * wanted.norm()
    return compiled


def mask_of(kind, length, like):
    """The second sequence is padded on the left, so that its first queries see nothing if attention is causal too."""
    seen = anfold.arange(length, device=like.device) >= anfold.tensor([0, length * 2 // 3]).view(2, 1, 1, 1).to(
        like.device
    )
    if kind == "bool":
        return seen
    slope = anfold.arange(length, device=like.device) / 16 + (4096 if kind == "shifted" else 0)
    return slope.masked_fill(~seen, -math.inf)


@pytest.mark.parametrize("dtype", [anfold.bfloat16, anfold.float16])
@pytest.mark.parametrize(
    ("mask", "causal", "length", "shared"),
    [
        (None, False, 37, 2),
        ("bool", False, 256, 4),
        ("bool", True, 197, 1),
        ("float", True, 64, 4),
        ("shifted", False, 9, 2),
    ],
)
def test_attention_with_masks_shared_heads_and_any_length(gpu, mask, causal, length, shared, dtype):
    def layer(query, key, value):
        given = mask and mask_of(mask, length, query)
        return F.scaled_dot_product_attention(query, key, value, given, is_causal=causal, enable_gqa=True)

    step = check_step(layer, (2, 4, length, 16), *[(2, shared, length, 16)] * 2, dtype=dtype)
    assert [kernel.name for kernel in anfold.explain(step).kernels].count("cudnn") == 2


@pytest.mark.parametrize("shape", [(20, 8), (3, 20, 8), (2, 1, 3, 20, 8)])
def test_attention_of_other_ranks(gpu, shape):
    def layer(*operands):
        return F.scaled_dot_product_attention(*operands, anfold.ones(20, 20, device=operands[0].device).triu(-2) > 0)

    assert [kernel.name for kernel in anfold.explain(check_step(layer, *[shape] * 3)).kernels].count("cudnn") == 2


def test_nothing_is_copied_between_attention_and_its_linear_layers(gpu):
    def layer(x, into, out):
        query, key, value = (part.view(2, 24, 2, 8).transpose(1, 2) for part in F.linear(x, into).split(16, 2))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return F.linear(mixed.transpose(1, 2).reshape(2, 24, 16), out)

    kernels = anfold.explain(check_step(layer, (2, 24, 4), (48, 4), (8, 16))).kernels
    assert not any("copy" in kernel.ops for kernel in kernels)


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 1031), (13, 16), (13, 21)])
def test_odd_extents_are_padded(gpu, monkeypatch, inputs, outputs):
    matrices, plan = [], blas.plan_product
    monkeypatch.setattr(blas, "plan_product", lambda *given: matrices.extend(given[1:3]) or plan(*given))
    monkeypatch.setattr(place_routines, "FLOPS_PER_LAUNCH", 0)
    monkeypatch.setattr(place_routines, "FLOPS_PER_COPY", 0)
    check_step(lambda *operands: F.linear(*operands).tanh(), (3, 5, inputs), (outputs, inputs), (outputs,))
    stored = list(map(blas.as_matrix, matrices))
    assert len(stored) >= 6 and all(matrix.rows % 8 == matrix.leading % 8 == 0 for matrix in stored)


PLAN_AND_EXIT = """
import atexit, gc
atexit.register(lambda: print(alive()))  # the first to be registered runs last

import pytest, simulator
from anfold import float16
from anfold._core.backends.cuda import dnn
from anfold._core.ir.layout import Layout

def alive():
    return sum(type(x) in (simulator.libraries.Graph, simulator.libraries.Tensor) for x in gc.get_objects())

simulator.install(pytest.MonkeyPatch())
x = dnn.Described(float16, Layout.dense((1, 1, 1, 1)), 0)
call = dnn.plan(dnn.Request("conv_fprop", (x, x), (x,), ()), False, False)
print(alive())
"""


def test_no_object_of_cudnn_is_alive_at_exit(simulator):
    """Its frontend would print a line of "nanobind: leaked" for each."""
    job = subprocess.run([sys.executable, "-c", PLAN_AND_EXIT], cwd=Path(__file__).parent, capture_output=True)
    assert job.stdout.split() == [b"4", b"0"], job.stderr.decode()
