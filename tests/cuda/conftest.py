"""These tests run on a GPU if there is one, and on the simulator otherwise."""

import importlib
import importlib.util
import shutil

import pytest

from anfold._core.backends.cuda import driver
from anfold._core.support.settings import settings


@pytest.fixture
def gpu(monkeypatch):
    """The simulator, or None on a real GPU."""
    monkeypatch.setattr(settings, "gpu", settings.gpu)
    if driver.is_available():
        yield None
        return
    if not shutil.which("g++") or not all(map(importlib.util.find_spec, ("cuda", "nccl", "nvmath"))):
        pytest.skip("needs a GPU, or else g++ and the dev extra")
    fake = importlib.import_module("simulator").install(monkeypatch)
    yield fake
    driver.started.cache_clear()
    fake.driver.check_margins()


@pytest.fixture
def simulator(gpu):
    if gpu is None:
        pytest.skip("looks inside the simulator")
    gpu.driver.calls.clear()
    gpu.blas.computed.clear()
    gpu.dnn.computed.clear()
    return gpu


@pytest.fixture
def where(gpu, monkeypatch):
    """PyTorch's name of the device whose tensors `jit` compiles for the GPU. On the simulator that is the CPU."""
    if gpu:
        importlib.import_module("simulator.pytorch").install(monkeypatch, gpu)
        return "cpu"
    if not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return "cuda"
