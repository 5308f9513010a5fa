"""The transforms that differentiate, alone and nested, against PyTorch's."""

import pytest

import anfold
from anfold import func


def pair(x, w):
    return {"y": (x @ w["a"]).tanh(), "z": (x.sum() * w["b"], x.new_ones(2))}


def scalar(x, y):
    return (x.sin() * y.sum()).square().sum() + x.logsumexp(0)


def test_grad_and_value(compare):
    compare(lambda lib, x, y: lib.func.grad_and_value(lambda *a: (scalar(*a), y * 2), (1, 0), True)(x, y), (3,), (2,))


def test_vjp_and_jvp(compare):
    def code(lib, x, a, b, v):
        value, pull = lib.func.vjp(pair, x, {"a": a, "b": b})
        with_aux = lib.func.jvp(
            lambda x, w: (pair(x, w), x), (x, {"a": a, "b": b}), (v, {"a": -a, "b": b}), has_aux=True
        )
        return value, pull(value), pull(value), with_aux

    compare(code, (3,), (3, 2), (), (3,))


@pytest.mark.parametrize(("name", "options"), [("jacrev", {}), ("jacrev", {"chunk_size": 3}), ("jacfwd", {})])
def test_jacobians(compare, name, options):
    def code(lib, x, a, b):
        jacobian = getattr(lib.func, name)(lambda x, w: (pair(x, w), x * 2), (0, 1), has_aux=True, **options)
        return jacobian(x, {"a": a, "b": b})

    compare(code, (3,), (3, 2), ())


@pytest.mark.parametrize("outer", ["jacrev", "jacfwd"])
@pytest.mark.parametrize("inner", ["jacrev", "jacfwd"])
def test_second_derivatives_in_every_order(compare, outer, inner):
    compare(lambda lib, x, y: getattr(lib.func, outer)(getattr(lib.func, inner)(scalar), 1)(x, y), (3,), (2,))


def test_nested_derivatives_keep_their_variables_apart(compare):
    def code(lib, x):
        def outer(a):
            return a * lib.func.jvp(lambda b: a * b * b, (a,), (a,))[1] + lib.func.grad(lambda b: a + b)(a)

        return lib.func.grad(outer)(x), lib.func.jvp(outer, (x,), (x,))

    compare(code, ())


def test_training_on_a_laplacian(compare):
    def code(lib, points, first, second):
        def network(x):
            return (x @ first).tanh() @ second

        first, second = first.requires_grad_(), second.requires_grad_()
        laplacian = lib.vmap(lib.func.hessian(network))(points).diagonal(0, 1, 2).sum(1)
        (laplacian - points[:, 0]).square().mean().backward()
        return laplacian, first.grad, second.grad

    compare(code, (5, 2), (2, 4), (4,))


def test_results_have_a_history_only_if_something_outside_needs_it():
    for x in (anfold.ones(3), anfold.ones(3, requires_grad=True)):
        value, pull = func.vjp(anfold.sin, x)
        results = [value, *pull(value), *func.jvp(anfold.sin, (x,), (x,)), anfold.vmap(func.grad(anfold.sin))(x)]
        results += [func.jacrev(anfold.sin)(x), func.jacfwd(anfold.sin)(x)]
        assert {result.requires_grad for result in results} == {x.requires_grad}


def test_an_empty_jacobian():
    assert func.jacrev(anfold.exp)(anfold.ones(0)).shape == func.jacfwd(anfold.exp)(anfold.ones(0)).shape == (0, 0)


@pytest.mark.parametrize(
    ("vectorize", "strategy"), [(False, "reverse-mode"), (True, "reverse-mode"), (True, "forward-mode")]
)
def test_autograd_functional(compare, vectorize, strategy):
    def code(lib, x, y):
        functional = lib.autograd.functional
        return (
            functional.jacobian(lambda x, y: (x * y[0], y.exp()), (x, y), vectorize=vectorize, strategy=strategy),
            functional.hessian(scalar, (x, y), vectorize=vectorize, outer_jacobian_strategy=strategy),
        )

    compare(code, (3,), (2,))


def test_create_graph_and_batched_gradients(compare):
    def code(lib, x, seeds):
        x = x.requires_grad_()
        jacobian = lib.autograd.functional.jacobian(lambda x: x.sin() * x.sum(), x, create_graph=True)
        assert not lib.autograd.functional.jacobian(lib.sin, x).requires_grad
        return lib.autograd.grad(jacobian, x, seeds, is_grads_batched=True)

    compare(code, (3,), (4, 3, 3))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: func.jvp(anfold.exp, x, x), RuntimeError, "primals must be a tuple"),
        (lambda x: func.jvp(anfold.exp, (x,), (x[:2],)), RuntimeError, "expected a tensor like float32.3."),
        (lambda x: func.jvp(anfold.ones_like, (x,), (x,), strict=True), RuntimeError, "independent"),
        (lambda x: func.vjp(anfold.exp, x)[1]((x,)), RuntimeError, "nested exactly"),
        (lambda x: func.vjp(anfold.argmax, x), RuntimeError, "must return floating tensors, got int64"),
        (lambda x: func.jacfwd(anfold.exp)(x.long()), TypeError, "floating tensors, got int64"),
        (lambda x: func.jacrev(anfold.exp, 1)(x), RuntimeError, "argnums"),
        (lambda x: anfold.autograd.functional.jacobian(lambda a, b: a, (x, x), strict=True), RuntimeError, "input 1"),
        (lambda x: anfold.autograd.grad(x.requires_grad_(), x, is_grads_batched=True), TypeError, "grad_outputs"),
    ],
)
def test_misuse(call, kind, message):
    with pytest.raises(kind, match=message):
        call(anfold.ones(3))
