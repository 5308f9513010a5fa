"""PyTorch's tensors on a GPU, under `jit`. The simulator has CPU tensors in their place."""

import contextlib
import functools
import sys
import warnings

import pytest
import torch
import transformers
from routes import as_one_program, gradients, one_program, perceptron, trainer, under, under_jit
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anfold
from anfold._core.backends.cuda import driver
from anfold._pytorch import devices

STEPS = 4  # the first runs launch by launch, the second is captured, and the others replay


@pytest.fixture
def real(gpu, where):
    if gpu:
        pytest.skip("needs a real GPU")


def batches(where, count=STEPS):
    return [(torch.randn(8, 3, device=where), torch.randint(3, (8,), device=where)) for _ in range(count)]


def generator_state(where):
    return torch.cuda.get_rng_state() if where == "cuda" else torch.get_rng_state()


OPTIMIZERS = {
    "plain": functools.partial(torch.optim.AdamW, foreach=False),
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@as_one_program
def test_training(jit, where, kind):
    model = perceptron().to(where)
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=0.1)
    step, schedule = jit(trainer(model, optimizer)), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for x, y in batches(where):
        yield step(x, y), gradients(model), model.state_dict(), optimizer.state_dict()["state"]
        schedule.step()


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@under(anfold.jit, 3e-3)
def test_a_scaler_skips_a_step_that_overflows(jit, where, kind):
    model, scaler = perceptron().to(where), torch.amp.GradScaler(where, 2.0**10, growth_interval=2)
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=0.01)

    @jit
    def step(x, y, factor):
        optimizer.zero_grad()
        with torch.autocast(where, torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    for (x, y), factor in zip(batches(where, 6), (1.0, 1.0, 1.0, 1e9, 1.0, 1.0)):
        yield step(x, y, factor), model.state_dict(), scaler.get_scale()
    if jit is anfold.jit:  # before any other optimiser the scaler itself asks whether all is finite
        assert len(anfold.explain(step).reads) == (kind != "fused")


@as_one_program
def test_a_module_with_backward_outside(jit, where):
    model = nn.Sequential(perceptron(), nn.Dropout(0.25), nn.LayerNorm(3)).to(where)
    step = trainer(jit(model), torch.optim.SGD(model.parameters(), 0.1))
    for x, y in batches(where):
        yield step(x, y), gradients(model)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(4, 16, 3), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout1d(0.25))
        self.recurrent, self.layer = nn.LSTM(16, 16, batch_first=True), nn.TransformerEncoderLayer(16, 2, 8)

    def forward(self, x):
        return self.layer(self.recurrent(self.features(x).mT)[0]).mean(1)


@pytest.mark.filterwarnings("error")
@under(one_program, 2e-3)
def test_the_layers_that_pytorch_gives_to_cudnn(jit, real, where):
    model = Mixed().to(where)
    step = jit(trainer(model, torch.optim.SGD(model.parameters(), 0.1)))
    for _ in range(STEPS):
        yield step(torch.randn(6, 4, 9, device=where), torch.randint(16, (6,), device=where)), model.state_dict()


@under_jit
def test_a_second_derivative_through_a_foreign_call(jit, where):
    x = torch.randn(2, 8, device=where, requires_grad=True)
    (slope,) = torch.autograd.grad(jit(lambda: torch.fft.rfft(x).abs().pow(3).sum())(), x, create_graph=True)
    yield slope.contiguous(), torch.autograd.grad(slope.square().sum(), x)[0].contiguous()


# Draws


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@as_one_program
def test_dropout_has_pytorchs_values_and_moves_its_generator(jit, where, dtype):
    @jit
    def drop(x):
        first, state = F.dropout(x, 0.5), generator_state(where)
        noise = torch.rand(5, device=where)
        others = [F.dropout(each, 0.75) for each in (x.T, x[:, ::2], x[:3, :3].T * 2)]
        torch.manual_seed(torch.initial_seed() + 1)
        return first, state, noise, others, F.dropout(x + 1, 0.5, inplace=True)

    for _ in range(STEPS):
        yield drop(torch.randn(40, 24, device=where).to(dtype)), generator_state(where)


def test_a_draw_that_nothing_uses_still_moves_the_generator(where):
    x, states = torch.ones(8, device=where), []
    for wrap in (lambda function: function, anfold.jit):
        torch.manual_seed(0)
        wrap(lambda: F.dropout(x, 0.5).shape)()
        states.append(generator_state(where))
    assert torch.equal(*states)


class Block(nn.Module):
    def __init__(self, rate=0.25):
        super().__init__()
        self.projection, self.rate = nn.Linear(16, 48), rate

    def forward(self, x):
        query, key, value = self.projection(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=self.rate, is_causal=True)
        return x + F.dropout(attended.transpose(1, 2).flatten(2), 0.25)


@pytest.mark.parametrize("reentrant", [False, True])
@as_one_program
def test_checkpoints_draw_the_same_again(jit, where, reentrant):
    blocks = nn.Sequential(Block(), Block()).to(where)

    @jit
    def step(x):
        blocks.zero_grad()
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        x.square().mean().backward()

    for _ in range(STEPS):
        step(torch.randn(2, 6, 16, device=where, requires_grad=True))
        yield gradients(blocks), generator_state(where)


# Attention


def attention_case(case, where):
    """The shapes of the queries and of the keys and values, and the other arguments."""
    return {
        "plain": lambda: ((2, 4, 24, 16), (2, 4, 40, 16), {}),
        "causal": lambda: ((2, 4, 37, 16), (2, 4, 37, 16), {"is_causal": True, "scale": 0.5}),
        "mask": lambda: ((2, 4, 21, 16), (2, 4, 21, 16), {"attn_mask": torch.rand(2, 1, 1, 21, device=where) > 0.3}),
        "bias": lambda: (
            (2, 4, 9, 16),
            (2, 4, 11, 16),
            {"attn_mask": torch.randn(9, 11, device=where).requires_grad_()},
        ),
        "shared": lambda: ((2, 4, 24, 16), (2, 2, 24, 16), {"enable_gqa": True, "is_causal": True}),
        "odd": lambda: ((2, 4, 24, 12), (2, 4, 24, 12), {}),
        "three axes": lambda: ((4, 8, 16), (4, 8, 16), {}),
    }[case]()


ATTENTION_CASES = ["plain", "causal", "mask", "bias", "shared", "odd", "three axes"]


def attention_steps(jit, where, case, rate, lowered, kernel=contextlib.nullcontext):
    queries, keys, options = attention_case(case, where)
    learned = [each for each in options.values() if getattr(each, "requires_grad", False)]

    @jit
    def step(weights, *operands):
        with torch.autocast(where, torch.bfloat16, lowered), kernel():
            out = F.scaled_dot_product_attention(*[x.transpose(-2, -3) for x in operands], dropout_p=rate, **options)
        found = torch.autograd.grad((out * weights).sum(), [*operands, *learned])
        return out.detach().contiguous() if case == "odd" else out.detach(), [each.contiguous() for each in found]

    for _ in range(STEPS):
        operands = [torch.randn(shape, device=where).transpose(-2, -3).contiguous() for shape in (queries, keys, keys)]
        yield step(torch.randn(queries, device=where), *[x.requires_grad_() for x in operands]), generator_state(where)


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("case", ATTENTION_CASES)
@as_one_program
def test_attention(jit, where, case, rate):
    yield from attention_steps(jit, where, case, rate, False)


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("case", ATTENTION_CASES)
@under(anfold.jit, 2e-2)
def test_each_kernel_of_attention(jit, real, where, case, kernel, rate):
    if (case, kernel) == ("shared", "EFFICIENT_ATTENTION"):
        pytest.skip("PyTorch composes this one, which `test_attention` compares in float32")
    kinds = torch.nn.attention.SDPBackend
    allowing = functools.partial(torch.nn.attention.sdpa_kernel, [getattr(kinds, kernel), kinds.MATH], True)
    yield from attention_steps(jit, where, case, rate, True, allowing)


@pytest.mark.parametrize("rate", [0.0, 0.25])
@as_one_program
def test_attention_at_new_lengths(jit, where, rate):
    block = Block(rate).to(where)
    attend = jit(lambda x: torch.autograd.grad(block(x).square().sum(), [*block.parameters()]))
    for length in (6, 7, 9, 10, 11, 6):
        yield attend(torch.randn(2, length, 16, device=where)), generator_state(where)


def launches_of(jitted):
    return [launch for program in jitted._memory.last.programs for launch in program.plan.launches]


def test_a_mask_of_ranges_is_recognised_by_its_numbers(where):
    def attend(x, offset):
        places = torch.arange(16, device=where)
        return F.scaled_dot_product_attention(x, x, x, (places <= places[:, None] + offset).expand(2, 1, 16, 16))

    jitted, x = anfold.jit(attend), torch.randn(2, 2, 16, 8, device=where)
    for offset, is_causal, operands in ((0, True, 3), (3, False, 4), (15, False, 3), (0, True, 3)):
        torch.testing.assert_close(jitted(x, offset), attend(x, offset), rtol=1e-4, atol=1e-4)
        (launch,) = [each for each in launches_of(jitted) if each.origin.name == "fused_attention"]
        assert dict(launch.kernel.kernel.arguments)["is_causal"] is is_causal
        assert sum(not operand.writes for operand in launch.operands) == operands


# The host


def language_model(where, layers):
    sizes = dict(hidden_size=32, num_attention_heads=2, num_key_value_heads=1, intermediate_size=32, vocab_size=50)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes)).to(where)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-2, fused=layers > 1)

    def step(ids):
        optimizer.zero_grad()
        with torch.autocast(where, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize("layers", [1, 3])
def test_a_repeated_step_never_waits_and_hardly_calls_the_driver(gpu, where, layers):
    steps = []
    for wrap in (lambda step: step, anfold.jit):
        torch.manual_seed(0)
        steps.append(wrap(language_model(where, layers)))
    for number, ids in enumerate(torch.randint(50, (8, 2, 16), device=where)):
        if gpu:
            gpu.driver.calls.clear()
        else:
            torch.cuda.set_sync_debug_mode("error" if number > 5 else "default")
        try:
            loss = steps[1](ids)
        finally:
            gpu or torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(loss, steps[0](ids), rtol=1e-2, atol=1e-2)
    assert not anfold.explain(steps[1]).reads
    if gpu:
        assert gpu.driver.calls.total() <= 12 and not any("Synchronize" in name for name in gpu.driver.calls)


@pytest.mark.parametrize("look", [torch.Tensor.item, torch.Tensor.cpu, torch.Tensor.nonzero])
def test_a_failed_check_is_raised_before_python_sees_a_value(gpu, where, look):
    table, seen = torch.ones(3, 2, device=where), []
    lookup = anfold.jit(lambda index: seen.append(look(F.embedding(index, table).sum())))
    lookup(torch.tensor([1], device=where))
    if gpu and look is torch.Tensor.cpu:
        pytest.skip("the tensor is there already")
    with pytest.raises(IndexError), gpu.driver.held_back() if gpu else contextlib.nullcontext():
        lookup(torch.tensor([3], device=where))
    assert len(seen) == 1


@pytest.mark.parametrize("missing", ["cuda.bindings.driver", "nvmath"])
def test_without_the_extra_pytorch_does_the_work(gpu, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(driver, "started", functools.cache(driver.started.__wrapped__))
    monkeypatch.setattr(devices, "known", {})
    monkeypatch.setattr(devices, "_open", lambda _, real=devices._open: real(torch.device("cuda", 0)))
    step, x = anfold.jit(lambda x: (x * 2).sum()), torch.ones(3)
    with pytest.warns(anfold.PerformanceWarning, match=r"leaves the tensors on cuda:0 .*anfold\[cuda\]") as caught:
        assert [step(x).item() for _ in range(40)] == [6] * 40
    assert len(caught) == 1


@as_one_program
def test_work_on_the_cpu_in_between_cuts_nothing(jit, real, where):
    weight = torch.randn(4, 4, device=where)

    @jit
    def step(x, y, factor):
        hidden = x.to(where, non_blocking=True) @ weight * factor
        order = torch.arange(4).flip(0) + (y > 9)[0]
        hidden = hidden * (factor * 2) + torch.stack([factor.type_as(hidden), factor.to(hidden)]).sum()
        return (hidden + y.cuda())[order.to(where)] * torch.tensor(2.0, device=where) + torch.tensor(1.0)

    for _ in range(STEPS):
        yield step(torch.randn(4, 4).pin_memory(), torch.randn(4, 4), torch.randn(()))


@under_jit
def test_streams_and_events_keep_their_order(jit, real, where):
    side, large = torch.cuda.Stream(), torch.randn(2048, 2048, device=where) / 45

    @jit
    def step(x):
        slow = x @ large @ large
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            other = (slow @ large).tanh()
            done = side.record_event()
        torch.cuda.current_stream().wait_event(done)
        return other + slow

    for _ in range(STEPS):
        yield step(torch.randn(2048, 2048, device=where))


def test_events_time_the_work_between_them(real, where):
    x, (start, end) = torch.randn(8192, 8192, device=where), [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    @anfold.jit
    def timed():
        start.record()
        product = x @ x
        end.record()
        torch.cuda.synchronize()
        return product, torch.cuda.current_stream().query()

    assert timed()[1] and [read.reason for read in anfold.explain(timed).reads] == ["an event is recorded"]


@pytest.mark.parametrize("inside", [False, True])
def test_the_users_own_capture_is_left_to_pytorch(real, where, inside):
    x, graph = torch.ones(64, device=where), torch.cuda.CUDAGraph()
    double = anfold.jit(lambda: F.dropout(x, 1e-9) * 2)

    def capture():
        double()
        with torch.cuda.graph(graph):
            return double()

    result = (anfold.jit(capture) if inside else capture)()
    anfold.jit(lambda: (x.add_(1), graph.replay()))()
    assert result.tolist() == [4] * 64


@under_jit
def test_foreign_calls_that_wait_or_check_values(jit, real, where):
    @jit
    def step(x, scores, targets):
        torch._assert_async((x * x).sum() >= 0)
        loss = F.ctc_loss(scores.log_softmax(-1), targets, [6, 6], [3, 2])
        return loss, torch.fft.rfft(x).abs(), torch.linalg.eigvalsh(x @ x.T), torch.linalg.matrix_exp(x), x.mode()[0]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(STEPS):
            x, scores = torch.randn(4, 4, device=where), torch.randn(6, 2, 5, device=where)
            yield step(x, scores, torch.randint(1, 5, (2, 3), device=where))


def test_pytorch_goes_on_after_a_capture_is_spoiled(real, where):
    x, device = torch.ones(4, device=where), devices.target_for(torch.device(where))
    with pytest.raises(RuntimeError):
        device.capture(lambda: (x + torch.rand_like(x)).sum().item())
    torch.cuda.empty_cache()
    drop = anfold.jit(lambda: F.dropout(x + torch.rand_like(x), 0.5))
    assert all(drop().isfinite().all() for _ in range(STEPS))
