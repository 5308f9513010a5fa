"""Programs on another library's GPU tensors. That library is PyTorch on a GPU, and a stand-in on the simulator."""

import array
import contextlib
import ctypes

import numpy as np
import pytest
import torch

from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir import dtypes
from anfold._core.ir.emitter import named
from anfold._core.ir.graph import build_graph
from anfold._core.ir.layout import Layout
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.control import Foreign
from anfold._core.runtime.arrays import meta_of, on_host
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.support.errors import Source
from anfold._core.support.settings import GpuFlags


class TorchLender:
    def __init__(self):
        self.flags, self.captures, self._side = GpuFlags(), 0, torch.cuda.Stream()

    def stream(self):
        return torch.cuda.current_stream().cuda_stream

    def allocate(self, nbytes):
        block = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        return block, block.data_ptr()

    def capture(self, work):
        self.captures += 1
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._side):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def switches(self):
        return self.flags


@pytest.fixture(params=["default stream", "other stream"])
def lender(gpu, request):
    is_default = request.param == "default stream"
    if gpu:
        yield gpu.new_lender(0 if is_default else 0x60)
    elif not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    else:
        with contextlib.nullcontext() if is_default else torch.cuda.stream(torch.cuda.Stream()):
            yield TorchLender()


@pytest.fixture
def where(gpu):
    """The device on which PyTorch keeps the tensors that count as the GPU's. `jit` has no part in these tests."""
    return "cpu" if gpu else "cuda"


class _Floats:
    def __init__(self, address, shape, strides):
        self.__cuda_array_interface__ = dict(
            version=2, data=(address, False), typestr="<f4", shape=shape, strides=tuple(4 * step for step in strides)
        )


def floats_at(address, layout, where):
    if where == "cuda":
        return torch.as_tensor(_Floats(address, layout.shape, layout.strides), device="cuda")
    memory = (ctypes.c_float * layout.span()[1]).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32).as_strided(layout.shape, layout.strides)


class LentWork(Foreign):
    """A function of one float32 tensor, whose result has its shape."""

    function: object
    where: str
    has_effect = True

    def infer(self, inputs, sizes):
        return inputs

    def bind_at(self, types, layouts):
        def run(addresses):
            result = self.function(floats_at(addresses[0], layouts[0], self.where))
            floats_at(addresses[1], Layout.dense(types[0].shape), self.where).copy_(result)

        return run


def compiled(function, lender, operands, donated=None, blank=()):
    """NumPy's arrays among the operands are inputs on the CPU."""
    metas = []
    for x in operands:
        x, device = (torch.from_numpy(x), CPU) if isinstance(x, np.ndarray) else (x, CUDA)
        dtype = dtypes.BY_NUMPY[np.dtype(str(x.dtype).removeprefix("torch."))]
        metas.append(meta_of(dtype, Layout(tuple(x.shape), x.stride()), device))
    graph = build_graph(function, tuple(meta.type for meta in metas))
    return compile_graph(graph, metas, donated, True, frozenset(blank), lender)


def run(program, lender, operands):
    addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr() for x in operands]
    results = program.run_at(array.array("q", addresses), lender)
    assert [result.meta for result in results] == [place.meta for place in program.result_places]
    return results


def test_a_step_with_foreign_work_is_one_graph(gpu, lender, where):
    def reference(x, weight, rate):
        hidden = torch.nn.functional.dropout((x @ weight).T.cumsum(0), 0.5)
        return hidden.T @ weight, weight - rate * hidden @ x, hidden.sum()

    def step(emit, x, weight, numbers, _):
        work = LentWork(lambda h: torch.nn.functional.dropout(h.cumsum(0), 0.5), where)
        hidden, rate = emit(work, (x @ weight).transpose()), numbers.slice(0, 1, 1).reshape(()).cast(x.dtype)
        return [hidden.transpose() @ weight, weight - rate * (hidden @ x), hidden.sum([0, 1])]

    torch.manual_seed(0)
    batches, start = torch.randn(9, 6, 8, device=where), torch.randn(8, 8, device=where)
    weight, outs, numbers, sums = start.clone(), torch.empty_like(batches), np.zeros(2), []
    program = compiled(step, lender, [batches[0], weight, numbers, outs[0]], {3: 0, 1: 1}, [3])
    torch.manual_seed(1)
    with gpu.driver.held_back() if gpu else contextlib.nullcontext():
        for n, (x, out) in enumerate(zip(batches, outs)):
            if gpu and n == 4:
                gpu.driver.calls.clear(), gpu.driver.streams.clear()
            numbers[1] = n / 1000
            sums += run(program, lender, [x, weight, numbers, out])
    assert lender.captures == 2
    if gpu:
        assert gpu.driver.calls == {"cuCtxGetCurrent": 5, "cuMemcpyHtoDAsync": 5}
        assert set(gpu.driver.streams) == {lender.stream()}
    torch.manual_seed(1)
    for n, (x, out, total) in enumerate(zip(batches, outs, sums)):
        wanted, start, wanted_total = reference(x, start, n / 1000)
        torch.testing.assert_close(out, wanted, rtol=1e-4, atol=1e-3)
        assert float(on_host(total)) == pytest.approx(wanted_total.item(), rel=1e-4, abs=1e-3)
    torch.testing.assert_close(weight, start, rtol=1e-4, atol=1e-4)


def test_a_failure_names_its_node_and_stops_all_but_blank_writes(lender, where):
    def step(emit, state, index, _):
        emit.source = Source("the lookup", 1)
        rows = emit(named("gather", 0, False), state, emit(named("check_index", "lookup", False), index, sizes=(3,)))
        return [state + 1.0, rows]

    state, out = torch.zeros(3, device=where), torch.empty(1, device=where)
    good, bad = torch.tensor([1], device=where), torch.tensor([3], device=where)
    program = compiled(step, lender, [state, good, out], {0: 0, 2: 1}, [2])
    with pytest.raises(IndexError) as caught:
        for index in (good, good, bad, good):
            run(program, lender, [state, index, out])
        CUDA.backend.synchronize()
    assert caught.value.source == Source("the lookup", 1) and state.tolist() == [2, 2, 2]
    run(program, lender, [state, good, out])
    assert state.tolist() == [3, 3, 3] and out.tolist() == [2]


def test_results_on_either_device_and_state_on_the_cpu(lender, where):
    def step(emit, x, count, numbers):
        return [count + 1.0, x.transpose(), emit(Transfer(CUDA, CPU), numbers), emit(Transfer(CPU, CUDA), x * count)]

    operands = x, count, numbers = torch.ones(2, 3, device=where), np.zeros((), np.float32), np.arange(3.0)
    program = compiled(step, lender, operands, {1: 0})
    places = [(place.input, place.meta.device) for place in program.result_places]
    assert places == [(0, CUDA), (None, CUDA), (None, CPU)]
    for n in range(3):
        view, sent, fetched = run(program, lender, operands)
        assert view.address == x.data_ptr() and (on_host(sent) == numbers).all()
        assert (on_host(fetched) == n).all() and count == n + 1


def test_foreign_work_that_waits_is_not_recorded(lender, where):
    class Reading(LentWork):
        waits = True

    x = torch.ones(4, device=where)
    program = compiled(lambda emit, x: [emit(Reading(lambda y: y + y[0].item(), where), x * 2.0)], lender, [x], {0: 0})
    for _ in range(3):
        run(program, lender, [x])
    assert x.tolist() == [64] * 4 and not lender.captures


def test_a_capture_that_fails_is_warned_of(lender, where, monkeypatch):
    x = torch.ones(4, device=where)
    program = compiled(lambda emit, x: [emit(LentWork(torch.neg, where), x * 2.0)], lender, [x], {0: 0})
    monkeypatch.setattr(lender, "capture", lambda work: 1 / 0)
    with pytest.warns(UserWarning, match="launch by launch") as caught:
        for _ in range(3):
            run(program, lender, [x])
    assert x.tolist() == [-8] * 4 and len(caught) == 1


def test_the_switches_are_the_lenders(simulator):
    lender, x = simulator.new_lender(), torch.ones(4, 4)
    program = compiled(lambda emit, x: [x @ x], lender, [x])
    run(program, lender, [x])
    lender.flags = GpuFlags(product_precision="high")
    run(program, lender, [x])
    assert simulator.blas.computed == ["COMPUTE_32F", "COMPUTE_32F_FAST_TF32"]
