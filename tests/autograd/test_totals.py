"""The gradients that reach one half-precision value are added in float32, and rounded once."""

import pytest

import anfold
from anfold._core.ops.composite import Composite
from anfold._core.tensor.dispatch import apply

USES = 21
# Each small term is below half of the last place of one, in both dtypes, so a narrow total would stay at one.
SMALL = {anfold.bfloat16: 2.0**-9, anfold.float16: 2.0**-12}
halves = pytest.mark.parametrize("dtype", SMALL, ids=str)


def total_of(dtype):
    return anfold.tensor(1 + (USES - 1) * SMALL[dtype], dtype=anfold.float64).to(dtype).item()


@halves
@pytest.mark.parametrize("hook_every", [0, 1, 5])
def test_a_value_that_is_used_many_times(jit, dtype, hook_every):
    """Hooks cut a compiled backward into stretches, which must hand their totals on unrounded."""

    @jit
    def gradient(leaf, factors):
        w, terms = leaf * 1, []
        for count, factor in enumerate(factors):
            terms.append(w * factor)
            if hook_every and count % hook_every == 0:
                terms[-1].register_hook(lambda dout: None)
        return anfold.autograd.grad(sum(terms).sum(), leaf)[0]

    factors = [anfold.full((2,), each, dtype=dtype) for each in [*[SMALL[dtype]] * (USES - 1), 1]]
    for _ in range(2):
        assert gradient(anfold.ones(2, dtype=dtype, requires_grad=True), factors).tolist() == [total_of(dtype)] * 2


def test_a_weight_that_is_used_a_thousand_times(jit):
    w = anfold.ones(1, dtype=anfold.bfloat16, requires_grad=True)
    jit(lambda: anfold.stack([w] * 1000).sum().backward())()
    assert (w.grad.dtype, w.grad.item()) == (anfold.bfloat16, 1000)


class ManyUses(Composite):
    def expand(self, emit, inputs, sizes):
        w, *factors = inputs
        return [emit.concat([w * factor for factor in factors], 0)]


@halves
def test_inside_a_composite(jit, dtype):
    factors = [anfold.full((1,), each, dtype=dtype) for each in [*[SMALL[dtype]] * (USES - 1), 1]]
    gradient = jit(anfold.grad(lambda w: apply(ManyUses(), w, *factors).sum()))
    assert gradient(anfold.ones(1, dtype=dtype)).item() == total_of(dtype)


def test_the_total_has_a_derivative_in_its_turn(jit):
    slope = anfold.grad(lambda w: (w * w * w * w).sum())
    assert jit(anfold.grad(lambda w: slope(w).sum()))(anfold.full((1,), 2.0, dtype=anfold.bfloat16)).item() == 48


def test_the_products_of_a_loop_still_become_one():
    w, x = anfold.ones(16, 16, dtype=anfold.bfloat16), anfold.ones(6, 1, 16, dtype=anfold.bfloat16)
    gradient = anfold.jit(anfold.grad(lambda w: sum(row @ w for row in x).sum()))
    assert gradient(w).unique().tolist() == [6]
    assert sum("matmul" in kernel.name for kernel in anfold.explain(gradient).kernels) == 1


def test_a_third_order_gradient_goes_through_each_product_once():
    w = anfold.ones(16, 16, requires_grad=True)

    @anfold.jit
    def step(x):
        (slope,) = anfold.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        (curvature,) = anfold.autograd.grad(slope.square().sum(), x, create_graph=True)
        return anfold.autograd.grad((slope * curvature).sum(), w)

    step(anfold.zeros(512, 16, requires_grad=True))
    # Four products, the weight's gradient in each, and the other operand's in all but the first.
    assert sum(kernel.ops.count("matmul") for kernel in anfold.explain(step).kernels) == 4 + 4 + 3
