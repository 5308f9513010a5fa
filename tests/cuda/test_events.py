"""Events, `accelerator`, and the ops that NumPy computes for tensors on a GPU."""

import pytest

import anfold
from anfold.cuda import Event


@pytest.fixture
def pending(gpu, monkeypatch):
    """On the simulator, a list that holds back every event for as long as it is not empty."""
    held = []
    if gpu is not None:

        def query(event):
            if held:
                raise BlockingIOError  # which the simulator reports as not ready

        monkeypatch.setitem(vars(gpu.driver), "_cuEventQuery", query)
        monkeypatch.setitem(vars(gpu.driver), "_cuEventSynchronize", lambda event: held.clear())
    return held


def test_events_time_the_work_between_them(pending, jit):
    start, end = Event(enable_timing=True), Event(enable_timing=True, blocking=True)

    def timed(x):
        start.record()
        y = x + x
        end.record()
        return y

    assert jit(timed)(anfold.ones(3).cuda()).tolist() == [2, 2, 2]
    end.synchronize()
    assert end.query() and start.elapsed_time(end) > 0


def test_events_that_cannot_be_timed(simulator, pending):
    timed, untimed = Event(enable_timing=True), Event()
    assert timed.query() and not simulator.driver.calls["cuEventCreate"]
    for event in (timed, untimed):
        with pytest.raises(ValueError, match="enable_timing=True, and be recorded"):
            timed.elapsed_time(event)
        event.record()
    pending.append(timed)
    with pytest.raises(RuntimeError, match="synchronize first"):
        timed.elapsed_time(timed)
    timed.synchronize()
    assert timed.elapsed_time(timed) == 0
    with pytest.raises(NotImplementedError, match="stream"):
        timed.record(object())


def test_dropped_events_are_used_again(simulator):
    for _ in range(5):
        Event().record()
    assert simulator.driver.calls["cuEventCreate"] <= 1


def test_the_accelerator_is_the_gpu(gpu):
    accelerator = anfold.accelerator
    assert accelerator.is_available() and accelerator.device_count() == anfold.cuda.device_count()
    x = anfold.ones(3).pin_memory().to(accelerator.current_accelerator(), non_blocking=True)
    accelerator.synchronize()
    assert x.device == anfold.device("cuda", accelerator.current_device_index())
    assert accelerator.max_memory_allocated() >= accelerator.memory_allocated() >= x.nbytes
    with pytest.raises(RuntimeError, match="only a tensor on the CPU"):
        x.pin_memory()


def test_lapack_and_rejection_sampling_serve_tensors_on_the_gpu(gpu):
    @anfold.jit
    def step(a):
        logarithm = anfold.linalg.cholesky(a).diagonal().log().sum()
        return *anfold.autograd.grad(logarithm, a), anfold.poisson(a.detach() * 1e4)

    a = anfold.tensor([[2.0, 1], [1, 3]])
    gradient, counts = step(a.cuda().requires_grad_())
    assert gradient.is_cuda and anfold.allclose(gradient.cpu(), a.inverse() / 2)
    assert counts.is_cuda and anfold.allclose(counts.cpu() / 1e4, a, rtol=0.06)
