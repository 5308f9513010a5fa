"""These tests run on a GPU if there is one, and on the simulator otherwise."""

import pytest


@pytest.fixture
def simulator(gpu):
    if gpu is None:
        pytest.skip("looks inside the simulator")
    gpu.driver.calls.clear()
    gpu.blas.computed.clear()
    gpu.dnn.computed.clear()
    return gpu
