"""Tensors on the GPU: where results land, moving them, faults, memory and sharing."""

import contextlib
import copy
import io
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import anfold
import anfold.nn.functional as F
from anfold._core.backends.cuda import dnn, driver
from anfold.testing import assert_close
from anfold.utils.checkpoint import checkpoint


def numbers(*shape, device="cuda", dtype=anfold.float32):
    return anfold.randn(shape, generator=anfold.Generator().manual_seed(sum(shape))).to(dtype).to(device)


def test_importing_loads_nothing_of_nvidia():
    code = "import sys, anfold; anfold.ones(2).sum(); assert not {'cuda', 'cudnn', 'nvmath'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("missing", "advice"), [("package", r"anfold\[cuda\]"), ("driver", "NVIDIA's driver")])
def test_what_is_missing_is_named(missing, advice, monkeypatch):
    if driver.is_available():
        pytest.skip("there is a GPU")
    if missing == "package":
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    else:
        pytest.importorskip("cuda.bindings.driver")
    assert not anfold.cuda.is_available() and anfold.cuda.device_count() == 0
    for use in (lambda: anfold.ones(2, device="cuda"), anfold.ones(2).cuda, anfold.nn.Linear(1, 1).cuda):
        with pytest.raises(RuntimeError, match=advice):
            use()


def test_moving(gpu):
    host = anfold.arange(6.0).view(2, 3)
    x = host.to("cuda")
    assert (x.device, x.is_cuda, x.to("cuda:0") is x) == (anfold.device("cuda:0"), True, True)
    assert x.T[1:].cpu().tolist() == [[1, 4], [2, 5]] and x.flip(1).tolist() == host.flip(1).tolist()
    assert repr(x[0]) == "tensor([0., 1., 2.], device='cuda:0')" and x[:0].cpu().shape == (0, 3)
    file = io.BytesIO()
    anfold.save({"x": x}, file)
    file.seek(0)
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), anfold.load(file)["x"], host.type_as(x)):
        assert twin.is_cuda and twin.tolist() == host.tolist()
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        x.numpy()
    with pytest.raises(RuntimeError, match="one GPU"):
        host.to("cuda:1")


def test_other_gpus_can_be_asked_about(simulator):
    x, count = numbers(2), anfold.cuda.device_count()
    assert [bool(anfold.cuda.memory_allocated(index)) for index in range(count)] == [True, False, False, False]
    assert {anfold.cuda.get_device_capability(index) for index in range(count)} == {(9, 0)}
    anfold.cuda.synchronize(1)
    with pytest.raises(RuntimeError, match="invalid device ordinal 4"):
        anfold.cuda.get_device_name(count)
    with pytest.raises(RuntimeError, match="has taken cuda:0"):
        anfold.cuda.set_device(1)
    assert x.device.index == anfold.cuda.current_device() == 0


def test_what_is_made_beside_a_gpu_tensor_is_on_the_gpu(gpu, jit):
    @jit
    def make(x):
        made = [anfold.zeros_like(x), x.new_ones(2), x.new_tensor([1, 2]), anfold.rand_like(x), x.tril()]
        return [*made, anfold.arange(3, device=x.device), x[[1, 0]], anfold.tensor(2.0) * x, F.dropout(x)]

    assert all(tensor.is_cuda for tensor in make(numbers(2, 3)))
    assert all(tensor.is_cpu for tensor in make(numbers(2, 3, device="cpu")))


def test_mixed_devices_are_refused(gpu, jit):
    x, host = numbers(2, 3), anfold.ones(2, 3)
    for name, function in [("add", anfold.add), ("cat", lambda *both: anfold.cat(both)), ("linear", F.linear)]:
        with pytest.raises(RuntimeError, match=f"{name}: expected all tensors to be on the same device"):
            jit(function)(x, host)


def test_writes_keep_the_device_of_their_target(gpu, jit):
    @jit
    def write(x, host):
        x[0] = host[1]
        x[1, 1:].fill_(7)
        x[[0], [2]] = 9
        host[0].copy_(x[1])

    x, host = anfold.zeros(2, 3, device="cuda"), anfold.arange(6.0).view(2, 3)
    write(x, host)
    assert x.is_cuda and x.tolist() == [[3, 4, 9], [0, 7, 7]]
    assert host.is_cpu and host.tolist() == [[0, 7, 7], [3, 4, 5]]


def test_gradients_land_on_the_device_of_their_tensor(gpu, jit):
    host, scalar = anfold.ones(4, requires_grad=True), anfold.tensor(3.0, requires_grad=True)
    x = anfold.ones(4, device="cuda", requires_grad=True)
    jit(lambda: (host.cuda() * scalar).cpu().sum() + x.floor().sum())().backward()
    assert (host.grad.is_cpu, scalar.grad.is_cpu, x.grad.is_cuda) == (True, True, True)
    assert (host.grad.tolist(), scalar.grad.item(), x.grad.tolist()) == ([3] * 4, 4, [0] * 4)


def test_a_moved_module_is_traced_again(gpu):
    model = anfold.nn.Linear(3, 2)
    run = anfold.jit(lambda: model(anfold.ones(4, 3, device=model.weight.device)))
    wanted = run()
    model.cuda()
    assert_close(run(), wanted.cuda())


def test_a_gradient_rule_branches(gpu, jit):
    gradient = jit(anfold.grad(anfold.prod))
    for factors, wanted in ([2.0, 3.0, 4.0], [12, 8, 6]), ([2.0, 0.0, 4.0], [0, 8, 0]):
        found = gradient(anfold.tensor(factors, device="cuda"))
        assert found.is_cuda and found.tolist() == wanted


def test_a_report_counts_the_arithmetic_of_library_calls(gpu):
    step = anfold.jit(lambda a, b, x, w: (a @ b, F.conv2d(x, w)))
    step(numbers(8, 16), numbers(16, 24), numbers(2, 8, 6, 6), numbers(16, 8, 3, 3))
    assert sum(kernel.flops for kernel in anfold.explain(step).kernels) == 2 * (8 * 16 * 24 + 2 * 16 * 4 * 4 * 72)


def test_random_numbers(gpu):
    def draws(wrap):
        anfold.manual_seed(3)
        draw = wrap(lambda: anfold.rand(400, device="cuda"))
        return [draw().tolist() for _ in range(3)]

    first, second, _ = eager = draws(lambda function: function)
    assert eager == draws(anfold.jit) and first != second and 180 < sum(first) < 220
    assert first != anfold.rand(400, generator=anfold.Generator().manual_seed(3)).tolist()
    assert first == anfold.rand(400, device="cuda", generator=anfold.Generator("cuda").manual_seed(3)).tolist()


def test_a_forked_worker_can_seed_but_not_use_the_gpu(gpu):
    def collate(batch):
        anfold.manual_seed(0)
        with pytest.raises(RuntimeError, match="spawn"):
            anfold.ones(1).cuda()
        return batch

    anfold.rand(400, device="cuda")
    assert list(anfold.utils.data.DataLoader([1], num_workers=1, collate_fn=collate)) == [[1]]


def test_checkpoint_draws_the_same_again(gpu):
    x = anfold.ones(64, device="cuda", requires_grad=True)

    @anfold.jit
    def step():
        y = checkpoint(F.dropout, x)
        return y.detach(), anfold.autograd.grad(y.sum(), x)[0]

    assert_close(*step())


def test_a_bad_index_is_raised_at_the_next_synchronisation(gpu):
    x = numbers(4, 3)
    x[anfold.tensor([1, 1 << 40], device="cuda")]
    later = x + 1
    with pytest.raises(IndexError, match=f"index {1 << 40} is out of range for size 4"):
        anfold.cuda.synchronize()
    assert_close(later.cpu(), x.cpu() + 1)


WRITES = {
    "setitem": lambda x, bad, ones: x.__setitem__(bad, 5),
    "two indices": lambda x, bad, ones: x.T.__setitem__((bad.clamp_max(1), bad), 5),
    "index_add_": lambda x, bad, ones: x.index_add_(0, bad, ones),
    "index_fill_": lambda x, bad, ones: x.index_fill_(0, bad, 5),
    "scatter_reduce_": lambda x, bad, ones: x.scatter_reduce_(0, bad.expand(2, 2), ones, "mean"),
    "one tensor index": lambda x, bad, ones: x.__setitem__(bad[1], 5),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_at_a_bad_index_writes_nothing(gpu, name):
    x, bad = anfold.zeros(3, 2, device="cuda"), anfold.tensor([1, 9], device="cuda")
    with pytest.raises(IndexError, match="index 9"):
        WRITES[name](x, bad, anfold.ones(2, 2, device="cuda"))
        anfold.cuda.synchronize()
    assert x.tolist() == [[0, 0]] * 3


def test_a_failed_step_changes_no_state(gpu):
    table, product = anfold.zeros(4, 4, device="cuda"), anfold.zeros(4, 4, device="cuda")
    count, ones = anfold.zeros((), dtype=anfold.int64, device="cuda"), anfold.ones(4, 4, device="cuda")

    @anfold.jit
    def step(index):
        count.add_(1)
        table.index_add_(0, index, ones[:2])
        product.copy_(table @ ones)
        return table.sum()

    good, bad = (anfold.tensor(index, device="cuda") for index in ([0, 0], [1, 9]))
    for done in range(3):
        with pytest.raises(IndexError, match=r"(?s)index 9 .*test_tensors.py"):
            step(bad).item()
        assert (count.item(), table.sum().item(), product.sum().item()) == (done, 8 * done, 32 * done)
        assert step(good).item() == 8 * done + 8


def test_a_failed_call_drops_its_writes(gpu):
    x, bad = anfold.ones(4, device="cuda"), anfold.tensor([9], device="cuda")
    held = {"x": x}
    for function in (lambda x, index: x.mul_(2)[index], lambda x, index: held.update(x=(x * 2)[index])):
        with pytest.raises(IndexError):
            anfold.jit(function)(x, bad), anfold.cuda.synchronize()
        assert x.tolist() == [1] * 4
    assert held["x"].tolist() == [2]  # the assignment stands, and a bad index reads place 0


def test_a_step_is_replayed_as_one_graph(simulator):
    total, calls = anfold.zeros(8, device="cuda"), simulator.driver.calls
    step = anfold.jit(lambda x: total.add_(x.softmax(0) * x.sum()) * 2)
    batches = [anfold.full((8,), float(value), device="cuda") for value in range(1, 8)]
    results = [step(batch) for batch in batches[:4]]
    held = total.clone(), total.detach() + 0
    calls.clear()
    results += [step(batch) for batch in batches[4:]]
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"], calls["cuStreamSynchronize"]) == (3, 0, 0)
    anfold.cuda.empty_cache()
    results.append(step(anfold.full((9,), 8.0, device="cuda")[1:]))
    assert [result[0].item() for result in results] == [n * (n + 1) for n in range(1, 9)]
    assert [each[0].item() for each in held] == [10, 10]
    assert "given.places" in anfold.explain(step).kernels[0].source


def test_a_linear_layer_is_one_call_of_the_library(simulator):
    x, weight, bias = numbers(2, 3, 8), numbers(5, 8), numbers(6)[1:].clone()
    simulator.driver.calls.clear()
    y = F.linear(x, weight, bias)
    assert simulator.blas.computed == ["COMPUTE_32F BIAS"] and not simulator.driver.calls["cuLaunchKernel"]
    assert_close(y.cpu(), F.linear(x.cpu(), weight.cpu(), bias.cpu()))


def test_the_profiler_times_kernels_with_events(simulator):
    step, x = anfold.jit(lambda x: (x.exp() @ x).tanh()), numbers(4, 4)
    wanted = [step(x).tolist() for _ in range(2)][1]
    with anfold.profiler.profile() as profiler:
        assert [step(x).tolist() for _ in range(3)] == [wanted] * 3
    rows = {row.key: (row.count, row.cpu_time) for row in profiler.key_averages()}
    assert rows == {"exp": (3, 1000), "matrix_product": (3, 0), "tanh": (3, 1000)}  # by the simulator's clock
    assert simulator.driver.calls["cuEventCreate"] == simulator.driver.calls["cuEventDestroy"] == 12


def test_a_scaled_step_never_waits_for_the_host(simulator):
    weight, scaler = anfold.nn.Parameter(anfold.ones(4, 4, device="cuda")), anfold.GradScaler(init_scale=8)
    optimizer = anfold.optim.SGD([weight], lr=0.25)

    @anfold.jit
    def step(x):
        optimizer.zero_grad()
        with anfold.autocast("cuda"):
            scaler.scale((x @ weight).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    for value in (1.0, 1e9, 1.0):
        step(anfold.full((1, 4), value, device="cuda"))
    assert not simulator.driver.calls["cuStreamSynchronize"]
    assert (weight.tolist(), scaler.get_scale()) == ([[0.5] * 4] * 4, 4)


def test_autocast_keeps_reductions_and_norms_in_float32(gpu):
    x = numbers(2, 8)
    with anfold.autocast("cuda"):
        half = F.linear(x, x)
        full = [half.sum(), half.softmax(0), half**2, F.layer_norm(half, (2,), x[0, :2]), F.mse_loss(half, half)]
        kept = [half, half.relu(), half.mean(), half.clone().exp_()]
        assert (x.cpu() @ x.cpu().T).dtype is anfold.float32
    assert [{each.dtype for each in group} for group in (full, kept)] == [{anfold.float32}, {anfold.float16}]


def test_threads_share_the_gpu(gpu):
    step, found = anfold.jit(lambda x: (x * 2).sum()), {}

    def work(value):
        found[value] = {step(anfold.full((8,), value, device="cuda")).item() for _ in range(10)}

    threads = [threading.Thread(target=work, args=(value,)) for value in (1.0, 2.0, 3.0)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert found == {1: {16}, 2: {32}, 3: {48}}


@pytest.mark.parametrize("dtype", [anfold.float32, anfold.bfloat16], ids=str)
def test_dlpack_shares_memory(gpu, dtype):
    x = anfold.zeros(2, 4, dtype=dtype, device="cuda")
    assert x.__dlpack_device__() == (2, 0)
    twin = anfold.from_dlpack(x[:, 1:])
    twin.fill_(2)
    assert twin.is_cuda and twin.dtype is dtype and x.tolist() == [[0, 2, 2, 2]] * 2
    if gpu is None and torch.cuda.is_available():
        assert anfold.from_dlpack(torch.from_dlpack(x) + 1).tolist() == [[1, 3, 3, 3]] * 2


def test_dlpack_copies_to_the_cpu_when_asked(gpu):
    x = anfold.arange(4.0, device="cuda")
    for twin in (np.from_dlpack(x, device="cpu"), anfold.from_dlpack(x, device="cpu")):
        twin[0] = 7
        assert twin.tolist() == [7, 1, 2, 3] and x.tolist() == [0, 1, 2, 3]
    with pytest.raises(BufferError, match="without a copy"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(BufferError, match=r"device \(2, 1\) directly"):
        x.__dlpack__(dl_device=(2, 1))
    with pytest.raises(ValueError, match="not on cpu"):
        anfold.from_dlpack(x, device="cpu", copy=False)

    class Old:
        """A producer that knows of no `dl_device`."""

        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, stream=None):
            return x.__dlpack__(stream=stream)

    assert anfold.from_dlpack(Old(), device="cpu").numpy().tolist() == [0, 1, 2, 3]


def gradients_of(function, *tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*tensors)
    return [out.detach(), *anfold.autograd.grad(out, tensors, out.detach())]


def convolutions(x, weight, bias):
    y = F.conv2d(x[1:], weight, bias, (2, 1), (1, 0), (1, 2), 2)
    return F.conv_transpose2d(y, weight, None, 2, 1, 1, 2)


def attention(x):
    query, key, value = (part.unflatten(2, (2, 24)).transpose(1, 2) for part in x.chunk(3, 2))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


CASES = {
    "convolution": (convolutions, [(3, 6, 7, 7), (4, 3, 3, 2), (4,)], anfold.float32, 1e-4),
    "attention": (attention, [(2, 16, 144)], anfold.float16, 3e-2),
}


def check_against_the_cpu(name, jit):
    function, shapes, dtype, bound = CASES[name]
    tensors = [numbers(*shape, dtype=dtype) for shape in shapes]
    wanted = gradients_of(function, *[tensor.cpu().double() for tensor in tensors])
    for found, exact in zip(jit(lambda: gradients_of(function, *tensors))(), wanted, strict=True):
        assert (found.cpu() - exact).abs().max() < bound * exact.abs().max()


@pytest.mark.parametrize("name", CASES)
def test_cudnn(gpu, name, jit):
    done = len(gpu.dnn.computed) if gpu else 0
    check_against_the_cpu(name, jit)
    if gpu:
        methods = {"conv_fprop", "conv_dgrad", "conv_wgrad"} if name == "convolution" else {"sdpa", "sdpa_backward"}
        assert {method for method, _ in gpu.dnn.computed[done:]} == methods


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("failure", [None, RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")], ids=["no engine", "error"])
def test_what_cudnn_refuses(simulator, name, failure, monkeypatch):
    monkeypatch.setattr(simulator.dnn, "refuses", failure or simulator.dnn.cudnnGraphNotSupportedError)
    monkeypatch.setattr(dnn, "plan", dnn.plan.__wrapped__)
    with pytest.warns(RuntimeWarning, match="cuDNN could not plan") if failure else contextlib.nullcontext():
        check_against_the_cpu(name, anfold.jit)
    assert not simulator.dnn.computed


def test_tf32_is_off_until_it_is_allowed(simulator):
    x = numbers(1, 2, 2, 2)
    step = anfold.jit(lambda: (x @ x, F.conv2d(x, x)))
    step()
    anfold.backends.cuda.matmul.allow_tf32 = anfold.backends.cudnn.allow_tf32 = True
    anfold.use_deterministic_algorithms(True)
    step()
    assert anfold.get_float32_matmul_precision() == "high"
    assert simulator.blas.computed == ["COMPUTE_32F", "COMPUTE_32F_FAST_TF32"]
    (_, first), (_, second) = simulator.dnn.computed
    assert (first - second, second - first) == ({"TENSOR_CORE"}, {"NONDETERMINISTIC"})


def test_a_checkpoint_on_the_cpu_stays_there_once_the_gpu_is_in_use(gpu):
    anfold.rand(1, device="cuda")
    x = anfold.ones(3, requires_grad=True)
    anfold.jit(lambda: checkpoint(anfold.square, x).sum().backward())()
    assert x.grad.device.type == "cpu" and x.grad.tolist() == [2, 2, 2]


def test_assert_close_across_devices(gpu):
    x = numbers(3)
    for first, second in ((x, x.cpu()), (x.cpu(), x)):
        assert_close(first, second, check_device=False)
        with pytest.raises(AssertionError, match="3 of 3 elements"):
            assert_close(first, second + 1, check_device=False)


def test_functions_with_a_method_for_large_operands(gpu):
    def results(device):
        x = numbers(70, 9, device=device)
        places = anfold.zeros(300, dtype=anfold.int64, device=device)
        table = anfold.zeros(400, dtype=anfold.bfloat16, device=device)
        return [
            *x.topk(3, 0),
            *x.median(0),
            anfold.cdist(x, x),
            F.conv_transpose1d(x[:8, :3], x[:8, None], stride=17),
            anfold.nn.utils.rnn.pad_sequence([x[:3], x[:1], x[:5]], True),
            table.index_add(0, places, table[:300] + 1),
        ]

    for ours, expected in zip(results("cuda"), results("cpu"), strict=True):
        assert_close(ours.cpu(), expected)
