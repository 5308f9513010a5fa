"""Python state that a jitted function must not freeze."""

import array
import collections
import contextvars
import cProfile
import dataclasses
import functools
import itertools
import math
import numbers
import random
import sys
import threading
import weakref
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest

import anfold as af
from anfold import nn

T = af.tensor
SCALE = 1


def traces():
    return af.stats()["traces"]


def test_python_arguments():
    f, before = af.jit(lambda x, s: 1 / (x * s)), traces()
    assert [f(T(1.0), s).item() for s in (2.0, 4.0, 2.0, 0.0, -0.0)] == [0.5, 0.25, 0.5, math.inf, -math.inf]
    assert all(math.isnan(f(T(1.0), float("nan")).item()) for _ in range(2))
    assert traces() == before + 5
    add = af.jit(lambda x, s: x + s)
    assert [add(T(True), s).dtype for s in (True, 1, 1.0)] == [af.bool, af.int64, af.float32]


def scaled_by_global(x):
    return x * SCALE


def test_a_global_of_a_function_called_inside(monkeypatch):
    f = af.jit(lambda x: scaled_by_global(x))
    assert f(T(1)).item() == 1
    monkeypatch.setitem(globals(), "SCALE", 4)
    assert f(T(1)).item() == 4 and f._retrace_reasons == ["SCALE changed from 1 to 4"]


def test_a_variable_of_an_enclosing_scope():
    def make():
        scale = 1

        def set_scale(value):
            nonlocal scale
            scale = value

        return lambda x: x * scale, set_scale

    (first, set_first), (second, set_second) = make(), make()
    f = af.jit(lambda x: first(x) + 10 * second(x))
    assert f(T(1)).item() == 11
    set_second(2)
    assert f(T(1)).item() == 21
    set_first(3)
    assert f(T(1)).item() == 23


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int = 1


class Settings:
    def __init__(self):
        self.scale = 1

    @property
    def computed(self):
        return self.scale

    def method(self):
        return self.scale


def through_a_local(holder):
    (inner,) = [holder]
    return inner.scale


def set_scale(holder):
    holder.scale = 5


def tagged():
    tensor = T(0)
    tensor.scale = 1
    return tensor


def test_attributes_that_the_user_put_on_an_argument():
    f, x = af.jit(lambda x: x + getattr(x, "scale", 0)), tagged()
    assert (f(T(0)).item(), f(x).item()) == (0, 1)


def set_first(holder):
    holder[0] = 5


def optional_through_a_local(holder):
    local = holder
    return getattr(local, "scale", 1)


def caught(holder):
    local = holder
    try:
        return local.scale
    except AttributeError:
        return 1


def matched(holder):
    match holder:
        case SimpleNamespace(scale=found):
            return found


def imported(_):
    from imported_settings import scale

    return scale


def importable():
    module = sys.modules["imported_settings"] = ModuleType("imported_settings")
    module.scale = 1
    return module


def with_view(make, view):
    def made():
        target = make()
        return SimpleNamespace(target=target, view=view(target))

    return made


def reloadable(scale=1):
    return scale


def subclass(base, **attributes):
    return lambda: type("Subclass", (base,), attributes)()


NAME = "scale"


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (Settings, lambda s: s.scale, set_scale),
        (Settings, lambda s: s.computed, set_scale),
        (Settings, lambda s: s.method(), set_scale),
        (Settings, lambda s: getattr(s, "scale", None), set_scale),
        (Settings, through_a_local, set_scale),
        (Settings, lambda s: max(vars(s).values()), set_scale),
        (lambda: collections.UserDict({0: 1}), lambda s: s[0], set_first),
        (lambda: [tagged()], lambda s: s[0].scale, lambda s: set_scale(s[0])),
        (Slotted, lambda s: s.scale, set_scale),
        (Slotted, through_a_local, set_scale),
        (lambda: type("Class", (), {"scale": 1}), lambda s: s.scale, set_scale),
        (lambda: type("Class", (), {"scale": 1})(), lambda s: s.scale, set_scale),
        (lambda: type("Class", (), {"scale": 1})(), lambda s: s.scale, lambda s: set_scale(type(s))),
        (lambda: SimpleNamespace(a=SimpleNamespace(scale=1)), lambda s: s.a.scale, lambda s: set_scale(s.a)),
        (lambda: [Settings()], lambda s: sum(each.scale for each in s), lambda s: set_scale(s[0])),
        (lambda: {0: 1}, lambda s: s[0], set_first),
        (dict, lambda s: s.get(0, 1), set_first),
        (lambda: [1], lambda s: s[0], set_first),
        (lambda: [1], sum, lambda s: s.append(4)),
        (lambda: {1}, max, lambda s: s.add(5)),
        (lambda: np.ones(1, np.int64), lambda s: T(s)[0], set_first),
        (lambda: functools.partial(through_a_local, Settings()), lambda s: s(), lambda s: set_scale(s.args[0])),
        (SimpleNamespace, lambda s: getattr(s, "scale", 1), set_scale),
        (SimpleNamespace, lambda s: 1 + 4 * hasattr(s, "scale"), set_scale),
        (SimpleNamespace, optional_through_a_local, set_scale),
        (SimpleNamespace, caught, set_scale),
        (lambda: T(0), lambda s: getattr(s, "scale", 1), set_scale),
        (Settings, lambda s: getattr(s, NAME), set_scale),
        (Settings, lambda s: getattr(s, f"sca{NAME[3:]}"), set_scale),
        (lambda: SimpleNamespace(scale=1), matched, set_scale),
        (importable, imported, set_scale),
        (threading.local, lambda s: getattr(s, "scale", 1), set_scale),
        (threading.Event, lambda s: 1 + 4 * s.is_set(), lambda s: s.set()),
        (lambda: contextvars.ContextVar("scale"), lambda s: s.get(1), lambda s: s.set(5)),
        (lambda: bytearray([1]), lambda s: s[0], set_first),
        (lambda: array.array("q", [1]), lambda s: s[0], set_first),
        (lambda: collections.OrderedDict({1: 0, 5: 0}), lambda s: next(iter(s)), lambda s: s.move_to_end(1)),
        (lambda: {Settings(): 0}, lambda s: sum(key.scale for key in s), lambda s: set_scale(*s)),
        (lambda: np.array([Settings()]), lambda s: s[0].scale, lambda s: set_scale(s[0])),
        (with_view(lambda: {0: 1}, MappingProxyType), lambda s: s.view[0], lambda s: set_first(s.target)),
        (with_view(lambda: {0: 1}, dict.values), lambda s: sum(s.view), lambda s: set_first(s.target)),
        (with_view(Settings, weakref.ref), lambda s: s.view().scale, lambda s: set_scale(s.target)),
        (lambda: functools.partial(sum, [1]), lambda s: s(), lambda s: set_first(s.args[0])),
        (subclass(dict, scale=1), through_a_local, set_scale),
        (subclass(nn.Module, scale=1), through_a_local, lambda s: set_scale(type(s))),
        (lambda: reloadable, lambda s: s(), lambda s: setattr(s, "__defaults__", (5,))),
    ],
)
def test_state_behind_attributes_and_subscripts(make, read, change):
    holder = make()
    f, before = af.jit(lambda x: x * read(holder)), traces()
    assert [f(T(1)).item() for _ in range(2)] == [1, 1]
    change(holder)
    assert [f(T(1)).item() for _ in range(2)] == [5, 5] and traces() == before + 2


def test_a_method_that_is_replaced_on_its_class():
    class Layer(nn.Module):
        def forward(self, x):
            return x

    f = af.jit(nn.Sequential(Layer()))
    assert f(T(1)).item() == 1
    Layer.forward = lambda self, x: x * 5
    assert f(T(1)).item() == 5


def test_writes_by_name_and_to_numpy_happen_on_every_call(jit):
    holder, elements = Settings(), np.zeros(1)
    by_name, to_numpy = jit(lambda: setattr(holder, NAME, 5)), jit(lambda: elements.fill(5))
    for _ in range(3):
        holder.scale = elements[0] = 1
        by_name(), to_numpy()
        assert holder.scale == elements[0] == 5


def test_a_branch_must_not_assign():
    holder, count = Settings(), 0

    def by_attribute():
        holder.scale = 5

    def by_variable():
        nonlocal count
        count = 5

    def to_its_own():
        set_scale(Settings())

    f = af.jit(lambda x, branch: af.cond(x < 0, branch, lambda: None))
    for branch in (by_attribute, by_variable):
        with pytest.raises(RuntimeError, match="in a branch of cond"):
            f(T(1), branch)
    f(T(1), to_its_own)
    assert (holder.scale, count) == (1, 0)


def test_what_the_function_does_not_read_causes_no_trace():
    settings, calls, table = Settings(), [], {"used": 1.5, "unused": 0}

    def helper(x, seen, counts):
        seen.append(x)
        counts.scale += 1
        return x * len(seen)

    @af.jit
    def f(x):
        calls.append(1)
        total = 0

        def count():
            nonlocal total
            total += 1

        count()
        return helper(x, [], Settings()) * settings.scale * table["used"] * total

    for step in range(3):
        settings.step, table["unused"], table["used"] = step, step, float("1.5")
        assert f(T(2.0)).item() == 3
    assert calls == [1]


def test_a_counter_that_the_function_reads_and_changes():
    state = SimpleNamespace(count=0)

    @af.jit
    def f(x):
        state.count += 1
        return x * state.count

    with pytest.warns(RuntimeWarning, match=r"traced again.*state\.count changed from 7 to 8"):
        assert [f(T(1)).item() for _ in range(10)] == list(range(1, 11))
    state.count = 8
    assert f(T(1)).item() == state.count == 9


def test_train_and_eval_return_to_their_programs():
    model = nn.Sequential(nn.Dropout(0.5))
    f, x, before = af.jit(lambda x: model(x)), af.ones(64), traces()
    for _ in range(3):
        model.train()
        assert f(x).tolist() != f(x).tolist()
        model.eval()
        assert f(x).tolist() == x.tolist()
    assert traces() == before + 2


def test_modes_that_the_functions_set_themselves():
    model = nn.Sequential(nn.Dropout(1.0))
    train, evaluate = af.jit(lambda x: model.train()(x)), af.jit(lambda x: model.eval()(x))
    before = traces()
    for _ in range(4):
        assert train(T(1.0)).item() == 0 and model[0].training
        assert evaluate(T(1.0)).item() == 1 and not model[0].training
    assert traces() == before + 3


def test_changes_to_a_module():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    f, x = af.jit(model), af.ones(1)
    f(x)
    model[0].weight = nn.Parameter(T([[-3.0]]))
    assert f(x).item() == -3
    handle = model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    assert f(x).item() == -6
    handle.remove()
    model.append(nn.LeakyReLU(0.5))
    assert f(x).item() == -1.5 and f(x).requires_grad
    with af.no_grad():
        assert not f(x).requires_grad
    model.requires_grad_(False)
    assert not f(x).requires_grad
    model.double()
    assert f(x.double()).dtype is af.float64


def stepper(optimizer, wrap, inside=lambda: None):
    (w,) = optimizer.param_groups[0]["params"]

    @wrap
    def step():
        inside()
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()

    return w, step


def test_the_settings_of_an_optimizer_are_read_on_every_call():
    def train(wrap):
        optimizer = af.optim.Adam([nn.Parameter(af.ones(2))])
        w, step = stepper(optimizer, wrap, lambda: [group["params"] for group in optimizer.param_groups])
        for k in range(1, 5):
            optimizer.param_groups[0].update(lr=0.1 / k, betas=(0.9 - 0.1 * k, 0.99))
            step()
        assert optimizer.param_groups[0]["lr"] == 0.025
        return w.tolist()

    before = traces()
    np.testing.assert_allclose(train(af.jit), train(lambda f: f), rtol=1e-5)
    assert traces() == before + 1


def test_a_rate_that_the_function_sets_or_reads(jit):
    w = nn.Parameter(af.zeros(()))
    optimizer = af.optim.SGD([w], lr=1.0)

    @jit
    def step(rate):
        for group in optimizer.param_groups:
            old, group["lr"] = group["lr"], rate
        optimizer.zero_grad()
        (w * 1).backward()
        optimizer.step()
        return old

    assert [step(rate) for rate in (1.0, 2.0, 2.0, 1.0, 2.0, 1.0)] == [1, 1, 2, 2, 1, 2]
    assert w.item() == -9


class HandWrittenAdam(af.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "betas": (0.9, 0.99), "warmup": 3})

    @af.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, mean=af.zeros_like(p), square=af.zeros_like(p))
                state["step"] += 1
                state["mean"].mul_(first).add_(p.grad, alpha=1 - first)
                state["square"] = second * state["square"] + (1 - second) * p.grad**2
                rate = group["lr"] * math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
                if state["step"] <= group["warmup"]:
                    rate = rate / 2
                p.addcdiv_(state["mean"], state["square"].sqrt() + 1e-8, value=-rate)


def test_a_setting_is_a_float_to_a_hand_written_optimizer(jit):
    class Picky(af.optim.Optimizer):
        def step(self):
            rate = self.param_groups[0]["lr"]
            return T(1.0) * (rate if isinstance(rate, float) and isinstance(rate, numbers.Real) else 0)

    optimizer = Picky([T(0.0)], {"lr": 1.0})
    step = jit(optimizer.step)
    for rate in (0.5, 0.25):
        optimizer.param_groups[0]["lr"] = rate
        assert step().item() == rate


def test_a_hand_written_optimizer():
    def train(wrap):
        optimizer = HandWrittenAdam([nn.Parameter(T([1.0, -2.0]))])
        w, step = stepper(optimizer, wrap)
        for _ in range(8):
            step()
            optimizer.param_groups[0]["lr"] *= 0.9
        state = optimizer.state[w]
        assert type(state["step"]) is int and state["step"] == 8
        return [x.tolist() for x in (w, state["mean"], state["square"])]

    before, sqrt = traces(), math.sqrt
    np.testing.assert_allclose(train(af.jit), train(lambda f: f), rtol=1e-5)
    assert traces() == before + 3  # without state, during the warm-up, and after it
    assert math.sqrt is sqrt


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        (None, lambda _: random.random()),
        (None, lambda _: np.random.rand()),
        (np.random.default_rng(0), lambda generator: generator.random()),
        (itertools.count(), lambda numbers: next(numbers)),
    ],
)
def test_draws_from_python_are_not_frozen(source, draw):
    f = af.jit(lambda x: x * draw(source))
    assert len({f(T(1.0)).item() for _ in range(3)}) == 3 and "draws from" in f._retrace_reasons[-1]


def test_an_object_that_the_function_stores_is_new_each_time():
    holder = SimpleNamespace(log=None)

    @af.jit
    def f():
        holder.log = []

    for _ in range(2):
        holder.log = None
        f()
        assert holder.log == []
        holder.log.append(1)


def test_a_log_on_a_module_causes_no_trace_unless_it_is_read():
    class Logging(nn.Module):
        def __init__(self, reads):
            super().__init__()
            self.calls, self.reads = [], reads

        def forward(self, x):
            self.calls.append(1)
            return x * self.count() if self.reads else x

        def count(self):
            return len(self.calls)

    for reads, expected in ((False, [1, 1, 1]), (True, [1, 2, 3])):
        f = af.jit(Logging(reads))
        assert [f(T(1)).item() for _ in range(3)] == expected and len(f.calls) == expected[-1]


def test_a_closure_for_an_eager_optimizer_is_traced_once():
    w = nn.Parameter(T([3.0, -2.0]))
    optimizer, before = af.optim.LBFGS([w], max_iter=3), traces()

    @af.jit
    def closure():
        optimizer.zero_grad()
        (loss := (w**4).sum()).backward()
        return loss

    losses = []
    for _ in range(3):
        optimizer.param_groups[0]["lr"] *= 0.9
        losses.append(optimizer.step(closure).item())
    assert losses[2] < losses[0] and traces() == before + 1


def test_check_mode_finds_state_that_no_guard_sees(tmp_path):
    file = tmp_path / "scale"
    file.write_text("1")
    f = af.jit(check=True)(lambda x: x * float(file.read_text()))
    assert [f(T(3.0)).item() for _ in range(2)] == [3, 3]
    file.write_text("2")
    with pytest.raises(RuntimeError, match=r"(?s)no guard sees.*1\.0.*2\.0.*test_guards\.py"):
        f(T(3.0))


def test_check_mode_passes_a_sound_training_step():
    w, step = stepper(af.optim.SGD([nn.Parameter(af.ones(1))], lr=0.25, momentum=0.0), af.jit(check=True))
    for _ in range(3):
        step()
    assert w.item() == 0.125


def test_the_warning_names_the_argument_that_keeps_changing():
    f = af.jit(lambda x, step: x)
    with pytest.warns(RuntimeWarning, match="argument 1 is now 8") as caught:
        for step in range(20):
            f(af.ones(1), step)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_profiler_is_restored():
    def profiler(*event):
        pass

    sys.setprofile(profiler)
    try:
        af.jit(lambda x: x + 1)(T(1))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    step = af.jit(af.grad(lambda x: x * x))
    assert cProfile.Profile().runcall(step, T(2.0)).item() == 4
