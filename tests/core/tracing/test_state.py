"""Tensors that a jitted function reads, writes, receives and returns."""

import copy
import dataclasses
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import anfold as af
from anfold import nn

T = af.tensor


def traces():
    return af.stats()["traces"]


def small_model():
    af.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 1))


def assert_same_state(first, second):
    for (name, x), y in zip(first.state_dict().items(), second.state_dict().values()):
        np.testing.assert_allclose(x.tolist(), y.tolist(), rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("zero_first", [True, False])
def test_a_training_step_is_one_program_and_equals_eager(zero_first):
    def train(wrap):
        model = small_model()
        optimizer = af.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        data = af.randn(24, 3)

        @wrap
        def step(x):
            if zero_first:
                optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad()
            return loss

        return model, [step(data[start : start + 6]).item() for start in range(0, 24, 6)]

    before = traces()
    (eager, expected), (compiled, losses) = train(lambda f: f), train(af.jit)
    assert traces() == before + 1
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_same_state(eager, compiled)
    assert (compiled[0].weight.grad is None) != zero_first


def test_gradients_accumulate_across_calls(jit):
    w = af.ones(2, requires_grad=True)
    add = jit(lambda x: (w * x).sum().backward())
    before = traces()
    for _ in range(3):
        w.grad = None
        add(T([1.0, 2.0]))
        grad = w.grad
        add(T([10.0, 20.0]))
        assert w.grad is grad and grad.tolist() == [11, 22]
    assert traces() - before <= 2


def test_a_jitted_update_after_an_eager_backward():
    w = nn.Parameter(af.zeros(2))
    optimizer = af.optim.SGD([w], lr=1.0)
    update, before = af.jit(optimizer.step), traces()
    for scale in (1.0, 2.0, 3.0):
        optimizer.zero_grad()
        (w * scale).sum().backward()
        update()
    assert w.tolist() == [-6, -6] and traces() == before + 1


def test_state_keeps_its_address_and_other_holders_keep_their_value():
    count = af.zeros(4) + af.arange(4)
    tick = af.jit(lambda: count.add_(1))
    assert tick() is count
    address, copied, view = count.data_ptr(), count.clone(), count[1:]
    tick()
    assert count.data_ptr() == address
    assert (copied.tolist(), view.tolist()) == ([1, 2, 3, 4], [3, 4, 5])


def test_a_returned_copy_of_state_is_left_alone(jit):
    count = af.zeros(2)
    tick = jit(lambda: (count.clone(), count.add_(1).clone()))
    kept = [tick() for _ in range(3)]
    assert [(old[0].item(), new[0].item()) for old, new in kept] == [(0, 1), (1, 2), (2, 3)]


def test_writes_reach_memory_shared_with_numpy(jit):
    state, argument = np.ones(2, np.float32), np.ones(2, np.float32)
    shared = af.from_numpy(state)
    f = jit(lambda x: (shared.clone(), shared.add_(x.mul_(2)))[0])
    first = f(af.from_numpy(argument))
    state += 10
    f(af.from_numpy(argument))
    assert (first.tolist(), state.tolist(), argument.tolist()) == ([1, 1], [17, 17], [4, 4])


def test_a_tensor_made_inside_starts_afresh(jit):
    f = jit(lambda x: T([1.0, 2.0]).add_(x))
    assert [f(af.ones(2)).tolist() for _ in range(2)] == [[2, 3]] * 2


def test_overwriting_an_argument_with_its_transpose(jit):
    x = af.arange(9.0).reshape(3, 3)
    jit(lambda x: x.copy_(x.T * 2))(x)
    assert x.tolist() == [[0, 6, 12], [2, 8, 14], [4, 10, 16]]


def test_arguments_that_begin_to_overlap(jit):
    f, before = jit(lambda a, b: a.mul_(2) + b), traces()
    assert f(af.ones(2), af.ones(2)).tolist() == [3, 3]
    for _ in range(3):
        x = T([1.0, 5.0, 7.0])
        assert f(x[:2], x[1:]).tolist() == [12, 17] and x.tolist() == [2, 10, 7]
    assert f(af.ones(2), af.ones(2)).tolist() == [3, 3]
    assert traces() - before <= 2


def test_an_argument_that_is_also_state(jit):
    state = af.ones(2)
    f = jit(lambda x: state.add_(1) * x)
    assert f(af.ones(2)).tolist() == [2, 2]
    assert f(state).tolist() == [9, 9]
    assert f(state.detach()).tolist() == [16, 16]
    assert f(af.ones(2)).tolist() == [5, 5]


def test_one_leaf_passed_twice(jit):
    f = jit(lambda a, b: (a * b * b).sum().backward())
    a, b = T([2.0], requires_grad=True), T([3.0], requires_grad=True)
    f(a, b)
    assert (a.grad.item(), b.grad.item()) == (9, 12)
    a.grad = None
    f(a, a)
    assert a.grad.item() == 12


def test_results_that_are_views_stay_views(jit):
    state, x = af.zeros(3), af.zeros(2, 4)
    same, row, part, (made, head) = jit(lambda x: (x, x[1], state[1:], (y := x + 1, y[0])))(given := x[:, 1:])
    assert same is given
    for view in (row, part, head):
        view.fill_(7)
    assert (x.tolist(), state.tolist()) == ([[0] * 4, [0, 7, 7, 7]], [0, 7, 7])
    assert made.tolist() == [[7] * 3, [1] * 3]


def test_setting_data_inside_and_outside(jit):
    w, other = nn.Parameter(af.ones(2)), af.full((2,), 5.0)

    @jit
    def swap_and_step():
        kept, w.data = w.data, other
        seen = w.detach() * 1
        w.data = kept + 1
        return seen

    old, before = w.data, traces()
    assert [swap_and_step().tolist() for _ in range(2)] == [[5, 5]] * 2
    assert (w.tolist(), old.tolist()) == ([3, 3], [1, 1])
    w.data = af.zeros(2)
    swap_and_step()
    assert w.tolist() == [1, 1] and traces() - before <= 1


def test_a_buffer_that_the_module_replaces(jit):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", af.zeros(()))
            self.last = None

        def forward(self, x):
            self.mean = 0.5 * self.mean + x
            self.last = x * 2
            return self.mean + 0

    module, before = Average(), traces()
    f, kept = jit(module), []
    for _ in range(4):
        f(T(8.0))
        kept.append(module.mean)
    assert [x.item() for x in kept] == [8, 12, 14, 15] and module.last.item() == 16
    assert traces() - before <= 2


def test_recurrent_state_in_a_tuple_and_a_list(jit):
    pair, total = (T(1.0), T(2.0)), [T(0.0)]

    @jit
    def advance():
        nonlocal pair
        pair = (pair[1], pair[0] + pair[1])
        total[0] = total[0] + pair[0]

    before = traces()
    for _ in range(5):
        advance()
    assert (pair[0].item(), total[0].item()) == (13, 31) and traces() - before <= 1


def test_freezing_inside_the_function(jit):
    a, b = (nn.Parameter(af.ones(1)) for _ in range(2))

    @jit
    def step():
        b.requires_grad_(False)
        (a * b).sum().backward()
        b.requires_grad_(True)
        (a * b).sum().backward()

    for _ in range(3):
        step()
    assert (a.grad.item(), b.grad.item(), b.requires_grad) == (6, 3, True)


@dataclasses.dataclass
class Batch:
    x: af.Tensor
    scale: int


Pair = namedtuple("Pair", "first second")


def test_nested_arguments_and_results():
    f = af.jit(lambda b, *, rest: OrderedDict(y=[Batch(b.x * b.scale, 1)], z=Pair(rest["k"][0] + 1, None)))
    before = traces()
    for k in (1.0, 2.0):
        result = f(Batch(T(k), 3), rest={"k": (T(k),)})
        assert type(result) is OrderedDict and result["y"][0].x.item() == 3 * k
        assert (result["z"].first.item(), result["z"].second) == (k + 1, None)
    assert traces() == before + 1


def test_a_jitted_module_acts_as_the_module():
    model = small_model()
    jitted = af.compile(model, mode="max-autotune")
    assert isinstance(jitted, nn.Sequential) and jitted[0]._orig_mod is model[0] and repr(jitted) == repr(model)
    assert list(jitted.state_dict()) == list(model.state_dict())
    assert jitted.eval() is jitted and not model.training and not model[3].training
    x = af.randn(2, 3)
    for each in (jitted, copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))):
        np.testing.assert_allclose(each(x).tolist(), model(x).tolist(), rtol=1e-4)
        assert af.explain(each).kernels


def test_methods_and_nesting():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @af.jit
        def scale(self, x):
            return x * self.factor

    double, triple, before = Scaler(2), Scaler(3), traces()
    assert af.jit(lambda x: double.scale(triple.scale(x)))(T(1.0)).item() == 6 and traces() == before + 1
    assert [each.scale(T(1.0)).item() for each in (double, triple, double)] == [2, 3, 2]


def own_forward(model):
    model.forward = af.jit(model.forward)
    return model


def compiled_in_place(model):
    model.compile()
    return model


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@pytest.mark.parametrize(
    "wrap",
    [
        af.jit,
        own_forward,
        compiled_in_place,
        lambda model: af.jit(af.compile(model, fullgraph=True)),
        lambda model: nn.Sequential(af.jit(model)),
        lambda model: af.jit(nn.Sequential(own_forward(model))),
    ],
)
def test_a_copy_of_a_jitted_module_runs_on_its_own_weights(wrap, duplicate):
    original, x = wrap(nn.Linear(1, 1, bias=False)), af.ones(1)
    nn.init.constant_(next(original.parameters()), 2)
    original(x)
    twin = duplicate(original)
    nn.init.constant_(next(twin.parameters()), 3)
    assert (original(x).item(), twin(x).item()) == (2, 3)


def test_a_module_compiles_in_place():
    model, seen = nn.Tanh(), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(af.compiler.is_compiling()))
    model(af.ones(1))
    assert model.compile(fullgraph=True) is None and model(af.zeros(1)).item() == 0
    assert seen == [False, True] and len(af.explain(model).kernels) == 1 and not af.compiler.is_compiling()


def test_numpy_and_ops_see_each_others_writes_in_order(jit):
    @jit
    def f(array, index):
        x, overlapping = af.from_numpy(array[:2]), af.from_numpy(array[1:])
        row, before = x[index], x * 1
        array += 10
        seen = row * 1
        x.mul_(2)
        return before.tolist(), seen.item(), array.tolist(), (overlapping + 0).tolist()

    for _ in range(2):
        assert f(np.arange(3, dtype=np.float32), T(1)) == ([0, 1], 11, [20, 22, 12], [22, 12])


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="function or a module"):
        af.jit(3)
    with pytest.raises(NotImplementedError, match="backend"):
        af.compile(abs, backend="tvm")


def test_a_dataclass_whose_tensors_are_nested():
    @dataclasses.dataclass
    class Batch:
        parts: list

    f, before = af.jit(lambda batch: Batch([{"x": batch.parts[0]["x"] * 2}])), af.stats()["traces"]
    assert [f(Batch([{"x": T(n)}])).parts[0]["x"].item() for n in (1, 2)] == [2, 4]
    assert af.stats()["traces"] == before + 1
