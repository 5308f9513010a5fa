"""Very large tensors and graphs, long runs, and what lies beyond the stated limits."""

import gc
import itertools
import sys

import numpy as np
import pytest
from robustness.processes import run_python

import anfold
from anfold import nn
from anfold._core.backends.cpu import machine_code
from anfold._core.runtime import memory
from anfold._core.support.settings import MAX_ELEMENTS, MAX_RANK, MAX_THREADS, settings


def test_the_highest_rank_works_and_a_higher_one_is_refused(jit):
    values = np.arange(4096.0).reshape((2, 1, 1, 1, 1) * 12 + (1,) * (MAX_RANK - 60))
    x = anfold.tensor(values)
    got = jit(lambda x: (x.permute(*range(MAX_RANK)[::-1]) + x.flip(0).reshape(x.shape[::-1])).sum(-1))(x)
    np.testing.assert_array_equal(got.numpy(), (values.T + values[::-1].reshape(values.shape[::-1])).sum(-1))
    for grow in (
        lambda x: x.unsqueeze(0),
        lambda x: x[None],
        lambda x: anfold.stack([x, x]),
        lambda x: x.unfold(0, 1, 1),
    ):
        with pytest.raises((RuntimeError, IndexError), match=f"at most {MAX_RANK} dimensions"):
            jit(grow)(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: anfold.zeros(MAX_ELEMENTS + 1),
        lambda x: x.expand(2**40, 2**40),
        lambda x: x.repeat(2**40, 2**40),
        lambda x: x.expand(2**40, 1) + x.expand(1, 2**40),
        lambda x: x.expand(2**40, 1) @ x.expand(1, 2**40),
        lambda x: anfold.cat([x.expand(MAX_ELEMENTS)] * 2),
    ],
)
def test_too_many_elements_are_refused(make, jit):
    with pytest.raises(RuntimeError, match=r"at most [\d,]+ elements"):
        jit(make)(anfold.ones(1))


def test_too_many_threads_are_refused():
    with pytest.raises(RuntimeError, match=f"1 to {MAX_THREADS}"):
        anfold.set_num_threads(MAX_THREADS + 1)


def test_an_allocation_that_cannot_fit_changes_nothing(jit):
    state = anfold.ones(2**20, 1)
    grow = jit(lambda: (anfold.cumsum(state + state.T, 0) @ state, state.add_(1)))
    before = anfold.memory_allocated()
    with pytest.raises(MemoryError, match="no room for"):
        grow()
    assert state.sum().item() == 2**20 and anfold.memory_allocated() < before + 1000


def test_an_allocation_that_the_system_refuses():
    run_python("""
        import resource, anfold
        assert anfold.ones(3).sum().item() == 3
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        try:
            anfold.ones(2**30)
        except MemoryError:
            assert anfold.ones(4).sum().item() == 4
        else:
            raise SystemExit("4 GiB fitted into 2")
    """)


def test_elements_beyond_the_reach_of_32_bits():
    size = 2**31 + 2**16
    x = anfold.zeros(size, dtype=anfold.uint8)

    def touch(x, index):
        x[-3] = 9
        rows = x.view(-1, 2**16)
        return x[index], rows[:, -3].argmax(), rows.amax(1)[-1], anfold.arange(2**31 - 1, 2**31 + 1)

    for function in (touch, anfold.jit(touch)):  # on one tensor, since so much fresh memory is slow to get
        x[-3] = 0
        found = function(x, anfold.tensor([size - 3, 2**16 - 3]))
        assert [each.tolist() for each in found] == [[9, 0], 2**15, 9, [2**31 - 1, 2**31]]
    assert x.add_(1)[-4:].tolist() == [1, 10, 1, 1]
    del x
    memory.pool.release()


def test_the_users_text_stays_out_of_generated_code(monkeypatch):
    text, seen, compile_object = 'marker"\n}\0; ../{0}%s', [], machine_code.compile_object
    monkeypatch.setattr(machine_code.kernel_cache, "load", lambda key: seen.append(key))
    monkeypatch.setattr(machine_code, "compile_object", lambda *given: seen.append(given[0]) or compile_object(*given))

    def function(x, index, **named):
        return {text: (x[index].tan() * named[text]).erf().amin(0)}

    function.__code__ = function.__code__.replace(co_name=text, co_filename=text)
    function.__name__ = function.__qualname__ = text
    jitted, x = anfold.jit(function), anfold.zeros(3, 5)
    assert jitted(x, anfold.tensor([0, 2]), **{text: 2})[text].tolist() == [0] * 5
    with pytest.raises(IndexError, match="index 3 is out of range"):
        jitted(x, anfold.tensor([0, 3]), **{text: 2})
    assert len(seen) >= 2 and not any("marker" in each for each in seen)


def test_ten_thousand_steps_without_the_collector_leave_memory_flat(jit):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer, x = anfold.optim.SGD(model.parameters(), 0.01, momentum=0.9), anfold.ones(2, 4)

    @jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    def train(steps):
        for _ in range(steps):
            step(x)
        return np.array(
            [anfold.memory_allocated(), memory.pool.held_bytes, len(gc.get_objects()), sys.getallocatedblocks()]
        )

    gc.collect()
    gc.disable()
    try:
        before, after = train(2500), train(10_000)  # the first fill the interpreter's own free lists
    finally:
        gc.enable()
    assert (after - before <= [0, 0, 10, 100]).all(), after - before


def recurrent_step(length):
    """A training step of about ten ops for each step in time."""
    anfold.manual_seed(0)
    cell, inputs = nn.Linear(8, 8), anfold.randn(length, 2, 8)
    optimizer = anfold.optim.SGD(cell.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        hidden, loss = anfold.zeros(2, 8), 0
        for x in inputs.unbind(0):
            hidden = (cell(hidden) + x).tanh()
            loss = loss + hidden.sum()
        (loss / length).backward()
        optimizer.step()
        return cell.weight.grad

    return step


def test_a_long_step_compiles_with_work_in_proportion_to_its_length(monkeypatch):
    def calls(length):
        count, step = itertools.count(), anfold.jit(recurrent_step(length))

        def on_call(*_):
            next(count)

        sys.settrace(on_call)
        try:
            gradient = step()
        finally:
            sys.settrace(None)
        np.testing.assert_allclose(gradient.numpy(), recurrent_step(length)().numpy(), rtol=1e-3, atol=1e-5)
        return next(count)

    monkeypatch.setattr(settings, "verify", False)
    calls(64)  # compiles the kernels
    assert calls(512) < 9 * calls(64)  # a longer chain of ops than Python's stack has frames
