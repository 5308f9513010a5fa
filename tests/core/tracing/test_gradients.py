"""Gradients of and inside jitted functions, `grad` and `cond`."""

import numpy as np
import pytest

import anfold as af
from anfold import nn
from anfold.autograd import grad, gradcheck, gradgradcheck

T = af.tensor


def leaf(*values):
    return T(values, dtype=af.float64, requires_grad=True)


def close(tensor, expected):
    np.testing.assert_allclose(tensor.tolist(), expected, rtol=1e-4, atol=1e-6)


def test_a_module_under_an_eager_backward():
    def train(wrap):
        af.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(0.3), nn.Linear(4, 1))
        optimizer, forward = af.optim.SGD(model.parameters(), lr=0.1), wrap(model)
        for _ in range(3):
            optimizer.zero_grad()
            (forward(af.randn(5, 3)) * forward(af.randn(5, 3))).sum().backward()
            optimizer.step()
        return model.state_dict().values()

    before = af.stats()["traces"]
    for compiled, eager in zip(train(af.jit), train(lambda f: f)):
        close(compiled, eager.tolist())
    assert af.stats()["traces"] == before + 1


def test_an_unused_output_sends_no_gradient(jit):
    a, b = leaf(1.0), leaf(0.0)
    used, _, plain = jit(lambda a, b: (a * 3, b.log(), a.detach() + 1))(a, b)
    used.sum().backward()
    assert a.grad.item() == 3 and b.grad is None and not plain.requires_grad


def test_a_zero_base_gives_its_exponent_no_gradient(jit):
    exponent = leaf(3.0)
    jit(lambda e: af.zeros(1) ** e)(exponent).backward()
    assert exponent.grad.item() == 0


def detaching(x, y):
    with af.no_grad():
        scale = x.exp()
    h = x * y
    return h * h.detach() * scale + x.data


def writing_through_views(x, y):
    z = x * y
    z[1:].mul_(y[:1])
    with af.no_grad():
        z[0] += 1
    return z.sin()


def with_an_inner_gradient(x, y):
    where = y.detach().requires_grad_()
    (slope,) = grad((x * where).tanh().sum(), where, create_graph=True)
    return slope * y


def with_a_hook(x, y):
    h = x * y
    h.register_hook(lambda gradient: gradient * y.detach())
    h.register_hook(lambda gradient: gradient + 1)
    return h * h


def with_a_branch(x, y):
    return af.cond(x.sum() > 0, lambda a: (a * y).sin() * a.detach(), lambda a: a, (x * x,))


@pytest.mark.parametrize("f", [detaching, writing_through_views, with_an_inner_gradient, with_a_hook, with_a_branch])
def test_two_orders_of_gradients_equal_the_eager_ones(f):
    def derivatives(f):
        x, y = leaf(0.5, -0.3), leaf(1.5, 0.7)
        first = grad(f(x, y).sum(), (x, y), create_graph=True)
        return af.stack([*first, *grad((first[0] * first[1]).sum(), (x, y))])

    close(derivatives(af.jit(f)), derivatives(f).tolist())
    close(af.jit(derivatives)(f), derivatives(f).tolist())
    x, y = leaf(0.5, -0.3), leaf(1.5, 0.7)
    expected = af.stack(grad(f(x, y).sum(), (x, y))).tolist()
    close(af.stack(grad(af.jit(f)(x, y).sum(), (x, y))), expected)
    close(af.stack(af.jit(lambda x, y: grad(f(x, y).sum(), (x, y)))(x, y)), expected)


def test_a_jitted_function_passes_gradcheck():
    w = leaf(0.3, 0.4)
    f = af.jit(lambda x: ((x[:, None] * w).tanh().T @ x.exp(), x.flip(0) * x))
    assert gradcheck(f, leaf(0.5, -1.0)) and gradgradcheck(f, leaf(0.5, -1.0))


def test_state_that_changes_before_backward(jit):
    scale, x = T([2.0]), leaf(1.0)
    f = jit(lambda x: (x * scale, scale.add_(1))[0])
    (f(x) + f(x)).backward()
    assert x.grad.item() == 5 and scale.item() == 4


def test_writing_to_an_argument_with_a_history(jit):
    x = leaf(-1.0, 2.0, 3.0)
    h, f = x * 2, jit(lambda h: h.relu_())
    f(h[:2])
    h.sum().backward()
    assert h.tolist() == [0, 4, 6] and x.grad.tolist() == [0, 2, 2]
    for target in (x, x[:2]):
        with pytest.raises(RuntimeError, match="leaf"):
            f(target)


def test_two_leaves_on_the_same_elements(jit):
    a = leaf(3.0)
    b = a.detach().requires_grad_()
    jit(lambda: a * b * b)().backward()
    assert (a.grad.item(), b.grad.item()) == (9, 18)


def test_an_argument_made_to_require_grad(jit):
    x = T([3.0])
    jit(lambda x: x.requires_grad_() ** 2)(x).backward()
    assert x.grad.item() == 6


def test_hooks_on_leaves_come_and_go(jit):
    w, x = leaf(1.0), leaf(1.0)
    inside, outside = jit(lambda x: (w * x).backward()), jit(lambda x: w * x)

    def gradients():
        w.grad = x.grad = None
        inside(x)
        outside(x).backward()
        return w.grad.item(), x.grad.item()

    assert gradients() == (2, 2)
    with w.register_hook(lambda g: g * 3):
        assert gradients() == (6, 2)
    with x.register_hook(lambda g: -g):
        assert gradients() == (2, -2)


def test_backward_hooks_of_a_module():
    def derivatives(wrap):
        model, x = nn.Sequential(nn.Sigmoid(), nn.Tanh(), nn.Softplus()), leaf(0.5, -1.0)
        model[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] + 3 * outputs[0],))
        (first,) = grad(wrap(model)(x).sum(), x, create_graph=True)
        return af.stack([first, grad(first.square().sum(), x)[0]])

    close(derivatives(af.jit), derivatives(lambda f: f).tolist())


def test_a_hook_that_stores_its_gradient():
    seen, x = {}, leaf(3.0)

    def forward(x):
        h = x * 2
        h.register_hook(lambda gradient: seen.update(h=gradient))
        return h * h

    af.jit(lambda x: forward(x).backward())(x)
    assert seen["h"].item() == 12
    af.jit(forward)(x * 2).backward()
    assert seen["h"].item() == 24


def test_backward_follows_the_mode_of_the_forward(jit):
    norm, x = nn.BatchNorm1d(1, eps=1e-12).eval(), T([[1.0], [5.0]], requires_grad=True)
    norm.running_var.fill_(16)
    y = jit(norm)(x)
    norm.train()
    y.sum().backward()
    close(x.grad, [[0.25], [0.25]])


def test_a_second_backward_is_refused(jit):
    x = leaf(1.0)
    outside = jit(lambda: x.exp())()
    outside.backward()
    inside = jit(lambda: (y := x.exp(), y.backward())[0])()
    for y in (outside, inside):
        with pytest.raises(RuntimeError, match="second time"):
            y.backward()


def test_backward_into_an_outer_history(jit):
    w = leaf(2.0)
    slope = jit(lambda h: grad(h * w, w)[0])
    assert [slope(h).item() for h in (leaf(1.0) * 3, w * 3)] == [3, 12]
    jit(af.Tensor.backward)(w * 3)
    assert w.grad.item() == 3


def test_grad_nests(jit):
    third = jit(af.grad(af.grad(jit(af.grad(lambda x: x**4)))))(T(2.0))
    assert third.item() == 48 and not third.requires_grad
    assert jit(af.grad(lambda x: x * af.grad(lambda y: x * y)(x)))(T(3.0)).item() == 6


def test_value_and_grad_of_nested_arguments(jit):
    def loss(weights, x):
        return (weights["w"] * x).sum(), x * 2

    f = jit(af.value_and_grad(loss, argnums=(0, 1), has_aux=True))
    (value, aux), (weights, x) = f({"w": T([2.0]), "unused": T([1.0])}, T([5.0]))
    assert [each.item() for each in (value, aux, weights["w"], weights["unused"], x)] == [10, 10, 5, 0, 2]
    assert not value.requires_grad and not aux.requires_grad


def test_grad_is_differentiable_in_what_it_closes_over(jit):
    w = leaf(3.0)
    jit(af.grad(lambda x: (w * w * x).sum()))(T([1.0])).backward()
    assert w.grad.item() == 6


def test_grad_refuses_bad_input():
    with pytest.raises(RuntimeError, match="scalar"):
        af.grad(lambda x: x)(af.ones(2))
    with pytest.raises(TypeError, match="int64"):
        af.grad(lambda x: x)(T(1))
    with pytest.raises(RuntimeError, match="argnums"):
        af.grad(lambda x: x, 1)(T(1.0))


def test_cond_runs_only_the_branch_that_is_taken(jit):
    table, count = T([1.0, 2.0]), af.zeros(())

    def look_up(i):
        count.add_(1)
        return {"value": table[i]}

    f, before = jit(lambda i: af.cond(i < 2, look_up, lambda i: {"value": -af.ones(1)}, [i])), af.stats()["traces"]
    assert [f(T([i]))["value"].item() for i in (1, 7, 0)] == [2, -1, 1]
    assert count.item() == 2 and af.stats()["traces"] - before <= 2


def test_the_branch_not_taken_puts_no_nan_into_the_gradient(jit):
    def root(x):
        return af.cond(x > 0, lambda: af.cond(x > 1, x.sqrt, x.clone), lambda: -x)

    slope = jit(af.grad(root))
    assert [slope(T(x)).item() for x in (4.0, 0.5, -4.0)] == [0.25, 1, -1]


def test_cond_draws_as_eager_mode_does():
    def draws(f):
        af.manual_seed(1)
        return [f(T(flag)).tolist() for flag in (True, False, True)]

    def f(flag):
        return af.cond(flag, lambda: af.rand(2), lambda: af.zeros(2)) + af.rand(2)

    assert draws(af.jit(f)) == draws(f)


def test_cond_refuses_bad_input(jit):
    for predicate in (T([True, True]), T(1.0)):
        with pytest.raises(RuntimeError, match="cond: the condition must be one element"):
            jit(lambda p: af.cond(p, lambda: p, lambda: p))(predicate)


def test_a_leaf_made_inside(jit):
    def nudged(x):
        x = x.clone().requires_grad_()
        (x * x).backward()
        return x

    x = jit(nudged)(T(3.0))
    assert x.is_leaf and x.requires_grad and x.grad.item() == 6
    w, doubled = jit(lambda: (w := af.ones(1, requires_grad=True), w * 2))()
    doubled.backward()
    assert w.grad.item() == 2


def test_what_the_branch_taken_does_not_use_has_no_gradient(jit):
    operands = [T(1.0, requires_grad=True) for _ in range(3)]
    jit(lambda *xs: af.cond(xs[0] > 0, lambda a, b, c: a * 2, lambda a, b, c: b * 3, xs).backward())(*operands)
    assert [x.grad if x.grad is None else x.grad.item() for x in operands] == [2, None, None]
