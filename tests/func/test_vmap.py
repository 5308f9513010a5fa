"""`vmap`: its arguments, nesting, gradients from inside and outside, writes, randomness and misuse."""

import importlib

import pytest

import anfold
from anfold import func


def test_in_dims_and_out_dims(compare):
    def code(lib, a, b, c):
        def f(x, rest, scale=1):
            return {"sum": x + rest["b"] * scale, "pair": (x.sum(), rest["c"]), "shared": rest["c"] * 2}

        out_dims = {"sum": -1, "pair": (0, 0), "shared": None}
        return lib.vmap(f, (1, {"b": -2, "c": None}), out_dims)(a, {"b": b, "c": c}, scale=3)

    compare(code, (2, 3), (3, 2), (4,))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_nesting_and_chunks(compare, chunk_size):
    def code(lib, a, b):
        return lib.vmap(lambda x: lib.vmap(lambda y: x @ y + x[0], chunk_size=chunk_size)(b), chunk_size=chunk_size)(a)

    compare(code, (3, 4), (5, 4))


def test_indices_and_sorting(compare):
    def code(lib, x, table):
        def f(row):
            return row[row.argmax(0, keepdim=True)], table[row.argsort()], row.topk(2)[0], row.cumsum(0).flip(0)

        return lib.vmap(f)(x)

    compare(code, (3, 4), (4, 2))


def test_an_index_of_one_number_for_each_sample(jit):
    table, places = anfold.arange(6.0).reshape(3, 2), anfold.tensor([2, 0])
    assert jit(anfold.vmap(lambda i: table[i]))(places).tolist() == [[4, 5], [0, 1]]
    with pytest.raises(ValueError, match="out_dims is None"):
        jit(anfold.vmap(lambda i: table[i], out_dims=None))(places)
    with pytest.raises(IndexError, match="index 3 is out of range for size 3"):
        jit(anfold.vmap(lambda i: table[i]))(places + 1)


def test_linalg(compare):
    def code(lib, a, b):
        def f(m):
            return lib.linalg.solve(m, b), lib.linalg.eigvalsh(m @ m.T), lib.func.grad(lib.linalg.det)(m)

        return lib.vmap(f)(a)

    compare(code, (2, 3, 3), (3,))


def test_backward_from_outside_follows_detach_and_no_grad(compare):
    def code(lib, x, w):
        def f(row):
            with lib.no_grad():
                constant = row * w[0]
            return (row @ w.tanh()).sin() * row.detach() + constant

        x, w = x.requires_grad_(), w.requires_grad_()
        lib.vmap(f)(x).square().sum().backward()
        return x.grad, w.grad

    compare(code, (5, 3), (3, 3))


def test_a_rule_that_branches_selects_for_each_sample(compare):
    def code(lib, x):
        x = x * (lib.arange(6).reshape(2, 3) != 1)
        return lib.vmap(lib.func.grad(lib.prod))(x), lib.vmap(lib.func.jacrev(lib.func.grad(lib.prod)))(x)

    compare(code, (2, 3))


def test_cond_selects_and_keeps_nan_out_of_the_gradient(jit):
    def root(x):
        return anfold.cond(x > 0, anfold.sqrt, anfold.neg, (x,))

    gradients, values = jit(anfold.vmap(func.grad_and_value(root)))(anfold.tensor([4.0, -1.0]))
    assert (values.tolist(), gradients.tolist()) == ([2, 1], [0.25, -1])


def test_functions_and_checkpoints_from_inside_and_outside(jit):
    class Cube(anfold.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x**3 * w

        @staticmethod
        def backward(ctx, dout):
            x, w = ctx.saved_tensors
            return 3 * x * x * w * dout, x**3 * dout

    def derivatives(cube, checkpoint, x, w):
        def f(row, w):
            return checkpoint(lambda y: cube(cube(y, w), w * 2).sin(), row * 0.5).sum()

        total = func.grad(lambda x, w: anfold.vmap(f, (0, None))(x, w).square().sum(), (0, 1))
        return anfold.vmap(func.grad(f, 1), (0, None))(x, w), total(x, w), func.grad(lambda w: total(x, w)[0].sum())(w)

    checkpoint = importlib.import_module("anfold.utils.checkpoint").checkpoint
    x, w = anfold.rand(4, 3, dtype=anfold.float64), anfold.rand(3, dtype=anfold.float64)
    expected = derivatives(lambda x, w: x**3 * w, lambda f, y: f(y), x, w)
    anfold.testing.assert_close(jit(derivatives)(Cube.apply, checkpoint, x, w), expected)


def test_writes_to_arguments_and_to_new_tensors(compare):
    def code(lib, x, y):
        def f(row, target):
            made = lib.zeros_like(row)
            made[1:] = row[:-1]
            made[0] += 2
            target.mul_(row)
            return made

        return lib.vmap(f, (0, 1))(x, y), y

    compare(code, (2, 3), (3, 2))


def test_a_jitted_function_inside_is_compiled_once():
    inner = anfold.jit(lambda x, w: (x @ w).tanh())
    x, w = anfold.randn(2, 4, 3), anfold.randn(3, 3, requires_grad=True)
    traces = anfold.stats()["traces"]
    for _ in range(2):
        got = anfold.vmap(anfold.vmap(lambda row: inner(row, w) * 2))(x)
    assert anfold.stats()["traces"] == traces + 1
    expected = (x @ w).tanh() * 2
    anfold.testing.assert_close(got, expected)
    anfold.testing.assert_close(*[anfold.autograd.grad(y.sum(), w) for y in (got, expected)])


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_randomness(jit, chunk_size):
    def noise(x):
        return anfold.nn.functional.dropout(x) + anfold.rand(16)

    def draws(x):
        return [anfold.vmap(noise, randomness=kind, chunk_size=chunk_size)(x) for kind in ("same", "same", "different")]

    same, again, different = jit(draws)(anfold.ones(4, 16))
    assert [len({tuple(row) for row in each.tolist()}) for each in (same, different)] == [1, 4]
    assert not anfold.equal(same, again)
    with pytest.raises(RuntimeError, match="randomness='different'"):
        jit(anfold.vmap(noise))(anfold.ones(4, 16))


def test_draws_by_rejection():
    rates = anfold.tensor([1.0, 1e4, 1e4]).unsqueeze(1).expand(3, 50)
    counts = anfold.vmap(anfold.poisson, randomness="different")(rates)
    assert counts[0].max() < 20 and counts[1:].min() > 9000 and not anfold.equal(counts[1], counts[2])
    with pytest.raises(RuntimeError, match="cannot share a draw"):
        anfold.vmap(anfold.poisson, randomness="same")(rates)


@pytest.mark.parametrize(
    "read", [lambda x: x[0].item(), lambda x: bool(x.sum() > 0), str, anfold.Tensor.numpy, anfold.nonzero, list]
)
def test_reading_a_batched_value_is_refused(jit, read):
    with pytest.raises(RuntimeError, match="cannot read the values of a batched tensor"):
        jit(anfold.vmap(lambda x: str(read(x * 2))))(anfold.ones(2, 3))


@pytest.mark.parametrize("write", [lambda t, x: t.add_(x), lambda t, x: t.add_(1)[1:].copy_(x[1:])])
def test_a_batched_write_into_a_shared_tensor_is_refused(jit, write):
    shared = anfold.zeros(3)
    with pytest.raises(RuntimeError, match="tensor that all samples share"):
        jit(anfold.vmap(lambda x: write(shared, x)))(anfold.full((2, 3), 5.0))
    assert shared.max().item() <= 1


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x.tolist(), lambda x: x[0] * 2, anfold.jit(anfold.exp)])
def test_an_escaped_tensor_is_refused(jit, use):
    kept = []
    jit(anfold.vmap(lambda x: kept.append(x * 2) or x))(anfold.ones(2, 3))
    for attempt in (lambda: use(kept[0]), lambda: anfold.vmap(lambda x: x + kept[0])(anfold.ones(2, 3))):
        with pytest.raises(RuntimeError, match="has escaped"):
            attempt()


def hooked(x):
    (y := x * 2).register_hook(lambda gradient: gradient * 0)
    return y


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: anfold.vmap(anfold.add)(x, x.T), ValueError, r"same size, above 0, got \[2, 3\]"),
        (lambda x: anfold.vmap(anfold.exp)(x[:0]), ValueError, "above 0"),
        (lambda x: anfold.vmap(anfold.exp, None)(x), ValueError, "no tensor to map over"),
        (lambda x: anfold.vmap(anfold.exp, 2)(x), ValueError, "axis 2 of a tensor of shape"),
        (lambda x: anfold.vmap(anfold.exp, (0, 0))(x), ValueError, "nested as the arguments"),
        (lambda x: anfold.vmap(anfold.add)(x, 1), ValueError, "cannot map over"),
        (lambda x: anfold.vmap(anfold.exp, 0, 2)(x), IndexError, "out_dims names axis 2"),
        (lambda x: anfold.vmap(anfold.exp, 0, None)(x), ValueError, "out_dims is None"),
        (lambda x: anfold.vmap(len)(x), ValueError, "must return tensors"),
        (lambda x: anfold.vmap(anfold.exp, randomness="any"), RuntimeError, "randomness must be"),
        (lambda x: anfold.vmap(anfold.exp, chunk_size=0), ValueError, "chunk_size"),
        (lambda x: anfold.vmap(lambda a: a + a[:2])(x), RuntimeError, r"\[3\] and \[2\]"),
        (lambda x: anfold.vmap(lambda a: a.sum().backward())(x.requires_grad_()), RuntimeError, "Use func.grad"),
        (lambda x: anfold.vmap(lambda a, b: a.add_(1) + b)(x, x), RuntimeError, "shares its memory"),
        (lambda x: anfold.vmap(hooked)(x.requires_grad_()), NotImplementedError, "a hook"),
    ],
)
def test_misuse(call, kind, message):
    with pytest.raises(kind, match=message):
        call(anfold.ones(2, 3))
