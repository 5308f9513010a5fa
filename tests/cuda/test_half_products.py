"""A product of half-precision operands reaches cuBLASLt in that precision, whichever function asks for it."""

import pytest

import anfold
import anfold.nn.functional as F
from anfold._core.backends.cuda import blas

CALLS = {
    "addmm with a row": (anfold.addmm, (6,), (5, 7), (7, 6)),
    "addmm": (lambda *operands: anfold.addmm(*operands, alpha=0.5), (5, 6), (5, 7), (7, 6)),
    "addmv": (anfold.addmv, (5,), (5, 7), (7,)),
    "baddbmm": (anfold.baddbmm, (2, 1, 6), (2, 5, 7), (2, 7, 6)),
    "addbmm": (anfold.addbmm, (5, 6), (2, 5, 7), (2, 7, 6)),
    "masked attention": (F.scaled_dot_product_attention, *[(1, 2, 5, 8)] * 3, (5, 5)),
    "recurrent layer": (
        lambda x, state, *weights: anfold.rnn_tanh(x, state, weights, False, 1, 0.0, True, False, False)[0],
        *[(3, 2, 4), (1, 2, 5), (5, 4), (5, 5)],
    ),
}


def check(name, dtype):
    function, *shapes = CALLS[name]
    generator = anfold.Generator().manual_seed(0)
    operands = [(anfold.randn(shape, generator=generator) / 2).to(dtype) for shape in shapes]

    def step(*operands):
        operands = [x.detach().requires_grad_() for x in operands]
        result = function(*operands)
        return result.detach(), *anfold.autograd.grad(result.square().sum(), operands)

    for got, wanted in zip(anfold.jit(step)(*[x.cuda() for x in operands]), step(*[x.double() for x in operands])):
        assert got.dtype is dtype and (got.cpu().double() - wanted).norm() < 3 * anfold.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("dtype", [anfold.bfloat16, anfold.float16])
@pytest.mark.parametrize("name", CALLS)
def test_no_product_is_widened(gpu, monkeypatch, name, dtype):
    planned, plan = set(), blas.plan_product
    monkeypatch.setattr(blas, "plan_product", lambda *given: planned.add(given[0]) or plan(*given))
    check(name, dtype)
    assert planned == {dtype}


def test_a_wide_result_that_the_library_refuses(gpu, monkeypatch):
    monkeypatch.setattr(blas, "plan_product", lambda *_: None)
    check("baddbmm", anfold.bfloat16)
