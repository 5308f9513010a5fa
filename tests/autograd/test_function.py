"""Custom functions, and checking their gradients."""

import gc
import weakref

import pytest

import anfold as af
from anfold.autograd import Function, GradcheckError, grad, gradcheck, gradgradcheck
from anfold.autograd.function import once_differentiable


def leaf(*values):
    return af.tensor(values, dtype=af.float64, requires_grad=True)


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, weight, factor):
        result = x.exp() * weight * factor
        ctx.save_for_backward(x, result)
        ctx.factor = factor
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, result = ctx.saved_tensors
        return gradient * result, gradient * x.exp() * ctx.factor if ctx.needs_input_grad[1] else None, None


class Reverse(Function):
    @staticmethod
    def forward(x, strength=2.0):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


def function_of(forward, backward):
    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


def test_two_orders_through_saved_inputs_and_outputs(jit):
    f = jit(lambda x, w: ScaledExp.apply(ScaledExp.apply(x, w, 0.5), w.detach() * 0 + 1, 2.0).sin())
    inputs = leaf(0.1, -0.4), leaf(0.7)
    assert gradcheck(f, inputs) and gradgradcheck(f, inputs)


def test_the_users_backward_is_what_counts(jit):
    x = leaf(3.0)
    jit(lambda x: Reverse.apply(x) * x)(x).backward()
    assert x.grad.item() == -3 and x.is_leaf
    assert jit(af.grad(lambda x: Reverse.apply(x, strength=5.0) * x))(x).item() == -12


def test_a_global_that_only_backward_reads():
    strength = 1
    apply = function_of(lambda ctx, x: x + 0, lambda ctx, g: g * strength)
    f, x = af.jit(lambda x: apply(x)), leaf(1.0)
    for strength in (2, 3):
        assert grad(f(x), x)[0].item() == strength


def test_outputs_without_a_gradient():
    def forward(ctx, x):
        ctx.mark_non_differentiable(constant := x * 3)
        ctx.set_materialize_grads(False)
        return x * 2, "text", x + 1, constant, x.long()

    seen = []
    outputs = function_of(forward, lambda ctx, *gradients: seen.extend(gradients))(x := leaf(1.0))
    assert [each.requires_grad for each in outputs if each != "text"] == [True, True, False, False]
    outputs[0].backward()
    assert [each is None for each in seen] == [False, True, True, True, True] and x.grad is None


def test_an_input_marked_dirty(jit):
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    apply, x = function_of(forward, lambda ctx, g: g * 7), leaf(1.0)
    assert jit(lambda h: apply(h))(h := x + 0) is h and h.item() == 2
    assert grad(h, x)[0].item() == 7


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g, r"incorrect number of gradients \(expected 2, got 1\)"),
        (lambda ctx, g: (g[:1], None), r"invalid gradient at index 0: got shape \[1\]"),
        (lambda ctx, g: (g, g), "not a tensor"),
    ],
)
def test_a_wrong_backward(jit, backward, message):
    apply = function_of(lambda ctx, x, k: x * k, backward)
    with pytest.raises(RuntimeError, match=message):
        jit(lambda x: apply(x, 2))(leaf(1.0, 2.0)).sum().backward()


def test_a_write_in_a_backward_that_runs_outside():
    total = af.zeros(1, dtype=af.float64)
    apply = function_of(lambda ctx, x: x + 0, lambda ctx, g: total.add_(g) * 1)
    af.jit(lambda x: apply(x).backward())(leaf(1.0))
    assert total.item() == 1
    af.jit(lambda x: apply(x) * 2)(leaf(1.0)).backward()
    assert total.item() == 3


def test_once_differentiable():
    apply, x = function_of(lambda ctx, x: x * 2, once_differentiable(lambda ctx, g: g * 2)), leaf(1.0)
    (slope,) = grad(apply(x) ** 2, x, create_graph=True)
    assert slope.item() == 8
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.backward()


def test_a_saved_output_makes_no_cycle():
    gc.disable()
    try:
        node = weakref.ref(ScaledExp.apply(leaf(1.0), leaf(1.0), 1.0).grad_fn)
        assert node() is None
    finally:
        gc.enable()


def test_gradcheck_finds_a_wrong_gradient():
    x = leaf(1.0, 2.0)
    assert not gradcheck(Reverse.apply, x, raise_exception=False) and x.tolist() == [1, 2]
    with pytest.raises(GradcheckError, match="output 0 with respect to input 0"):
        gradcheck(Reverse.apply, x)
    square = function_of(lambda ctx, x: ctx.save_for_backward(x) or x * x, lambda ctx, g: 2 * g * x.detach())
    assert gradcheck(square, x) and not gradgradcheck(square, x, raise_exception=False)
