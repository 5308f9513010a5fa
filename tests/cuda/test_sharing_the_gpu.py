"""Memory, streams and the driver, which a process shares with other libraries and with its children."""

import gc
from pathlib import Path

import pytest
from robustness.processes import run_python

import anfold
import anfold.nn.functional as F
from anfold._core.backends.cuda import memory, nvml

MIB = 1 << 20


def test_memory_is_counted_and_serves_any_size(simulator, monkeypatch):
    monkeypatch.setattr(memory, "POOL_ALLOWANCE", 0)
    host = anfold.zeros(MIB // 4)
    gc.collect()
    anfold.cuda.empty_cache()
    anfold.cuda.reset_peak_memory_stats()
    before, reserved = anfold.cuda.memory_allocated(), anfold.cuda.memory_reserved()
    x = host.cuda()
    assert anfold.cuda.memory_allocated() == anfold.memory_allocated("cuda") == before + MIB
    del x
    anfold.cuda.synchronize()
    for start in range(0, len(host), len(host) // 7):
        host[start:].cuda()
    assert anfold.cuda.max_memory_allocated() == before + MIB
    assert reserved + MIB <= anfold.cuda.memory_reserved() <= reserved + MIB + (before + MIB) // 4
    anfold.cuda.empty_cache()
    assert anfold.cuda.memory_reserved() == reserved


def test_a_full_gpu_is_an_error_that_loses_nothing(simulator):
    x = anfold.ones(3, device="cuda")
    with pytest.raises(anfold.OutOfMemoryError, match="no room for 4,294,967,296 bytes"):
        anfold.zeros(1 << 30, device="cuda")
    assert (x + 1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("user", ["module", "graph", "cublas", "cudnn"])
def test_the_pool_makes_room_for_what_allocates_outside_it(simulator, monkeypatch, user):
    x = anfold.ones(1, 1, 5, 5, device="cuda")
    step = anfold.jit(lambda: x * 3)
    assert step().sum().item() == 75
    work, wanted = {
        "module": (anfold.jit(lambda: (x * 11 - 7).square()), 16),
        "graph": (step, 3),
        "cublas": (lambda: x @ x, 5),
        "cudnn": (lambda: F.conv2d(x, x), 25),
    }[user]
    anfold.zeros(MIB).cuda()  # which the pool keeps
    free, total = anfold.cuda.mem_get_info()
    monkeypatch.setattr(simulator.driver, "capacity", total - free)
    assert work().cpu().flatten()[0].item() == wanted
    assert simulator.driver.calls["cuMemPoolTrimTo"] == 1


def test_the_legacy_stream_can_be_used_during_a_capture(simulator, monkeypatch):
    driver, x = simulator.driver, anfold.ones(1, 1, 4, 4, device="cuda")
    queue = driver.queue
    monkeypatch.setattr(driver, "queue", lambda *work: (driver.use_legacy_stream(), queue(*work)))
    step = anfold.jit(lambda: F.conv2d(x @ x + 1, x))
    assert [step().item() for _ in range(3)] == [80] * 3
    assert driver.calls["cuGraphLaunch"] == 2


def test_a_child_can_use_the_gpu_until_its_parent_has(simulator):
    printed = run_python(f"""
        import os, sys, pytest, anfold
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import simulator
        simulator.install(pytest.MonkeyPatch())

        def in_a_child():
            if not os.fork():
                try:
                    print(anfold.cuda.device_count(), anfold.tensor([1, 2]).cuda().tolist(), flush=True)
                except RuntimeError as failure:
                    print("spawn" in str(failure), flush=True)
                os._exit(0)
            os.wait()

        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        assert anfold.cuda.is_available() and anfold.cuda.device_count() == 4
        in_a_child()
        anfold.cuda.get_device_name()
        in_a_child()
    """)
    assert printed == "4 [1, 2]\nTrue\n"


@pytest.mark.parametrize(
    ("chosen", "count"),
    [("", 0), ("-1", 0), ("3", 1), ("2, 0", 2), ("0,2,-1,1", 2), ("1,4,2", 1), ("0,0", None), ("GPU-8932f937", None)],
)
def test_visible_gpus_are_counted_without_the_driver(simulator, monkeypatch, chosen, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert nvml.visible_count() == count
