"""Many calls of random functions give what eager mode gives, and the fuzzer would notice a wrong match."""

import random

import pytest
import torch
from fuzz import histories
from fuzz.interpreting import interpreted

import anfold
from anfold._core.tracing.paths import PathNode


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_histories(first):
    for seed in range(first, first + 20):
        histories.check_seed(seed)


def test_histories_on_pytorchs_tensors():
    for seed in range(30):
        histories.check_seed(seed, torch)


def test_the_interpreter_takes_the_place_of_the_compiler():
    f, x = anfold.jit(lambda x: x.exp_()), anfold.zeros(2) + 0
    address = x.data_ptr()
    with interpreted():
        f(x)
    assert x.tolist() == [1, 1] and x.data_ptr() == address and not anfold.explain(f).kernels


@pytest.mark.parametrize(
    "blurred", [lambda key: (*key[:3], len(key)), lambda key: (*key[:2], *key[3:])], ids=["operands", "gradients"]
)
def test_a_wrong_match_is_found(monkeypatch, blurred):
    class Careless(dict):
        def get(self, key):
            return super().get(blurred(key) if type(key) is tuple else key)

        def setdefault(self, key, node):
            return super().setdefault(blurred(key) if type(key) is tuple else key, node)

    def build(node, *args):
        careful(node, *args)
        node.children = Careless()

    def shows_a_wrong_value(seed):
        try:
            histories.check(*histories.generate(random.Random(seed)), compiled=False)
        except Exception as failure:  # a wrong match can also crash, but the silent kind is the one to prove
            return isinstance(failure, histories.Mismatch)

    careful = PathNode.__init__
    monkeypatch.setattr(PathNode, "__init__", build)
    assert any(map(shows_a_wrong_value, range(60)))
