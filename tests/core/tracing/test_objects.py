"""The objects round a jitted function: its containers, their classes, and which very tensors it gets."""

import collections
import copy
import dataclasses
import functools
import itertools
import operator
import os
import queue
from types import SimpleNamespace

import numpy as np
import pytest

import anfold as af
from anfold import nn

T = af.tensor


def test_keys_that_are_equal_but_not_alike():
    f = af.jit(lambda entries: T(*entries))
    assert [f({key: 0}).dtype for key in (1, 1.0, True, (1,), (1.0,))] == [
        af.int64,
        af.float32,
        af.bool,
        af.int64,
        af.float32,
    ]


@dataclasses.dataclass
class Output(collections.OrderedDict):
    loss: object = None
    logits: object = None

    def __post_init__(self):
        self["loss"] = self.loss


class OwnAttributes(dict):
    def __init__(self, x):
        self.__dict__ = self
        self.loss = x


def test_subclasses_of_dict_come_back_whole():
    f = af.jit(lambda x: (Output(x * 2, x * 3), OwnAttributes(x * 2), collections.Counter(loss=x * 2)))
    for k in (1, 2):
        output, own, counter = f(T(k))
        assert output.loss is output["loss"] and list(output) == ["loss"] and vars(own) is own
        assert [x.item() for x in (output.loss, own.loss, counter["loss"], output.logits)] == [2 * k] * 3 + [3 * k]


class Weighted(dict):
    weight = 1


@dataclasses.dataclass
class Batch:
    x: object
    weight = 1


@pytest.mark.parametrize("kind", [Weighted, Batch])
def test_an_argument_keeps_attributes_that_are_no_entry_or_field(kind):
    f = af.jit(lambda batch: (batch["x"] if kind is Weighted else batch.x) * batch.weight)
    for weight in (2, 3):
        batch = kind(x=T(1))
        batch.weight = weight
        assert f(batch).item() == weight


def test_attributes_put_on_tensors(jit):
    layer = nn.Linear(1, 1, bias=False)

    @jit
    def f(x):
        for parameter in layer.parameters():
            if not hasattr(parameter, "total"):
                parameter.total = af.zeros(())
            parameter.total = parameter.total + x
        y = x * 2
        x.seen, y.origin = True, x * 3
        return y

    for k in (1, 2, 3, 4):
        x = T(float(k))
        assert (f(x).origin.item(), x.seen, layer.weight.total.item()) == (3 * k, True, k * (k + 1) / 2)


@pytest.mark.parametrize("key", [lambda x: x, lambda x: id(x)])
def test_state_that_is_keyed_by_the_argument(key, jit):
    a, b, stranger = T(1.0), T(10.0), T(100.0)
    totals = {key(a): af.zeros(()), key(b): af.zeros(())}
    strict = jit(lambda x: totals[key(x)].add_(x) + 0)
    assert [strict(x).item() for x in (a, b, a, b)] == [1, 10, 2, 20]
    lenient = jit(lambda x: x + totals.get(key(x), 0))
    assert [lenient(x).item() for x in (stranger, a, stranger, b, a)] == [100, 3, 100, 30, 3]


def test_an_argument_that_becomes_a_key(jit):
    a, b, totals = T(1.0), T(10.0), {}

    @jit
    def f(x):
        totals[x] = totals.get(x, 0) + x

    for x in (a, b, a, b, a):
        f(x)
    assert [totals[a].item(), totals[b].item(), len(totals)] == [3, 20, 2]


def test_is_tells_arguments_apart():
    w, a, b = T(1), T(1), T(1)
    f, before = af.jit(lambda p, q: p * ((p is q) + 2 * (p is w))), af.stats()["traces"]
    assert [f(*pair).item() for pair in [(a, b), (a, a), (w, b), (b, a), (b, b), (w, a)]] == [0, 1, 2] * 2
    assert af.stats()["traces"] == before + 3


def test_another_class_or_another_forward(monkeypatch):
    class Mine(nn.ReLU):
        pass

    model = nn.Sequential(Mine())
    f = af.jit(lambda x: model(x))
    found = [f(T(-3.0)).item()]
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs())
    found.append(f(T(-3.0)).item())
    Mine.forward = lambda self, x: x * 2
    found.append(f(T(-3.0)).item())
    model[0].__class__ = nn.Softsign
    assert [*found, f(T(-3.0)).item()] == [0, 3, -6, -0.75]


def test_getters_made_outside():
    config = SimpleNamespace(inner=SimpleNamespace(scale=1), shift=lambda: 0)
    scale, shift = operator.attrgetter("inner.scale"), operator.methodcaller("shift")
    f = af.jit(lambda x: x * scale(config) + shift(config))
    assert f(T(1)).item() == 1
    config.inner.scale = 2
    assert f(T(1)).item() == 2
    config.shift = lambda: 5
    assert f(T(1)).item() == 7


def test_an_environment_variable(monkeypatch):
    monkeypatch.delenv("SCALE", raising=False)
    f = af.jit(lambda x: x * int(os.getenv("SCALE", "1")))
    assert f(T(1)).item() == 1
    monkeypatch.setenv("SCALE", "2")
    assert f(T(1)).item() == 2 and f._retrace_reasons[0].startswith("os.environ['SCALE'] changed")


def test_each_call_takes_from_a_queue():
    batches = queue.Queue()
    f = af.jit(lambda: batches.get() * 2)
    for k in range(3):
        batches.put(T(k))
        assert f().item() == 2 * k and batches.empty()


def test_shapes_of_what_is_not_otherwise_read():
    tensor, array = af.ones(1), np.zeros(4)
    f = af.jit(lambda x: x * len(tensor) * len(array))
    assert f(T(1)).item() == 4
    tensor.data = af.ones(3)
    assert f(T(1)).item() == 12
    array.resize((2, 2), refcheck=False)
    assert f(T(1)).item() == 6


def rotate(state, x):
    oldest = next(iter(state.recent))
    state.recent.move_to_end(oldest)
    return state.recent[oldest] + x


def put_back(state, x):
    oldest = next(iter(state.plain))
    state.plain[oldest] = state.plain.pop(oldest) + x
    return state.plain[oldest] + 0


def window(state, x):
    state.last += [x + 1]
    state.last = state.last[-2:]
    return sum(state.last)


@pytest.mark.parametrize("function", [rotate, put_back, window])
def test_containers_that_are_reordered_or_cut(function):
    eager = SimpleNamespace(recent=collections.OrderedDict(a=T(10), b=T(20)), plain={"a": T(10), "b": T(20)}, last=[])
    state = copy.deepcopy(eager)
    f = af.jit(lambda x: function(state, x))
    for k in range(6):
        assert f(T(k)).item() == function(eager, T(k)).item()
        assert (list(state.recent), list(state.plain)) == (list(eager.recent), list(eager.plain))


def test_an_offset_that_differs_between_calls_is_refused():
    table = af.ones(3, 2)
    assert af.jit(lambda: table[1].storage_offset())() == 2
    for function in (lambda i: table[i].storage_offset(), lambda i: i.storage_offset()):
        with pytest.raises(RuntimeError, match=r"storage_offset.*not known"):
            af.jit(function)(T(1))


@pytest.mark.parametrize(
    "hold",
    [
        lambda it: lambda its={"a": it}: sum(next(its[key]) for key in its),
        lambda it: lambda its=(it,): sum(map(next, its)),
        lambda it: functools.partial(next, it),
        lambda it: it.__next__,
    ],
)
def test_an_iterator_that_no_name_leads_to(hold):
    draw = hold(itertools.count())
    f = af.jit(lambda x: x * draw())
    assert [f(T(1)).item() for _ in range(3)] == [0, 1, 2]


def test_an_iterator_that_a_module_only_keeps_costs_no_trace():
    model = nn.ReLU()
    model.batches = itertools.count()
    f = af.jit(model)
    assert [f(T(k)).item() for k in (1.0, 2.0)] == [1, 2] and not f._retrace_reasons


def test_a_replaced_tuple_that_has_another_name():
    start = (T(1), T(2))
    state = SimpleNamespace(pair=start)

    @af.jit
    def f():
        state.pair = (state.pair[0] + start[0], state.pair[1] + start[1])

    for _ in range(3):
        f()
    assert [x.item() for x in state.pair] == [4, 8]


def test_a_class_from_a_file_that_was_never_imported():
    names = {"__name__": "not_imported"}
    exec("class Settings:\n    scale = 1\n", names)
    settings = names["Settings"]
    f = af.jit(lambda x: x * settings.scale)
    assert f(T(1)).item() == 1
    settings.scale = 2
    assert f(T(1)).item() == 2


def test_tensors_that_overlap_through_numpy_are_refused_if_one_is_written():
    array = np.zeros(4, np.float32)
    f = af.jit(lambda a, b: a.add_(1) + b)
    assert f(af.from_numpy(array[::2]), af.from_numpy(array[1::2])).tolist() == [1, 1]
    first, second = af.from_numpy(array[:2]), af.from_numpy(array[1:3])
    for call in (lambda: f(first, second), af.jit(lambda: first.add_(1) + second)):
        with pytest.raises(RuntimeError, match="shares memory with another"):
            call()
    assert array.tolist() == [1, 0, 1, 0]
    assert af.jit(lambda: first + second)().tolist() == [1, 1]
