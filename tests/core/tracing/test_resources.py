"""Threads, memory and limits."""

import contextlib
import gc
import itertools
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import anfold as af
from anfold import nn
from anfold._core.tracing import paths, recording


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_one_function_from_several_threads():
    count = af.zeros(())
    f, before = af.jit(lambda x: (count.add_(1), x * 2)[1]), af.stats()["traces"]

    def work(k):
        return {f(af.full((8,), float(k))).sum().item() for _ in range(50)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {16}, {32}, {48}]
    assert count.item() == 200 and af.stats()["traces"] == before + 1


def test_another_thread_uses_draws_and_writes_during_a_call(jit):
    state, generator = af.zeros(2), af.Generator()

    def other(pending):
        assert not af.compiler.is_compiling()
        state.mul_(10)
        return (pending + 1).tolist(), af.rand(2, generator=generator)

    @jit
    def f(x):
        first, view = af.rand(2, generator=generator), state.add_(1)[1:]
        seen, second = pool.submit(other, x * 2).result()
        return seen, view + 0, af.stack([first, second, af.rand(2, generator=generator)])

    with ThreadPoolExecutor(1) as pool:
        for total in (10, 110):
            generator.manual_seed(total)
            seen, last, draws = f(af.ones(1))
            generator.manual_seed(total)
            assert (seen, last.item()) == ([3], total)
            assert draws.tolist() == [af.rand(2, generator=generator).tolist() for _ in range(3)]


def test_a_failure_that_another_thread_meets_ends_the_call():
    table, count = af.ones(2), af.zeros(())
    with ThreadPoolExecutor(1) as pool, pytest.raises(IndexError):
        af.jit(lambda i: (pool.submit(table[i].tolist).exception(), count.add_(1).item()))(af.tensor([2]))
    assert count.item() == 0


def test_threads_lose_no_write(jit):
    rows, counts, weight = af.zeros(64, 2000), af.zeros(20_000), af.zeros(20_000, requires_grad=True)

    def work(row):
        rows[row] = af.ones(2000)
        counts.scatter_reduce_(0, af.tensor([0]), af.tensor([-1.0]), "mean", include_self=False)
        counts[1:].index_add_(0, af.tensor([0]), af.ones(1))
        (weight * 1).sum().backward()

    functions = [jit(work) for _ in range(3)] + [work]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: functions[row % 4](row), range(64)))
    assert rows.min().item() == 1 and counts[:2].tolist() == [-1, 64] and weight.grad.min().item() == 64


@pytest.mark.parametrize("part", [lambda x: x[:, 0].contiguous(), lambda x: (x * 2)[:, 0].clone(), lambda x: x[3] * 1])
def test_a_small_copy_does_not_keep_its_source_alive(jit, part):
    before = af.memory_allocated()
    kept = jit(part)(af.randn(32, 64, 64))
    assert af.memory_allocated() - before < 2 * 4 * kept.numel()


@pytest.mark.parametrize("compiled", ["nothing", "forward", "step"])
def test_training_leaves_nothing_behind(no_collector, compiled):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1))
    optimizer, forward = af.optim.AdamW(model.parameters()), af.jit(model) if compiled == "forward" else model

    def step(x):
        optimizer.zero_grad()
        loss = forward(x).sum()
        loss.backward()
        optimizer.step()
        return loss

    def train(steps):
        for _ in range(steps):
            optimizer.param_groups[0]["lr"] = next(rates)
            run(af.ones(2, 4))
        return af.memory_allocated(), len(gc.get_objects())

    rates = itertools.cycle([0.1, 0.2, 0.3])  # each new number would take a place in the bounded cache of constants
    run = af.jit(step) if compiled == "step" else step
    train(3)
    gc.collect()
    held, objects = zip(train(1), train(50), train(50), train(50))
    assert gc.collect() == 0 and len(set(held)) == 1
    # A leak adds objects in every round. The test runner's own threads add one now and then.
    assert compiled != "step" or min(after - before for before, after in itertools.pairwise(objects)) <= 1


def test_a_function_keeps_no_argument_or_result(no_collector):
    f = af.jit(lambda xs: xs[0].exp() * xs[1])
    before = af.memory_allocated()
    x, y = (af.arange(10_000.0).requires_grad_() for _ in range(2))
    result = f([x, y * 1])
    alive = [weakref.ref(each) for each in (x, y, result)]
    del x, y, result
    assert not any(each() is not None for each in alive) and af.memory_allocated() - before < 1000


def test_a_failed_call_keeps_nothing_alive(no_collector):
    f, before = af.jit(lambda x: (x + 1).no_such_method), af.memory_allocated()
    with contextlib.suppress(AttributeError):
        f(af.randn(10_000))
    assert af.memory_allocated() - before < 1000


def test_paths_are_bounded(monkeypatch):
    monkeypatch.setattr(paths, "MOST_PROGRAMS", 4)
    f = af.jit(lambda x: x + 1)
    for length in range(2, 20):
        assert f(af.ones(length)).tolist() == [2] * length
        assert len(f._memory.paths.root().children) <= 4


def test_a_long_loop_runs_in_pieces(monkeypatch):
    monkeypatch.setattr(recording, "MAX_TRACED_OPS", 10)
    f = af.jit(lambda x: sum([x] * 25))
    assert [f(af.ones(1)).item() for _ in range(2)] == [25, 25] and len(af.explain(f).reads) == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_leave_the_model_usable():
    w = nn.Parameter(af.zeros(3))
    optimizer = af.optim.SGD([w], lr=1.0)

    @af.jit
    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    step()
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 0.5)  # it repeats, since a finaliser may swallow one
                while True:
                    step()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            before = w[0].item()
            step()
            assert w.tolist() == [before - 1] * 3 and af.is_grad_enabled()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
