import itertools
import operator
from math import inf, nan

import numpy as np
import pytest
import torch

import anfold

NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def operands(fw):
    shaped = [fw.tensor(data, dtype=getattr(fw, name)) for name in NAMES for data in (1, [1])]
    return [*shaped, True, 2, 2.5]


def test_result_type_of_every_pair():
    pairs = zip(itertools.product(operands(anfold), repeat=2), itertools.product(operands(torch), repeat=2))
    for ours, theirs in pairs:
        assert anfold.result_type(*ours).name == str(torch.result_type(*theirs)).removeprefix("torch."), theirs


MIXED = {
    "int and float number": lambda fw: fw.tensor([1, 2]) * 2.5,
    "int by int": lambda fw: fw.tensor([1, 2]) / fw.tensor([4, 0]),
    "0-d double": lambda fw: fw.tensor([1.5]) + fw.tensor(1.0, dtype=fw.float64),
    "uint8 and int8": lambda fw: fw.tensor([200], dtype=fw.uint8) + fw.tensor([100], dtype=fw.int8),
    "bools": lambda fw: [fw.tensor([True, False]) + True, fw.tensor([True, False]) * 3, fw.tensor([True]).sum()],
    "half by a large number": lambda fw: fw.tensor([1e-3], dtype=fw.float16) * 1e5,
    "half equals a number": lambda fw: fw.tensor([0.1], dtype=fw.float16) == 0.1,
    "bfloat16 is rounded once": lambda fw: fw.tensor([3.0, 7.0], dtype=fw.bfloat16) / 0.3,
    "NumPy numbers": lambda fw: [fw.ones(2) * np.float64(0.1), np.float32(2) * fw.ones(2), fw.arange(2) + np.int32(1)],
    "NumPy array": lambda fw: fw.ones(2) + np.arange(2.0),
    "where": lambda fw: [fw.where(fw.tensor([True, False]), 1, 0.5), fw.where(fw.tensor(True), fw.arange(2), 7)],
    "clamp": lambda fw: [fw.arange(4).clamp(0.5, 2), fw.tensor([nan, 3.0]).clamp(max=1)],
    "cat": lambda fw: fw.cat([fw.arange(2), fw.ones(1)]),
    "integer powers": lambda fw: [fw.arange(-2, 3) ** 5, 3 ** fw.arange(4), fw.arange(-1, 3) ** fw.tensor([-3])],
    "simple powers": lambda fw: [fw.tensor([0.0, 2.0, -3.0]) ** p for p in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2)],
    "floor division": lambda fw: [fw.tensor([1.0, -7.5, inf, 3]) // fw.tensor([0.1, 2, 2, 0]), -fw.arange(5) // 2],
    "remainder": lambda fw: [fw.tensor([-7.5, 7.5]) % 2, fw.tensor([-7, 7]).fmod(2), 7 % fw.tensor([-2, 2])],
    "bits": lambda fw: [fw.arange(4) << 2, ~fw.arange(2), 6 & fw.arange(4), fw.tensor([-8]) >> 1],
    "in place keeps the dtype": lambda fw: fw.ones(2).add_(fw.ones(2, dtype=fw.float64), alpha=2),
    "data": lambda fw: [fw.tensor(x) for x in ([1, 2.5], [True, 2], [], [[]], [np.float64(1)], np.ones(1, "i2"))],
    "data with tensors": lambda fw: fw.tensor([fw.tensor(1.5), 2, fw.ones(1)]),
    "ranges": lambda fw: [fw.arange(0, 1, 0.3), fw.arange(5, 0, -2), fw.linspace(0, 10, 4, dtype=fw.int64)],
}


@pytest.mark.parametrize("name", MIXED)
def test_mixed_operands(name, agree, jit):
    agree(MIXED[name], jit)


@pytest.mark.parametrize("name", ["log2", "log10", "asinh", "acosh", "atanh", "erfinv", "digamma", "sinc", "logit"])
def test_composed_functions_keep_their_precision(name, agree):
    values = [0.0, 1e-20, 1e-5, -0.3, 0.6, 0.999999, 1.0, -1.0, 1.0001, -2.5, 7.5, 1e30, inf, -inf, nan]
    values = [value for value in values if name != "sinc" or abs(value) < 0.7]
    agree(lambda fw: getattr(fw, name)(fw.tensor(values, dtype=fw.float64)), rtol=1e-9)


def test_logarithms_are_exact_at_powers():
    assert anfold.tensor([2.0**n for n in range(-30, 31)]).log2().tolist() == list(range(-30, 31))
    assert anfold.tensor([10.0**n for n in range(10)]).log10().tolist() == list(range(10))


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, anfold.fmod])
def test_integer_division_by_zero(divide, jit):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        jit(lambda a, b: divide(a, b))(anfold.tensor([1, 2]), anfold.tensor([1, 0]))


def test_default_dtype():
    anfold.set_default_dtype(anfold.float64)
    try:
        assert {x.dtype for x in (anfold.tensor(1.0), anfold.rand(1), anfold.arange(2) / 2)} == {anfold.float64}
    finally:
        anfold.set_default_dtype(anfold.float32)


@pytest.mark.parametrize("name", NAMES[1:])
def test_limits(name):
    kind, fields = ("finfo", "bits eps max min tiny resolution") if "float" in name else ("iinfo", "bits max min")
    ours, theirs = (getattr(fw, kind)(getattr(fw, name)) for fw in (anfold, torch))
    assert operator.attrgetter(*fields.split())(ours) == operator.attrgetter(*fields.split())(theirs)
