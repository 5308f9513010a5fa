"""`backward`, `autograd.grad`, hooks and the grad modes."""

import threading

import pytest

import anfold as af
from anfold.autograd import grad

T = af.tensor


def leaf(*values):
    return T(values, requires_grad=True)


def test_each_grad_has_elements_of_its_own(jit):
    a, b, seed = leaf(1.0, 2.0), leaf(1.0, 2.0).double().detach().requires_grad_(), T([1.0, 1.0])
    c = leaf(0.0, 0.0)
    jit(lambda: (a + b + c).backward(seed))()
    a.grad.mul_(5)
    assert (a.grad.tolist(), c.grad.tolist(), seed.tolist()) == ([5, 5], [1, 1], [1, 1])
    assert (a.grad.dtype, b.grad.dtype) == (af.float32, af.float64)


def test_retain_graph_and_inputs(jit):
    a, b = leaf(2.0), leaf(3.0)

    @jit
    def f():
        y = a * b
        y.backward(retain_graph=True, inputs=[a])
        y.backward()

    f()
    assert (a.grad.item(), b.grad.item()) == (6, 2)


def test_retain_grad_follows_hooks_and_writes(jit):
    x = leaf(2.0)

    @jit
    def f():
        h = x * 3
        h.retain_grad()
        h.mul_(2)
        h.register_hook(lambda g: g + 1)
        (h * h).backward()
        return h.grad

    assert f().item() == 25 and x.grad.item() == 150


def test_hooks_run_in_order_until_removed():
    x, seen = leaf(1.0), []
    x.register_hook(lambda g: seen.append(g.item()))
    handle = x.register_hook(lambda g: g * 2)
    x.register_hook(lambda g: seen.append(g.item()))
    (x * 3 + x).backward()
    handle.remove()
    assert grad(x * 3, x)[0].item() == 3 and x.grad.item() == 8 and seen == [4, 8, 3, 3]


def test_unused_inputs(jit):
    a, b = leaf(1.0), leaf(1.0, 1.0)
    assert jit(lambda: grad(a * 2, (a, b), allow_unused=True))()[1] is None
    assert jit(lambda: grad(a * 2, (a, b), materialize_grads=True))()[1].tolist() == [0, 0]


def test_a_copy_of_a_leaf_has_a_history_of_its_own():
    x = leaf(1.0)
    y = af.zeros(1).copy_(x)
    assert not y.is_leaf and grad(x * 5 + y.mul_(2), y)[0].item() == 1


def test_data_of_another_type():
    x = leaf(1.0)
    x.data = af.ones(2, dtype=af.float64)
    (x * 2).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [2, 2] and x.grad.dtype is af.float64


def with_hook(x, hook):
    y = x * 2
    y.register_hook(hook)
    y.sum().backward()


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda x: (x * 2).backward(), RuntimeError, "scalar outputs"),
        (lambda x: (x * 2).backward(af.ones(3)), RuntimeError, r"shape \[3\] for an output of \[2\]"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "does not require grad"),
        (lambda x: [(y := x.exp().sum()).backward(), y.backward()], RuntimeError, "second time.*exp"),
        (lambda x: grad(x.sum(), leaf(1.0)), RuntimeError, "allow_unused"),
        (lambda x: grad(x.sum(), [3]), TypeError, "must be tensors"),
        (lambda x: setattr(x, "grad", af.ones(3)), RuntimeError, r"float32\[3\]"),
        (lambda x: (x * 2).requires_grad_(False), RuntimeError, "leaf"),
        (lambda x: x.long().requires_grad_(), RuntimeError, "floating point"),
        (lambda x: x.detach().retain_grad(), RuntimeError, "does not require grad"),
        (lambda x: with_hook(x, lambda g: g[:1]), RuntimeError, "changed the gradient"),
        (lambda x: with_hook(x, lambda g: 1), TypeError, "tensor or None"),
    ],
)
def test_bad_input(jit, misuse, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_backward\.py"):
        jit(misuse)(leaf(1.0, 2.0))


def test_grad_modes():
    @af.no_grad
    def bare():
        with af.enable_grad():
            inner = af.is_grad_enabled()
        return af.is_grad_enabled(), inner

    @af.inference_mode()
    def generate():
        yield af.is_grad_enabled()

    @af.set_grad_enabled(False)
    def switched():
        return af.is_grad_enabled()

    assert bare() == (False, True) and not switched()
    assert [(inside, af.is_grad_enabled()) for inside in generate()] == [(False, True)]
    with af.set_grad_enabled(False):
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(af.is_grad_enabled()))).start()
        thread.join()
        assert seen == [True] and not (leaf(1.0) * 2).requires_grad
    assert af.is_grad_enabled()


def test_a_long_history_needs_no_deep_stack():
    y = x = leaf(1.0)
    for _ in range(20_000):
        y = -y
    y.backward()
    del y
    assert x.grad.item() == 1


def test_detect_anomaly_names_the_forward_line(jit):
    def f(x):
        y = x.sqrt()
        return (y * 0).sum()

    line = f.__code__.co_firstlineno + 1
    with af.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=rf"(?s)sqrt.*nan.*test_backward\.py:{line}"):
        jit(f)(leaf(0.0)).backward()
    jit(f)(x := leaf(0.0)).backward()
    assert x.grad.isnan().item()


def test_a_view_outlives_a_change_of_its_base(jit):
    def write(change, row):
        x = af.zeros(2, 2)
        view = x[0]
        change(x)
        view.add_(row)
        return x, view

    x, view = jit(write)(af.Tensor.t_, T([1.0, 2.0]))
    assert (x.tolist(), view.tolist()) == ([[1, 0], [2, 0]], [1, 2])
    x, view = jit(write)(lambda x: setattr(x, "data", af.ones(3)), row := leaf(1.0, 2.0))
    assert (x.tolist(), view.tolist(), grad(view.sum(), row)[0].tolist()) == ([1, 1, 1], [1, 2], [1, 1])
    with pytest.raises(RuntimeError, match="Take the view again"):
        jit(write)(af.Tensor.t_, row)


@pytest.mark.parametrize("walk", [grad, lambda loss, x: loss.backward(inputs=[x])])
def test_retain_grad_is_filled_wherever_a_walk_passes(walk, jit):
    a, b = leaf(2.0), leaf(3.0)

    @jit
    def f():
        passed, beside = a * 1, b * 1
        passed.retain_grad(), beside.retain_grad()
        walk((passed * beside).sum(), a)
        return passed.grad, beside.grad

    found, missed = f()
    assert (found.item(), missed, b.grad) == (3, None, None)
    assert (a.grad is None) == (walk is grad)
