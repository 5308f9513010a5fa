"""A compiled function does what the function does. Every case runs eagerly, which shows it right, and compiled."""

import argparse
import cProfile
import functools
import gc
import logging
import queue
import time
import weakref

import numpy as np
import pytest

import anfold as af
from anfold import nn

T = af.tensor


def check(tensor, expected):
    assert tuple(tensor.shape) == np.shape(expected)
    np.testing.assert_allclose(tensor.tolist(), expected, rtol=1e-4, atol=1e-4)


# Side effects


def test_append_happens_on_every_call(jit):
    sizes = []
    f = jit(lambda x: (sizes.append(len(x)), x.sum())[1])
    total = sum(f(af.ones(6)) for _ in range(8))
    check(total / sum(sizes), 1)


def test_a_hook_collects_a_loss_that_has_a_gradient(jit):
    model, extra = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity()), []
    model[1].register_forward_hook(lambda module, inputs, output: extra.append(output.sum()))
    fast = jit(model)
    for value in (1.0, 2.0, 3.0):
        extra.clear()
        model.zero_grad()
        (fast(T([value])).sum() + 10 * sum(extra)).backward()
        check(model[0].weight.grad, [[11 * value]])


def test_print_shows_values(jit, capsys):
    f = jit(lambda x: print(f"loss {x.sum():.1f}"))
    f(af.ones(2)), f(af.ones(2) * 2)
    assert capsys.readouterr().out == "loss 2.0\nloss 4.0\n"


def test_a_cached_mask_that_was_first_built_inside(jit):
    mask = functools.cache(lambda n: af.ones(n, n).tril())
    f = jit(lambda x: mask(len(x)) @ x)
    for _ in range(2):
        check(f(af.ones(3)), [1, 2, 3])
    check(mask(3).sum(), 6)


# Python state


def test_a_fresh_generator_draws_afresh(jit):
    f = jit(lambda x: x * np.random.default_rng().beta(1, 1))
    assert len({f(af.ones(())).item() for _ in range(8)}) == 8


def test_a_clock(jit):
    f = jit(lambda x: x + time.perf_counter_ns())
    assert len({f(af.zeros((), dtype=af.int64)).item() for _ in range(4)}) == 4


def test_state_behind_the_standard_library(jit):
    log, options = logging.getLogger("case"), argparse.Namespace()
    log.setLevel(logging.INFO)
    f = jit(lambda x: x + log.isEnabledFor(logging.DEBUG) + 10 * ("big" in options))
    check(f(T(0.0)), 0)
    log.setLevel(logging.DEBUG)
    options.big = True
    check(f(T(0.0)), 11)


def test_a_mask_that_is_attached_later(jit):
    layer = nn.Linear(2, 2, bias=False)
    nn.init.ones_(layer.weight)

    @jit
    @af.no_grad()
    def prune():
        for p in layer.parameters():
            if hasattr(p, "mask"):
                p.mul_(p.mask)

    prune(), prune()
    layer.weight.mask = af.eye(2)
    prune()
    check(layer.weight, np.eye(2))


def test_a_masked_array_nearby(jit):
    gain = np.ma.masked_invalid([2.0, np.nan])
    check(jit(lambda x: x if gain[0] is np.ma.masked else x * float(gain[0]))(af.ones(1)), [2])


def test_a_counter_makes_no_new_program_for_each_value(jit):
    state = argparse.Namespace(step=0)

    @jit
    def f(x):
        state.step += 1
        return x * min(1.0, state.step / 100) + state.step

    for _ in range(5):
        f(T(100.0))
    before = af.stats()["traces"]
    for step in range(6, 40):
        check(f(T(100.0)), 2 * step)
    assert af.stats()["traces"] == before


def test_a_ring_of_losses_makes_no_new_program_for_each_place(jit):
    ring = af.zeros(40)
    f = jit(lambda x, place: ring.__setitem__(place, x.mean()))
    for place in range(40):
        if place == 5:
            before = af.stats()["traces"]
        f(af.full((3,), float(place)), place)
    check(ring, np.arange(40))
    assert af.stats()["traces"] == before


def test_models_that_were_arguments_are_freed(jit):
    f, model = jit(lambda m, x: m(x).sum().backward()), nn.Linear(3, 3)
    f(model, af.ones(3))
    alive = weakref.ref(model.weight)
    del model
    gc.collect()
    assert alive() is None


def test_numbers_that_are_equal_but_not_alike(jit):
    f, add = jit(lambda x, s: 1 / (x * s)), jit(lambda x, s: x + s)
    assert [f(T(1.0), s).item() for s in (2.0, 4.0, 0.0, -0.0)] == [0.5, 0.25, np.inf, -np.inf]
    assert [add(T(True), s).dtype for s in (True, 1, 1.0)] == [af.bool, af.int64, af.float32]


def test_changes_to_a_module(jit):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    f, x = jit(model), af.ones(1)
    f(x)
    model[0].weight = nn.Parameter(T([[-3.0]]))
    with model[0].register_forward_hook(lambda module, inputs, output: output * 2):
        check(f(x), [-6])
    model.append(nn.LeakyReLU(0.5))
    assert f(x).item() == -1.5 and f(x).requires_grad
    with af.no_grad():
        assert not f(x).requires_grad
    model[1].__class__ = nn.Softsign
    model.requires_grad_(False).double()
    assert f(x.double()).item() == -0.75 and not f(x.double()).requires_grad


def test_arguments_are_the_very_objects(jit):
    a, b, totals = T(1.0), T(10.0), {}

    @jit
    def f(x, log):
        totals[x] = x.total = totals.get(x, 0) + x
        log.append(x is a)

    log = []
    for x in (a, b, a, b, a):
        f(x, log)
    assert [totals[a].item(), b.total.item(), log] == [3, 20, [True, False, True, False, True]]


def test_each_call_takes_one_item_from_a_queue(jit):
    batches = queue.SimpleQueue()
    f = jit(lambda: batches.get() * 2)
    for k in range(3):
        batches.put(T(k))
        assert f().item() == 2 * k and batches.empty()


def test_a_python_profiler_sees_inside(jit):
    def marked(x):
        return x * x

    profile = cProfile.Profile()
    check(profile.runcall(jit(af.grad(marked)), T(2.0)), 4)
    assert marked.__code__ in [entry.code for entry in profile.getstats()]


def test_a_custom_backward_that_is_replaced(jit):
    class Scaled(af.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)

    x = T(1.0, requires_grad=True)
    inside, outside = jit(lambda: Scaled.apply(x).backward()), jit(lambda: Scaled.apply(x))
    for factor in (2, 3):
        x.grad, Scaled.backward = None, staticmethod(lambda ctx, g, factor=factor: g * factor * g.item())
        inside(), outside().backward()
        check(x.grad, 2 * factor)


# Reading values


def test_a_branch_on_the_loss(jit):
    p = nn.Parameter(T([1.0]))
    optimizer = af.optim.SGD([p], 0.5)

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = (p * x).sum()
        if not loss.isfinite():
            return None
        loss.backward()
        optimizer.step()
        return loss.item()

    assert [step(T([x])) for x in (1.0, np.inf, 1.0, np.nan, 2.0)] == [1, None, 0.5, None, 0]
    check(p, [-1])


def test_a_read_inside_try(jit):
    @jit
    def f(x):
        try:
            top = float(x.max())
        except Exception:
            top = 1.0
        return x / top

    check(f(T([1.0, 4.0])), [0.25, 1])


def test_a_shape_that_depends_on_values(jit):
    f = jit(lambda x: x[x > 0].square().sum().backward())
    for values in ([1.0, -2.0, 3.0], [-1.0, -2.0, 3.0], [-1.0, -2.0, -3.0]):
        x = T(values, requires_grad=True)
        f(x)
        check(x.grad, [2 * max(v, 0) for v in values])


def test_packed_sequences(jit):
    layer, x = nn.GRU(3, 4, batch_first=True), af.randn(3, 5, 3)
    f = jit(lambda x, n: layer(nn.utils.rnn.pack_padded_sequence(x, n, True, False))[1][0])
    for lengths in ([2, 5, 3], [4, 1, 5]):
        check(f(x, T(lengths)), [layer(x[i, :n])[1][0].tolist() for i, n in enumerate(lengths)])


# Optimisers


def test_the_idle_branch_of_cond_is_not_moved(jit):
    used, idle = nn.Parameter(T(1.0)), nn.Parameter(T(1.0))
    optimizer = af.optim.AdamW([used, idle], 0.1, weight_decay=0.5)

    @jit
    def step(x):
        optimizer.zero_grad()
        af.cond(x > 0, lambda v: v * used, lambda v: v * idle, (x,)).backward()
        optimizer.step()

    for _ in range(3):
        step(T(1.0))
    assert idle.item() == 1 and used.item() < 1


class Momentum(af.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.5})

    @af.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["count"] = state.get("count", 0) + 1
            state["mean"] = 0.5 * state.get("mean", 0) + 0.5 * p.grad
            p.sub_(state["mean"] * (self.param_groups[0]["lr"] / (1 - 0.5 ** state["count"])))


@pytest.mark.parametrize("inputs", [[1e36, 1.0, 1.0], [1.0, 1e36, 1.0]], ids=["first", "second"])
def test_an_overflow_skips_the_whole_step_of_a_handmade_optimiser(jit, inputs):
    p = nn.Parameter(af.zeros(1))
    optimizer, scaler = Momentum([p]), af.amp.GradScaler("cpu")

    @jit
    def step(x):
        optimizer.zero_grad()
        scaler.scale((p * x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    for value in inputs:
        step(T([value]))
    check(p, [-1])


def test_a_scheduler_steps_inside(jit):
    p = nn.Parameter(af.zeros(()))
    optimizer = af.optim.SGD([p], 1.0)
    scheduler = af.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @jit
    def step():
        optimizer.zero_grad()
        p.backward()
        optimizer.step()
        scheduler.step()

    for _ in range(4):
        step()
    check(p, -1.875)


# Shapes


def test_a_second_epoch_over_many_lengths_makes_no_new_program(jit):
    f = jit(lambda x: x * 2)
    for _ in range(2):
        before = af.stats()["traces"]
        for length in range(2, 82):
            check(f(af.ones(length)), [2] * length)
    assert af.stats()["traces"] == before
