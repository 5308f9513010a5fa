"""How many kernels, copies and bytes a program takes, as `explain` reports them. Each result is checked too."""

import math

import numpy as np
import pytest
import torch

import anfold
from anfold._core.passes.fusion import outline, standalone
from anfold._core.support.settings import settings


def F(fw):
    return fw.nn.functional


def compiled(function, *shapes):
    """The report on `function(anfold, ...)`, once its results equal PyTorch's. A list is a shape of indices."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 8, s) if isinstance(s, list) else rng.standard_normal(s, np.float32) for s in shapes]
    jitted = anfold.jit(lambda *inputs: function(anfold, *inputs))
    ours, theirs = jitted(*map(anfold.tensor, arrays)), function(torch, *map(torch.tensor, arrays))
    for got, want in zip(*[each if isinstance(each, tuple) else (each,) for each in (ours, theirs)], strict=True):
        np.testing.assert_allclose(got.detach().numpy(), want.detach().numpy(), rtol=2e-4, atol=2e-4)
    return anfold.explain(jitted)


def softmax_by_hand(fw, x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def layer_norm_by_hand(fw, x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred**2).mean(-1, keepdim=True) + 1e-5).sqrt() * gain + bias


ONE_KERNEL = {
    "elementwise": (lambda fw, x, b: (x * 2 + b).tanh().relu(), (9, 20), (20,)),
    "transpose": (lambda fw, x: (x + 1).t().contiguous() * 2, (9, 20)),
    "transpose and flatten": (lambda fw, x: (x + 1).t().reshape(-1).exp(), (9, 20)),
    "slice": (lambda fw, x: x.exp()[1::2, 3:] + 1, (9, 20)),
    "gates": (lambda fw, x: math.prod(part.sigmoid() for part in (x * 2).chunk(4, 1)), (9, 20)),
    "concatenation": (lambda fw, x: fw.cat([x.sin(), x.cos()], 1), (9, 20)),
    "producer of a sum": (lambda fw, x, y: (x * y).exp().sum(1), (9, 20), (9, 20)),
    "softmax": (softmax_by_hand, (3, 9, 20)),
    "softmax down columns": (lambda fw, x: x.softmax(1), (3, 9, 20)),
    "layer norm": (layer_norm_by_hand, (9, 20), (20,), (20,)),
    "RMS norm": (lambda fw, x, g: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * g, (9, 20), (20,)),
    "siblings": (lambda fw, x: (x.sin(), x.cos(), x.sum(1), x.amax(1)), (9, 20)),
    "product and epilogue": (lambda fw, x, w, b: F(fw).gelu(F(fw).linear(x, w, b)), (64, 30), (50, 30), (50,)),
    "product of odd rows": (lambda fw, x, w: (x @ w).relu(), (7, 30), (30, 50)),
    "gather": (lambda fw, x, i, w: x[i] * w[:, None] + 1, (8, 20), [11], (11,)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fuses_into_one_kernel(name):
    report = compiled(*ONE_KERNEL[name])
    assert len(report.kernels) == 1, report


def test_a_convolution_has_its_epilogue():
    report = compiled(lambda fw, x, w, b: F(fw).conv2d(x, w, b, padding=1).relu(), (4, 3, 8, 8), (16, 3, 3, 3), (16,))
    assert [kernel.ops for kernel in report.kernels if "relu" in kernel.ops] == [("matmul", "add", "relu")]


def test_reductions_along_different_axes_stay_apart_and_say_why():
    report = compiled(lambda fw, x: x.softmax(0).softmax(1), (9, 20))
    assert len(report.kernels) == 2
    assert "reduce different axes" in str(report) and f"{__file__}:" in str(report)


def test_the_optimiser_makes_one_pass_over_each_parameter():
    parameters = [anfold.nn.Parameter(anfold.ones(size, 7)) for size in (3, 40, 500)]
    optimizer = anfold.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = anfold.ones_like(parameter)
    step = anfold.jit(optimizer.step)
    step()
    addresses = [parameter.data_ptr() for parameter in parameters]
    step()
    report = anfold.explain(step)
    assert ["sqrt" in kernel.ops for kernel in report.kernels] == [False, True, True, True]  # the first counts steps
    assert report.arena_bytes == 0 and addresses == [parameter.data_ptr() for parameter in parameters]


def averaged_step(fw, afterwards, shapes=((40, 7), (3,), (40, 7))):
    """A step of AdamW, followed by `afterwards(average, parameter)` for each parameter."""
    rng = np.random.default_rng(0)
    parameters, averages, grads = ([fw.tensor(rng.standard_normal(s, np.float32)) for s in shapes] for _ in range(3))
    for parameter, grad in zip(parameters, grads):
        parameter.requires_grad_().grad = grad
    optimizer = fw.optim.AdamW(parameters, lr=0.1)

    def step():
        optimizer.step()
        with fw.no_grad():
            for average, parameter in zip(averages, parameters):
                afterwards(average, parameter)

    step = anfold.jit(step) if fw is anfold else step
    for _ in range(3):
        step()
    return step, np.concatenate([each.detach().numpy().ravel() for each in parameters + averages])


def report_on_averaged_step(*arguments):
    (step, ours), (_, theirs) = averaged_step(anfold, *arguments), averaged_step(torch, *arguments)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    return anfold.explain(step)


def test_a_moving_average_joins_the_optimisers_pass():
    report = report_on_averaged_step(lambda average, parameter: average.lerp_(parameter, 0.01))
    updates = [kernel for kernel in report.kernels if kernel.bytes > 9 * 3 * 4]  # the others only count steps
    assert ["sqrt" in kernel.ops for kernel in updates] == [True] * 3
    assert updates[0].bytes < 10 * 40 * 7 * 4  # five tensors are read, and four written
    assert "copy" not in [kernel.name for kernel in report.kernels]


def test_an_update_is_fused_once_for_each_shape(monkeypatch):
    bodies, subgraph = [], outline._subgraph
    monkeypatch.setattr(outline, "_subgraph", lambda *parts: bodies.append(subgraph(*parts)) or bodies[-1])

    def updates_outlined(afterwards, count):
        bodies.clear()
        standalone._graphs.clear()
        averaged_step(anfold, afterwards, [(5, 7)] * count)
        return sum(any(getattr(node.op, "label", "") == "sqrt" for node in body.nodes) for body in bodies)

    for afterwards in (lambda average, parameter: None, lambda average, parameter: average.lerp_(parameter, 0.01)):
        assert 0 < updates_outlined(afterwards, 1) == updates_outlined(afterwards, 6)


@pytest.mark.parametrize(
    "afterwards",
    [lambda average, parameter: average.add_(parameter.flip(0)), lambda average, p: average.copy_(p / p.norm())],
    ids=["out of step", "a reduction"],
)
def test_other_readers_leave_the_update_in_place(afterwards):
    kernels = report_on_averaged_step(afterwards).kernels
    assert sum("layout_like" in kernel.ops for kernel in kernels) == 3
    assert not any(kernel.name == "copy" or {"layout_like", "sum"} <= set(kernel.ops) for kernel in kernels)


@pytest.mark.parametrize("row", [(), (5,), (200,), (3, 5)], ids=str)
def test_a_scatters_kernel_has_other_outputs(row):
    def messages(fw, i, u):
        m = (u * 2).exp()
        return fw.zeros(8, *row).index_add(0, i, m), m

    report = compiled(messages, [11], (11, *row))
    (kernel,) = [kernel for kernel in report.kernels if {"exp", "scatter_add"} & set(kernel.ops)]
    assert {"exp", "scatter_add"} <= set(kernel.ops) and report.copies == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda fw, i, u: ((m := u.exp()).index_add(0, i, m), m),
        lambda fw, i, u: (fw.zeros(8, 5).index_add(0, i, (m := u.exp()).flip(0)), m),
        lambda fw, i, u: (fw.zeros(8, 5).index_add(0, i, (m := u.exp())[i]), m),
        lambda fw, i, u: (fw.zeros(8, 5).index_add(0, i, m := u.softmax(0)), m),
        lambda fw, i, u: ((m := u.exp()).sum(0).expand(8, 5).index_add(0, i, m), m),
    ],
    ids=["its base", "out of step", "gathered", "a reduction", "needed for the base"],
)
def test_what_a_scatter_needs_whole_is_computed_before_it(function):
    assert not any({"exp", "scatter_add"} <= set(k.ops) for k in compiled(function, [8], (8, 5)).kernels)


def test_state_that_a_scatters_kernel_replaces_is_read_first():
    state, index = anfold.arange(8.0)[:, None].repeat(1, 5), anfold.tensor([1, 1, 0, 2, 2, 2, 7, 7])

    def step(state, u):
        total = state.index_add(0, index, new := u.exp())
        state.copy_(new)
        return total

    twin, u = state.clone(), anfold.zeros(8, 5)
    assert anfold.jit(step)(state, u).tolist() == step(twin, u).tolist()
    assert state.tolist() == twin.tolist()


def shared(fw, x, i, u):
    h = x.exp()
    return h.index_add(0, i, u), h


def read_inside(fw, x, i, u):
    h = x.exp()
    return h.index_add(0, i, h[i] * u)


def aliased(fw, x, i, u):
    h = x.exp()
    return h.index_add(0, i, u), h.t()[1:]


def read_later(fw, x, i, u):
    h = x.exp()
    return h.index_add(0, i, u) * h


SCATTERS = {
    "a fresh operand": (0, lambda fw, x, i, u: x.exp().index_add(0, i, u)),
    "zeros": (0, lambda fw, x, i, u: fw.zeros(8, 5).index_add(0, i, u)),
    "twice in a row": (0, lambda fw, x, i, u: x.exp().index_add(0, i, u).index_add(0, i, -2 * u)),
    "scatter_add": (0, lambda fw, x, i, u: x.exp().scatter_add(0, i[:, None].expand(11, 5), u)),
    "index_put": (0, lambda fw, x, i, u: x.exp().index_put((i,), u, accumulate=True)),
    "an argument": (1, lambda fw, x, i, u: x.index_add(0, i, u)),
    "an argument, twice in a row": (1, lambda fw, x, i, u: x.index_add(0, i, u).index_add(0, i, -2 * u)),
    "a shared operand": (1, shared),
    "an operand that the kernel reads": (1, read_inside),
    "an aliased operand": (1, aliased),
    "an operand that is read later": (1, read_later),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_copies_before_a_scatter(name):
    copies, function = SCATTERS[name]
    assert compiled(function, (8, 5), [11], (11, 5)).copies == copies


def test_messages_are_never_stored():
    def step(fw, x, source, target, weight):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        total = fw.zeros(8, 32).index_add(0, target, x[source] * weight[:, None] / 100)
        return fw.autograd.grad((total * total).sum(), (x, weight))

    assert compiled(step, (8, 32), [4000], [4000], (4000,)).arena_bytes < 4000 * 32 * 4 // 4


def test_attention_never_holds_all_its_scores(monkeypatch):
    monkeypatch.setattr(settings, "threads", 2)

    def step(fw, *operands):
        operands = [operand.clone().requires_grad_() for operand in operands]
        return fw.autograd.grad(F(fw).scaled_dot_product_attention(*operands, is_causal=True).sin().sum(), operands)

    assert compiled(step, *[(2, 8, 512, 8)] * 3).arena_bytes < 2 * 8 * 512 * 512 * 4 // 4


def test_each_half_of_batch_norm_fuses_with_its_neighbour():
    def block(fw, x, w, skip):
        return (F(fw).batch_norm(F(fw).conv2d(x, w), None, None, training=True) + skip).relu()

    kernels = compiled(block, (8, 4, 10, 10), (16, 4, 3, 3), (16, 1, 1)).kernels
    statistics, _, update = [kernel.ops for kernel in kernels if kernel.ops != ("copy",)]
    assert statistics[0] == "matmul" and "sum" in statistics
    assert update == ("sub", "mul", "add", "add", "relu")


def chain(fw, x, w):
    for _ in range(12):
        x = (w @ x).tanh().t()
    return x


def test_the_arena_is_reused_by_lifetime(monkeypatch):
    packed = compiled(chain, (16, 16), (16, 16)).arena_bytes
    monkeypatch.setattr(settings, "disabled_passes", frozenset({"plan_memory"}))
    assert packed <= 4 * 16 * 16 * 4 < 20 * 16 * 16 * 4 <= compiled(chain, (16, 16), (16, 16)).arena_bytes


def test_an_epilogues_operand_exists_only_for_the_task_at_hand(monkeypatch):
    monkeypatch.setattr(settings, "threads", 2)
    layer = (lambda fw, x, w: (x @ w).tanh(), (4096, 8), (8, 64))
    assert compiled(*layer).arena_bytes <= 4096 * 64 * 4 // 3
    monkeypatch.setattr(settings, "disabled_passes", frozenset({"bands"}))
    assert compiled(*layer).arena_bytes >= 4096 * 64 * 4


def test_fusion_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(settings, "disabled_passes", frozenset({"fuse"}))
    assert [kernel.name for kernel in compiled(softmax_by_hand, (9, 20)).kernels] == [
        "amax",
        "sub",
        "exp",
        "sum",
        "div",
    ]


def test_the_ir_can_be_printed_and_names_are_checked(monkeypatch, capsys):
    x = anfold.ones(3)
    monkeypatch.setattr(settings, "print_after", frozenset({"expand", "bands"}))
    anfold.jit(F(anfold).silu)(x)
    printed = capsys.readouterr().err
    assert "# after expand" in printed and "sigmoid(v0)" in printed and "sigmoid_mul[1, 3]" in printed
    monkeypatch.setattr(settings, "disabled_passes", frozenset({"lower"}))
    with pytest.raises(ValueError, match="ANFOLD_DISABLE_PASSES has lower"):
        anfold.jit(F(anfold).silu)(x)


def test_a_new_size_compiles_no_kernel():
    jitted, gain = anfold.jit(lambda x, g: layer_norm_by_hand(anfold, x, g, g).mean()), anfold.ones(24)
    jitted(anfold.ones(5, 24), gain)
    before = anfold.stats()
    for rows in (6, 16, 33):
        jitted(anfold.ones(rows, 24), gain)
    after = anfold.stats()
    assert [after[count] - before[count] for count in ("traces", "kernels_compiled", "kernels_loaded")] == [3, 0, 0]


def test_a_kernels_report_counts_its_arithmetic():
    def flops(*program):
        return [kernel.flops for kernel in compiled(*program).kernels]

    assert flops(lambda fw, x, w: (x @ w).tanh(), (7, 30), (30, 50)) == [7 * 50 * (2 * 30 + 1)]
    assert flops(lambda fw, x: (x * x).sum(1).sqrt(), (9, 20)) == [9 * (2 * 20 + 1)]
    assert flops(lambda fw, x: x.t().flatten().clone(), (9, 20)) == [0]


def test_a_kernels_report_counts_its_tasks(monkeypatch):
    def tasks(threads, *shape):
        monkeypatch.setattr(settings, "threads", threads)
        return compiled(lambda fw, x: x.exp(), shape).kernels[0].tasks

    assert tasks(1, 500, 500) == tasks(2, 5, 5) == 1 < tasks(2, 500, 500)


def test_explain_gives_the_code_and_the_reason_for_a_new_trace():
    jitted = anfold.jit(lambda x: x.sqrt())
    with pytest.raises(RuntimeError, match="has not run yet"):
        anfold.explain(jitted)
    with pytest.raises(TypeError, match="expected the result of anfold"):
        anfold.explain(math.sqrt)
    jitted(anfold.ones(3))
    jitted(anfold.ones(4))
    (kernel,) = (report := anfold.explain(jitted)).kernels
    assert "llvm.sqrt" in kernel.source and kernel.bytes == 32 and report.collectives == 0
    assert "in call 2, a tensor of float32[4] came in the place of a tensor of float32[3]" in str(report)


def test_a_write_to_one_of_two_joins_of_the_same_parts():
    def function(fw, a, b, index):
        rows, stacked = fw.cat([a, b]), fw.stack([a, b])
        return rows.index_add_(0, index, a), stacked, fw.cat([a.flatten(), b.flatten()]).exp()

    compiled(function, (4, 5), (4, 5), [4])
