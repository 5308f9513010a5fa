"""Settings for the whole run, made before anfold is imported, and the fixtures that every folder shares."""

import atexit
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
from anfold._core.runtime import background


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
