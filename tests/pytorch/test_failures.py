"""Failed calls, other threads and processes, and what a call leaves behind."""

import contextlib
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from routes import gradients, perceptron, trainer, under_jit
from torch import nn, optim

import anfold
from anfold._core.tracing.worth import PATIENCE


def test_a_result_of_a_bad_index_has_no_value():
    kept = []
    with pytest.raises(IndexError):
        anfold.jit(lambda x: kept.append(x[torch.arange(5)]))(torch.ones(3))
    for use in (torch.sum, anfold.jit(torch.sum)):
        with pytest.raises(RuntimeError, match="has no value"):
            use(kept[0])


@under_jit
def test_an_error_that_is_caught_inside_loses_nothing(jit):
    @jit
    def function(x):
        y = x.add_(1) * 2
        with pytest.raises(RuntimeError):
            y @ torch.ones(5)
        return y + x

    yield function(torch.ones(3))


@under_jit
def test_another_thread_uses_a_pending_tensor(jit):
    model, inner = perceptron(), jit(lambda y: y.sin())

    @jit
    def train(x):
        with ThreadPoolExecutor(1) as pool:
            y = pool.submit(torch.cos, model(x)).result()
            pool.submit(inner, model(y)).result().sum().backward()

    train(torch.ones(3))
    yield gradients(model)


def test_pytorch_is_changed_only_for_the_calling_thread_and_only_during_the_call():
    barrier = threading.Barrier(3, timeout=60)

    def meet(x):
        barrier.wait()
        compiling = torch.compiler.is_compiling()
        barrier.wait()
        return compiling, (x + 1).item()

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(each, torch.ones(())) for each in (anfold.jit(meet), anfold.jit(meet), meet)]
    assert [call.result() for call in calls] == [(True, 2), (True, 2), (False, 2)]
    assert not torch.compiler.is_compiling()


@pytest.mark.parametrize("workers", [0, 1])
@under_jit
def test_a_loader_inside(jit, workers):
    @jit
    def total(x):
        data = torch.utils.data.TensorDataset(x.add_(1), x * 2)
        return sum(
            (a * b).sum() for a, b in torch.utils.data.DataLoader(data, 2, num_workers=workers, timeout=60 * workers)
        )

    yield total(torch.arange(4.0))


@pytest.mark.parametrize("whole", [True, False])
def test_steps_leave_no_garbage_and_hold_no_tensor(whole):
    model = perceptron()
    train = trainer(model if whole else anfold.jit(model), optim.SGD(model.parameters(), 0.1, 0.9))
    train = anfold.jit(train) if whole else train

    def step():
        x = torch.randn(4, 3)
        return weakref.ref(x), weakref.ref(train(x, torch.zeros(4).long()))

    for _ in range(3):
        step()
    gc.collect()
    gc.disable()
    try:
        count = len(gc.get_objects())
        assert not any(reference() is not None for _ in range(50) for reference in step())
        assert len(gc.get_objects()) < count + 50
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::anfold.PerformanceWarning")
@under_jit
def test_a_function_that_never_repeats_itself(jit):
    x = torch.ones(2, requires_grad=True)

    @jit
    def function(number):
        y = x
        for digit in f"{number:b}":
            y = y.sin() if digit == "1" else y + 1
        y.sum().backward()

    for number in range(PATIENCE + 4):
        function(number)
    yield x.grad


@pytest.mark.parametrize(
    "change",
    [
        "del torch._C._len_torch_dispatch_stack",
        "torch.autograd.Function.apply = classmethod(lambda cls, x: x.detach())",
    ],
)
def test_a_release_with_other_internals_keeps_its_work(change):
    script = f"""
import torch, anfold
{change}
assert anfold.jit(lambda x: x * 2)(anfold.ones(2)).tolist() == [2, 2]
assert anfold.jit(lambda x: x * 2)(torch.ones(2)).tolist() == [2, 2]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("cannot compile the tensors of PyTorch") == 1, done.stderr


@under_jit
def test_a_late_failure_leaves_the_gradients_that_were_dropped_after_it(jit):
    table = nn.Embedding(4, 2)
    optimizer = optim.Adam(table.parameters(), 0.1)

    @jit
    def step(ids):
        loss = table.weight.square().sum() + table(ids + 1).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for index in (0, 1, 2, 7, 1):
        with contextlib.suppress(IndexError):
            step(torch.tensor([index]))
        yield gradients(table), optimizer.state_dict()["state"]
