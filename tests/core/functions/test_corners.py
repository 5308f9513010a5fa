"""Functions in corners where a wrong result would pass unnoticed."""

import math

import pytest

import anfold

NAN = math.nan
PROGRAMS = {
    "arange of integers with fractional bounds": lambda fw: [
        fw.arange(0.5, 3.7, dtype=fw.int64),
        fw.arange(0.5, 4, 1.5, dtype=fw.int32),
    ],
    "linspace of integers with fractional ends": lambda fw: fw.linspace(-3.7, 3.7, 6, dtype=fw.int32),
    "isclose of large integers": lambda fw: fw.tensor([2**60 + 1]).isclose(fw.tensor([2**60]), 0, 0),
    "ldexp beyond the range of a power": lambda fw: fw.ldexp(
        fw.tensor([0, 1e-300, 1e300], dtype=fw.float64), fw.tensor([5000, 1500, -1500])
    ),
    "addmm without its product": lambda fw: fw.addmm(fw.ones(2, 2), fw.full((2, 2), NAN), fw.ones(2, 2), alpha=0),
    "einsum counts": lambda fw: [fw.einsum("i->", fw.full((2,), 100).to(dtype)) for dtype in (fw.bool, fw.int8)],
    "vecdot of halves": lambda fw: fw.linalg.vecdot(fw.tensor([300.0, -300]).half(), fw.full((2,), 300).half()),
    "where with a number too large": lambda fw: fw.where(fw.tensor([True, False]), fw.ones(2).half(), -1e9),
    "out decides the dtype": lambda fw: [
        fw.sum(fw.tensor([2**-40, 1]), 0, out=fw.zeros((), dtype=fw.float64)) - 1,
        fw.full((1,), 0.1, out=fw.zeros(1, dtype=fw.float64)) == 0.1,
        fw.ones(2, out=fw.zeros(2, dtype=fw.int64)),
    ],
    "out keeps the names": lambda fw: fw.max(fw.eye(2), 0, out=(fw.zeros(2), fw.zeros(2).long())).indices,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_corners(name, agree, jit):
    agree(PROGRAMS[name], jit)


def test_tensordot_with_a_count_in_a_tensor(agree):
    agree(lambda fw: fw.tensordot(fw.ones(2, 3), fw.ones(3), fw.tensor([1])))


REFUSED = {
    "is zero in int64": lambda: anfold.arange(0, 3, 0.5, dtype=anfold.int64),
    "x or dx": lambda: anfold.trapezoid(anfold.ones(2), anfold.ones(2), dx=2),
    "keepdim needs a dim": lambda: anfold.ones(2).median(keepdim=True),
    "range of float16": lambda: anfold.randint(2**30, (1,), dtype=anfold.float16),
    "__torch_function__": lambda: type("Logged", (anfold.Tensor,), {"__torch_function__": print}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_ignored_is_refused(message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        REFUSED[message]()


def test_a_write_that_the_gradient_would_miss_is_refused(jit):
    def program(x):
        y = x * 1
        with anfold.no_grad():
            part = y[:1]
            part.add_(1)
        part[0].mul_(2)

    with pytest.raises(RuntimeError, match="taken under no_grad"):
        jit(program)(anfold.ones(2, requires_grad=True))


def test_a_frozen_tensor_keeps_its_hooks(agree, jit):
    def program(fw):
        x = fw.ones(2, requires_grad=True)
        handle = x.register_hook(lambda grad: grad * 10)
        x.requires_grad_(False).requires_grad_().sum().backward()
        hooked, x.grad, x.data = x.grad, None, x.data.double()
        handle.remove()
        x.sum().backward()
        return hooked, x.grad

    agree(program, jit)


def test_a_frozen_tensor_keeps_its_place_in_earlier_histories(agree):
    def program(fw):
        x = fw.ones(2, requires_grad=True)
        earlier = x * 2
        return fw.autograd.grad((earlier + x.requires_grad_(False).requires_grad_()).sum(), x)

    agree(program)


def test_a_gradient_follows_a_change_of_dtype_but_not_of_shape():
    x = anfold.ones(2, requires_grad=True)
    loss = x.sum()
    x.data = x.data.double()
    loss.backward()
    assert (x.grad.dtype, x.grad.tolist()) == (anfold.float64, [1, 1])
    x.data = x.data.repeat(3, 1)
    with pytest.raises(RuntimeError, match="a tensor became"):
        x.sum().backward()


def test_random_with_one_bound():
    x = anfold.zeros(200, dtype=anfold.int8)
    assert x.random_(125, None).unique().tolist() == [125, 126, 127]
    assert x.random_(2).unique().tolist() == x.random_(to=2).unique().tolist() == [0, 1]


def test_equal_updates_to_one_place_all_count(jit):
    def program():
        places, updates = anfold.zeros(1, dtype=anfold.int64).expand(9), anfold.ones(1).expand(9)
        return anfold.ones(2).scatter_add(0, places, updates), anfold.ones(2).index_add(0, places, updates)

    assert [each.tolist() for each in jit(program)()] == [[10, 1], [10, 1]]


def test_erfinv_in_float32_from_end_to_end():
    x = anfold.cat([anfold.linspace(-1, 1, 20_001), 1 - anfold.logspace(-7.2, -2, 999), anfold.logspace(-30, -2, 99)])
    anfold.testing.assert_close(x.erfinv(), x.double().erfinv().float(), rtol=5e-7, atol=0)


def test_powers_and_logarithms_are_exact_at_whole_exponents():
    exponents = anfold.arange(-149.0, 128)
    assert exponents.exp2().tolist() == [2.0**n for n in range(-149, 128)]
    assert exponents.exp2().log2().tolist() == exponents.tolist()
    assert anfold.tensor([10.0**n for n in range(-37, 39)]).log10().tolist() == list(range(-37, 39))
