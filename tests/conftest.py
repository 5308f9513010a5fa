"""Settings for the whole run, made before anfold is imported, and the fixtures that every folder shares."""

import atexit
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile

import pytest

os.environ["ANFOLD_VERIFY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch is only the oracle, and its idle threads would spin beside ours
os.environ.setdefault("ANFOLD_NUM_THREADS", str(min(max(os.cpu_count() or 1, 2), 8)))  # ours would follow that one

# The first process makes the cache. Its workers and their subprocesses inherit it, so each kernel compiles once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["ANFOLD_CACHE_DIR"] = tempfile.mkdtemp(prefix="anfold-tests-")
    atexit.register(shutil.rmtree, os.environ["ANFOLD_CACHE_DIR"], ignore_errors=True)

from fuzz.tuning import tuned

import anfold
from anfold._core.backends.cuda import driver
from anfold._core.runtime import background
from anfold._core.support.settings import settings


@pytest.fixture(params=["eager", "compiled"])
def jit(request):
    """Runs a test twice: with functions left as they are, and with `anfold.jit`."""
    return anfold.jit if request.param == "compiled" else lambda function: function


@pytest.fixture
def background_workers(monkeypatch):
    """Three threads that a call may leave work to, even if an earlier test has taken a raw address."""
    monkeypatch.setattr(background, "_allowed", True)
    with tuned(3, small=False):
        yield


@pytest.fixture(autouse=True)
def leaves_no_mode_in_pytorch():
    yield
    assert "torch" not in sys.modules or not sys.modules["torch"]._C._len_torch_function_stack()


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
def where(gpu, monkeypatch):
    """PyTorch's name of the device whose tensors `jit` compiles for the GPU. On the simulator that is the CPU."""
    if gpu:
        importlib.import_module("simulator.pytorch").install(monkeypatch, gpu)
        return "cpu"
    if not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return "cuda"
