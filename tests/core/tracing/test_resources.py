"""Threads, memory and limits."""

import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import anfold as af
from anfold import nn
from anfold._core.tracing import jit as jit_module
from anfold._core.tracing import trace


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


def test_another_thread_stays_eager_during_a_trace():
    w = af.ones(1)

    with ThreadPoolExecutor(1) as pool:
        assert af.jit(lambda x: x * pool.submit(lambda: (w + 1).item()).result())(af.ones(1)).item() == 2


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
            optimizer.param_groups[0]["lr"] *= 0.99 if compiled == "step" else 1
            run(af.ones(2, 4))
        return af.memory_allocated(), len(gc.get_objects())

    run = af.jit(step) if compiled == "step" else step
    train(3)
    gc.collect()
    (held, objects), (held_later, objects_later) = train(1), train(50)
    assert gc.collect() == 0 and held_later == held
    assert compiled != "step" or objects_later <= objects + 1


def test_a_trace_keeps_no_argument_or_result(no_collector):
    f = af.jit(lambda xs: xs[0].exp() * xs[1])
    before = af.memory_allocated()
    x, y = (af.arange(10_000.0).requires_grad_() for _ in range(2))
    result = f([x, y * 1])
    alive = [weakref.ref(each) for each in (x, y, result)]
    del x, y, result
    assert not any(each() is not None for each in alive) and af.memory_allocated() - before < 1000


@pytest.mark.filterwarnings("ignore:jit")
def test_traces_are_bounded(monkeypatch):
    monkeypatch.setattr(jit_module, "SIGNATURES_PER_FUNCTION", 4)
    offset, f = 0, af.jit(lambda k: k + offset)
    for k in range(10):
        for offset in range(10):
            assert f(k) == k + offset
    assert len(f._variants) == 4
    assert all(len(variants) == jit_module.VARIANTS_PER_SIGNATURE for variants in f._variants._entries.values())


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(trace, "MAX_TRACED_OPS", 100)

    def forever(x):
        while True:
            x = -x

    with pytest.raises(RuntimeError, match="at most 100 ops"):
        af.jit(forever)(af.ones(1))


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
