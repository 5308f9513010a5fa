"""What every rank checks: `mpiexec -n 3 python checks.py FOLDER [CHECK...]`. Each check runs eagerly and compiled.

Starting the processes is slow, so one launch runs them all and prints a line for each that has passed.
"""

import contextlib
import copy
import math
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import anfold
from anfold import distributed as dist
from anfold import nn
from anfold._core.communication.mpi import MpiCommunicator
from anfold._core.support.cores import allowed_cores, cpu_quota
from anfold._core.support.settings import settings
from anfold.nn import functional as F
from anfold.nn.parallel import DistributedDataParallel
from anfold.utils.checkpoint import checkpoint
from anfold.utils.data import DataLoader, DistributedSampler, random_split

CHECKS = {}
MODES = {"eager": lambda function: function, "compiled": anfold.jit}
LARGE = 20_001  # elements: too many to travel with the signature or to be gathered, and not divisible by the ranks


def check(function):
    CHECKS[function.__name__] = function


def values(tensor):
    return tensor.detach().double().numpy()


def assert_close(tensor, expected, tolerance=1e-5):
    expected = values(expected) if isinstance(expected, anfold.Tensor) else expected
    np.testing.assert_allclose(values(tensor), expected, rtol=tolerance, atol=tolerance)


def assert_same_on_all_ranks(tensors):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [values(tensor).tobytes() for tensor in tensors])
    assert all(theirs == everyones[0] for theirs in everyones)


def per_rank(*shape, dtype=anfold.float32):
    """Data with a first axis for the ranks, the same on all of them."""
    return anfold.tensor(np.random.default_rng(0).standard_normal((dist.get_world_size(), *shape))).to(dtype)


def collectives_of(jitted):
    return [kernel.name for kernel in anfold.explain(jitted).kernels if kernel.name in ("all_gather", "start_sum")]


@contextlib.contextmanager
def without_passes(*names):
    before, settings.disabled_passes = settings.disabled_passes, frozenset(names)
    try:
        yield
    finally:
        settings.disabled_passes = before


# Collectives


@check
def ranks_take_other_paths_and_read_at_other_places(jit, rank, size):
    model = DistributedDataParallel(nn.Linear(2, 1, bias=False))

    @jit
    def step(x, turn):
        total = x * 2 if rank == turn else x + x
        if rank == turn:
            total.tolist()
        dist.all_reduce(total)
        if rank != turn:
            total.tolist()
        model.zero_grad()
        loss = model(total * (rank + 1)).sum()
        if rank == turn:
            loss.item()
        loss.backward()

    for turn in range(3):
        (step if rank or turn != 1 else getattr(step, "__wrapped__", step))(anfold.ones(2), turn)
        assert_close(model.module.weight.grad, [[size * (size + 1)] * 2])


@check
def a_rank_that_raises_after_a_collective_has_met_the_others(jit, rank, size):
    @jit
    def step(x, fail):
        dist.all_reduce(x)
        if fail:
            raise KeyError
        return x

    with pytest.raises(KeyError) if rank == 0 else contextlib.nullcontext():
        assert_close(step(anfold.ones(2), rank == 0), [size] * 2)
    assert_close(step(anfold.full((2,), 2.0), False), [2 * size] * 2)


@check
def reductions(jit, rank, size):
    ops = dist.ReduceOp
    oracles = {ops.SUM: np.sum, ops.AVG: np.mean, ops.PRODUCT: np.prod, ops.MIN: np.min, ops.MAX: np.max}
    for shape in [(), (2, 3), (0,), (LARGE,)]:
        data = per_rank(*shape)
        if shape == (2, 3):
            data[-1, 0, 0] = float("nan")
        results = [data[rank].clone() for _ in oracles]
        jit(lambda xs: [dist.all_reduce(x, op) for x, op in zip(xs, oracles)])(results)
        for result, oracle in zip(results, oracles.values()):
            assert_close(result, oracle(values(data), axis=0))
        assert_same_on_all_ranks(results)


@check
def sums_of_other_dtypes(jit, rank, size):
    all_reduce = jit(lambda x: dist.all_reduce(x))
    for length in (3, LARGE):
        half = per_rank(length, dtype=anfold.bfloat16)
        all_reduce(x := half[rank].clone())
        assert anfold.equal(x, half.float().sum(0).bfloat16())  # rounded once
        all_reduce(x := anfold.full((length,), 2**60 + rank))
        assert set(x.tolist()) == {size * 2**60 + sum(range(size))}
    all_reduce(x := anfold.tensor([True, False, rank == 0]))
    assert x.tolist() == [True, False, True]


@check
def broadcast_gather_and_scatter(jit, rank, size):
    @jit
    def exchange(x, table):
        parts, stacked = [anfold.empty_like(x) for _ in range(size)], anfold.empty(size, *x.shape)
        summed, largest, sent, reduced = anfold.empty_like(x), anfold.empty_like(x), x.clone(), x.clone()
        dist.all_gather(parts, x)
        dist.all_gather_into_tensor(stacked, x)
        dist.reduce_scatter(summed, list(table))
        dist.reduce_scatter_tensor(largest, table.flatten(0, 1), dist.ReduceOp.MAX)
        dist.broadcast(sent, size - 1, async_op=True).wait()
        dist.reduce(reduced, 0)
        dist.barrier()
        return anfold.stack(parts), stacked, summed, largest, sent, reduced

    for length in (3, LARGE):
        data, tables = per_rank(2, length).mT, per_rank(size, length, 2)
        results = exchange(data[rank], tables[rank])
        own = tables[:, rank]
        for result, expected in zip(results, [data, data, own.sum(0), own.amax(0), data[-1]]):
            assert_close(result, expected)
        assert_close(results[-1], data[rank] if rank else data.sum(0))


@check
def collectives_write_through_views_and_into_parameters(jit, rank, size):
    x, parameter = anfold.ones(2, 3), nn.Parameter(anfold.full((2,), float(rank)))
    jit(lambda: (dist.all_reduce(x[:, 1]), dist.broadcast(parameter, size - 1)))()
    assert x.tolist() == [[1, size, 1]] * 2
    assert parameter.tolist() == [size - 1] * 2 and parameter.is_leaf


@check
def collectives_read_parts_of_flipped_tensors(jit, rank, size):
    @jit
    def gather(flipped, out):
        dist.all_gather_into_tensor(out, flipped.flip(0)[2:])

    for length in (5, LARGE):
        data, out = per_rank(length), anfold.empty(size, length - 2)
        gather(data[rank].flip(0), out)
        assert anfold.equal(out, data[:, 2:])


@check
def collectives_are_neither_merged_dropped_nor_reordered(jit, rank, size):
    other = dist.new_group()

    def exchange(x):
        """Rank 0 alone repeats an operand, ignores a result and could fuse across a collective."""
        first, second, third = x.exp(), x.exp() if rank == 0 else x * 2, x + 1
        dist.all_reduce(first)
        dist.all_reduce(second)
        dist.all_reduce(third, dist.ReduceOp.MAX, other)
        last = x.sin() if rank == 0 else (first + third).sin()
        dist.all_reduce(last, dist.ReduceOp.MIN)
        return (first, second) if rank == 0 else (first, second, third, last)

    first, second, *_ = (exchange := jit(exchange))(anfold.zeros(4))
    assert first.tolist() == [size] * 4 and second.tolist() == [1] * 4
    assert jit is not anfold.jit or anfold.explain(exchange).collectives == 4


@check
def subgroups(jit, rank, size):
    members = sorted({0, size - 1})
    group, x = dist.new_group(members), anfold.tensor([rank + 1.0])
    if rank in members:
        assert (dist.get_rank(group), dist.get_world_size(group)) == (members.index(rank), len(members))
        assert dist.get_process_group_ranks(group) == members
        jit(lambda: (dist.broadcast(x, size - 1, group), dist.all_reduce(x, group=group)))()
        assert x.item() == size * len(members)
        dist.destroy_process_group(group)
        if size > 1:
            with pytest.raises(dist.DistError, match="barrier: its process group has been destroyed"):
                dist.barrier(group)
    else:
        assert group == dist.GroupMember.NON_GROUP_MEMBER and dist.get_rank(group) == -1
        with pytest.warns(UserWarning, match="does not belong"):
            dist.all_reduce(x, group=group)
        assert x.item() == rank + 1


@check
def destroyed_groups_make_room_for_new_ones(jit, rank, size):
    """MPICH has room for 2,046 communicators."""
    for _ in range(1100):  # in each of the two modes
        group = dist.new_group()
        dist.destroy_process_group(group)
    x = anfold.ones(())
    if size > 1:  # a process that is alone exchanges nothing
        with pytest.raises(RuntimeError, match="destroyed"):
            dist.all_reduce(x, group=group)
    jit(dist.all_reduce)(x, group=dist.new_group())
    assert x.item() == size


@check
def disagreement_is_an_error_on_every_rank_and_changes_nothing(jit, rank, size):
    odd = rank == size - 1
    cases = {
        r"float32\[2, 3\]\n.*float32\[3, 2\]": (anfold.ones((3, 2) if odd else (2, 3)), dist.all_reduce),
        rf"float32\[{LARGE}\]\n.*float32\[1\]": (anfold.ones(1 if odd else LARGE), dist.all_reduce),
        r"on float32.*\n.*on int32": (anfold.ones(2, dtype=anfold.int32 if odd else None), dist.all_reduce),
        r"\(SUM\).*\n.*\(MAX\)": (anfold.ones(2), lambda x: dist.all_reduce(x, dist.ReduceOp["MAX" if odd else "SUM"])),
        r"src=0.*\n.*src=1": (anfold.ones(2), lambda x: dist.broadcast(x, int(odd))),
        r"all_reduce.*\n.*barrier": (anfold.ones(2), lambda x: dist.barrier() if odd else dist.all_reduce(x)),
    }
    for pattern, (x, call) in cases.items() if size > 1 else ():
        with pytest.raises(dist.DistError, match=pattern):
            jit(call)(x)
        assert (x == 1).all()


@check
def small_gathers_need_no_python(jit, rank, size):
    own = [dist.new_group([each]) for each in range(size)][rank]  # in which nobody can be late
    with mock.patch.object(MpiCommunicator, "all_gather", side_effect=AssertionError):
        jit(lambda x, out: dist.all_gather_into_tensor(out, x, own))(anfold.arange(5), out := anfold.zeros(5).long())
    assert out.tolist() == [0, 1, 2, 3, 4]


def three_sums(x):
    for factor in (1, 2, 3):
        dist.all_reduce(x := x * factor)
    return x


@contextlib.contextmanager
def first_rank_late(rank, action=lambda: None):
    """It comes only once the others' kernels have stopped waiting and called Python, which then does `action`."""
    from mpi4py import MPI

    def hand_over(*arguments):
        patch.stop()
        MPI.COMM_WORLD.Barrier()
        action()
        MpiCommunicator.all_gather(*arguments)

    patch = mock.patch.object(MpiCommunicator, "all_gather", hand_over)
    patch.start() if rank else MPI.COMM_WORLD.Barrier()
    yield


@check
def a_program_goes_on_after_waiting_for_a_late_rank(jit, rank, size):
    table, envelopes = anfold.arange(200.0), dist.group.WORLD._communicator._envelopes if size > 1 else None
    step = jit(lambda x: table[three_sums(x)])
    for own in (1, 0, 1) if envelopes else ():
        before = envelopes.count
        with first_rank_late(rank):
            assert step(anfold.tensor([own])).item() == own * 6 * size**3
        assert envelopes.count == before + 3
    if envelopes:
        with first_rank_late(rank), anfold.profiler.profile() as profiler:
            assert step(anfold.tensor([1])).item() == 6 * size**3
        assert "all_gather" in profiler.key_averages().table()
        with first_rank_late(rank), pytest.raises(IndexError):
            step(anfold.tensor([100]))


@check
def a_call_that_is_interrupted_at_the_hand_over_can_be_repeated(jit, rank, size):
    step, x = jit(three_sums), anfold.tensor([rank + 1])
    if size > 1:
        with first_rank_late(rank, mock.Mock(side_effect=KeyboardInterrupt)):
            if rank:
                with pytest.raises(KeyboardInterrupt):
                    step(x)
            assert step(x).item() == 6 * size**2 * sum(range(size + 1))


@check
def objects(jit, rank, size):
    gathered, sent = [None] * size, [{"rank": rank}, "x" * 5000 * rank]
    dist.all_gather_object(gathered, [rank] * rank)
    dist.broadcast_object_list(sent, size - 1)
    assert gathered == [[each] * each for each in range(size)]
    assert sent == [{"rank": size - 1}, "x" * 5000 * (size - 1)]


# Synchronised batch norm


def batch_norm_by_numpy(x, weight, bias, dout, eps=1e-5):
    """The output, the gradient of `x`, each sample's share of the weight's gradient, and the moments, in float64."""
    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    unit, gain = (x - mean) / np.sqrt(variance + eps), weight[:, None] / np.sqrt(variance + eps)
    dx = gain * (dout - dout.mean((0, 2), keepdims=True) - unit * (dout * unit).mean((0, 2), keepdims=True))
    return unit * weight[:, None] + bias[:, None], dx, dout * unit, mean.ravel(), x.var((0, 2), ddof=1)


def check_sync_batch_norm(jit, counts, rank, mean=0.0, dtype=anfold.float32, tolerance=1e-5, group=None):
    rng, own = np.random.default_rng(1), slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    drift = np.linspace(0, 2, sum(counts))[:, None, None]  # gives each rank another mean
    x = anfold.tensor(rng.standard_normal((sum(counts), 3, 40)) + drift + mean).to(dtype)
    dout = anfold.tensor(rng.standard_normal(x.shape)).to(dtype)
    layer = nn.SyncBatchNorm(3, momentum=0.5, process_group=group)
    layer.weight.data, layer.bias.data = anfold.tensor([0.5, -1.0, 2.0]), anfold.tensor([1.0, 0.0, -1.0])

    @jit
    def run(x, dout):
        y = layer(x := x.detach().requires_grad_())
        y.backward(dout)
        return y.detach(), x.grad

    y, dx = run(x[own], dout[own])
    right_y, right_dx, dweight, mean, variance = batch_norm_by_numpy(*map(values, (x, layer.weight, layer.bias, dout)))
    assert y.dtype == dx.dtype == dtype
    assert_close(y, right_y[own], tolerance)
    assert_close(dx, right_dx[own], tolerance)
    assert_close(layer.weight.grad / 40, dweight[own].sum((0, 2)) / 40, tolerance)
    assert_close(layer.bias.grad / 40, values(dout)[own].sum((0, 2)) / 40)
    assert_close(layer.running_mean, mean / 2, 1e-6)
    assert_close(layer.running_var, 0.5 + variance / 2, min(tolerance, 2e-4))
    assert layer.num_batches_tracked.item() == 1
    if jit is anfold.jit:
        assert anfold.explain(run).collectives == (2 if len(counts) > 1 else 0)
    return layer


@check
def sync_batch_norm_of_even_uneven_and_empty_batches(jit, rank, size):
    for counts in ([8, 8, 8], [8, 2, 1], [8, 0, 2]):
        assert_same_on_all_ranks(check_sync_batch_norm(jit, counts[:size], rank).buffers())


@check
def sync_batch_norm_of_ever_new_sizes(jit, rank, size):
    """Each rank rebinds its programs, collectives included, at other calls than the others do."""
    for first in range(3, 11):
        check_sync_batch_norm(jit, [first, 16 - first, 5][:size], rank)


@check
def sync_batch_norm_at_a_mean_of_ten_thousand(jit, rank, size):
    check_sync_batch_norm(jit, [8, 2, 1][:size], rank, mean=10_000.0, tolerance=2e-3)  # the data's spacing is 1e-3


@check
def sync_batch_norm_in_bfloat16(jit, rank, size):
    check_sync_batch_norm(jit, [8, 2, 0][:size], rank, dtype=anfold.bfloat16, tolerance=2**-8)


@check
def sync_batch_norm_within_a_group(jit, rank, size):
    first, rest = dist.new_group([0]), dist.new_group(range(1, size)) if size > 1 else None
    group = rest if rank else first
    check_sync_batch_norm(jit, [8, 2][: dist.get_world_size(group)], dist.get_rank(group), group=group)


@check
def sync_batch_norm_of_too_few_values(jit, rank, size):
    layer = nn.SyncBatchNorm(2)
    jit(lambda x: layer(x).sum().backward())(anfold.ones(0, 2, requires_grad=True))
    assert layer.weight.grad.tolist() == [0, 0]
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        jit(layer)(anfold.ones(int(rank == 0), 2))
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 0], [1, 1])


@check
def sync_batch_norm_is_alone_in_evaluation_mode(jit, rank, size):
    if rank == 0:
        assert_close(jit(nn.SyncBatchNorm(2).eval())(anfold.ones(3, 2)), np.ones((3, 2)))
        untracked = nn.SyncBatchNorm(2, track_running_stats=False).eval()
        assert_close(jit(untracked)(anfold.ones(3, 2)), np.zeros((3, 2)))


@check
def sync_batch_norm_goes_backward_twice_and_to_second_order(jit, rank, size):
    def gradients(layer, x, weights):
        loss = (layer(x := x.detach().requires_grad_()) * weights).sum()
        again = anfold.autograd.grad(loss, x, retain_graph=True)[0]
        first = anfold.autograd.grad(loss, x, create_graph=True)[0]
        return again, anfold.autograd.grad((first * first).sum(), x)[0]

    x = per_rank(3, 2, dtype=anfold.float64)
    weights = (x * 5).sin()
    results = jit(gradients)(nn.SyncBatchNorm(2).double(), x[rank], weights[rank])
    for result, right in zip(results, gradients(nn.BatchNorm1d(2).double(), x.flatten(0, 1), weights.flatten(0, 1))):
        assert_close(result, right.view_as(x)[rank], 1e-9)


@check
def sync_batch_norm_is_recomputed_under_checkpoint(jit, rank, size):
    def gradient(layer, x):
        y = checkpoint(lambda x: layer(x).sin(), x := x.detach().requires_grad_(), use_reentrant=False)
        return anfold.autograd.grad(y.sum(), x)[0]

    x = per_rank(3, 2, dtype=anfold.float64)
    right = gradient(nn.BatchNorm1d(2).double(), x.flatten(0, 1)).view_as(x)
    assert_close(jit(gradient)(nn.SyncBatchNorm(2).double(), x[rank]), right[rank], 1e-9)


# Data parallelism


def convolutional():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3))


def training_step(model, optimizer, scale=1.0):
    def step(x, y):
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y, reduction="sum") * scale).backward()
        optimizer.step()

    return step


def train_beside_one_process(jit, rank, counts, steps, **options):
    parallel = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(convolutional()), **options)
    (alone := convolutional()).load_state_dict(parallel.module.state_dict())
    total, own = sum(counts), slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    shared, whole = (
        jit(training_step(model, anfold.optim.SGD(model.parameters(), 0.05, momentum=0.9), ranks / total))
        for model, ranks in ((parallel, len(counts)), (alone, 1))
    )
    rng = np.random.default_rng(2)
    for _ in range(steps):
        x, y = anfold.tensor(rng.standard_normal((total, 2, 5, 5), "f")), anfold.tensor(rng.integers(0, 3, total))
        shared(x[own], y[own])
        whole(x, y)
    assert_same_on_all_ranks(parallel.state_dict().values())
    for result, right in zip(parallel.state_dict().values(), alone.state_dict().values()):
        assert_close(result, right)
    return shared


@check
def twenty_steps_match_one_process(jit, rank, size):
    step = train_beside_one_process(jit, rank, [4] * size, 20)
    assert jit is not anfold.jit or anfold.explain(step).collectives == (3 if size > 1 else 0)


@check
def training_with_an_empty_rank_and_several_buckets(jit, rank, size):
    step = train_beside_one_process(jit, rank, [4, 0, 4][:size], 3, bucket_cap_mb=100 / 2**20)
    if jit is anfold.jit and size > 1 and rank == 0:  # both linear layers' buckets leave before batch norm's backward
        assert collectives_of(step) == ["all_gather", "start_sum", "start_sum", "all_gather", "start_sum"]


@check
def training_without_buckets_or_overlap(jit, rank, size):
    for name, count in (("bucket_gradients", 9), ("overlap_gradients", 3)) if jit is anfold.jit and size == 2 else ():
        with without_passes(name):
            assert anfold.explain(train_beside_one_process(jit, rank, [4] * size, 2)).collectives == count


@check
def no_sync_accumulates_locally(jit, rank, size):
    model, data = DistributedDataParallel(nn.Linear(3, 1, bias=False)), per_rank(2, 3)
    backward = jit(lambda x: model(x).sum().backward())
    with model.no_sync():
        backward(data[rank, 0])
    assert_close(model.module.weight.grad[0], data[rank, 0])
    backward(data[rank, 1])
    assert_close(model.module.weight.grad[0], data.sum(1).mean(0))

    @jit
    def accumulate(first, second):
        model.zero_grad()
        with model.no_sync():
            backward(first)
        backward(second)

    accumulate(*data[rank])
    assert_close(model.module.weight.grad[0], data.sum(1).mean(0))
    assert jit is not anfold.jit or anfold.explain(accumulate).collectives == (size > 1)


@check
def a_compiled_module_under_an_eager_backward(jit, rank, size):
    plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    parallel = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    plain.load_state_dict(parallel.module.state_dict())
    data = per_rank(4, 3)
    plain(data.flatten(0, 1)).square().mean().backward()
    for model in (jit(parallel), jit(copy.deepcopy(parallel))):
        model(data[rank]).square().mean().backward()
        for parameter, right in zip(model.parameters(), plain.parameters()):
            assert_close(parameter.grad, right.grad)


@check
def gradients_of_mixed_dtypes_and_ordinary_buffers(jit, rank, size):
    layers = nn.ModuleList([nn.Linear(3, 1).bfloat16(), nn.Linear(3, 1).double(), nn.BatchNorm1d(3)])
    model, data = DistributedDataParallel(layers), per_rank(2, 3, dtype=anfold.bfloat16)
    jit(lambda x: sum(each(x.to(each.weight.dtype)).sum() for each in model.module).backward())(data[rank])
    assert_close(layers[0].weight.grad[0], data.sum(1).float().mean(0).bfloat16(), 0)
    assert_close(layers[1].weight.grad[0], data.double().sum(1).mean(0), 1e-12)
    assert_close(layers[2].running_mean, data[0].float().mean(0) * 0.1)
    assert_same_on_all_ranks(model.state_dict().values())


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](x)


@check
def unused_parameters(jit, rank, size):
    with pytest.raises(RuntimeError, match=r"no gradient reached heads.1.weight, heads.2.weight. Pass find_unused"):
        jit(lambda strict: strict(anfold.ones(1), 0).backward())(DistributedDataParallel(Heads()))
    model, calls = DistributedDataParallel(Heads(), find_unused_parameters=True), anfold.zeros(())

    @jit
    def step(head):
        model.zero_grad()
        calls.add_(1)
        model(anfold.ones(1), head).backward()

    for choices in ([0, 0, 0], [0, 1, 1], [0, 1, 2], [0, 0, 0], [2, 1, 1]):
        step(choices[rank])
        shares = [choices[:size].count(head) / size or None for head in range(3)]
        assert [None if p.grad is None else p.grad.item() for p in model.parameters()] == pytest.approx(shares)
    assert calls.item() == 5


@check
def a_failed_step_leaves_no_sum_behind(jit, rank, size):
    model, table = DistributedDataParallel(nn.Linear(3, 1, bias=False)), anfold.ones(2)

    @jit
    def step(x, index):
        model.zero_grad()
        model(x).sum().backward()
        return table[index * 1]  # which only the program can check

    data = per_rank(3)
    with pytest.raises(IndexError):
        step(data[rank] * 2, anfold.tensor([2]))
    step(data[rank], anfold.tensor([1]))
    assert_close(model.module.weight.grad[0], data.mean(0))


@check
def models_that_differ_are_refused(jit, rank, size):
    if size > 1:
        with pytest.raises(dist.DistError, match=r"first broadcast of weight.*\[1, 2\]\n.*\[1, 3\]"):
            DistributedDataParallel(nn.Linear(3 if rank else 2, 1))


# The job


@check
def ranks_draw_alike_from_one_seed_or_state(jit, rank, size):
    anfold.manual_seed(5)
    draw = jit(lambda: anfold.rand(8))
    assert anfold.equal(draw(), anfold.rand(8, generator=anfold.Generator().manual_seed(5)))
    assert_same_on_all_ranks([anfold.tensor(random_split(range(100), [80, 20])[1].indices)])
    anfold.manual_seed(5 + rank)
    state, draws = anfold.get_rng_state(), anfold.empty(size, 8)
    dist.all_gather_into_tensor(draws, draw())
    assert len(set(draws.flatten().tolist())) == 8 * size
    dist.broadcast(state, 0)
    anfold.set_rng_state(state)
    assert anfold.equal(draw(), draws[0])


@check
def ranks_share_the_cores(jit, rank, size):
    cores = min(len(allowed_cores()), cpu_quota())
    assert anfold.get_num_threads() == (math.ceil(cores) if size == 1 else max(1, int(cores / size)))
    assert dist.get_node_local_rank() == rank


class SmallCounts:
    """Stands before an MPI communicator, and refuses long messages as a library with C ints for counts does."""

    MOST_BYTES = 1 << 15

    def __init__(self, handle):
        self.handle = handle

    def __getattr__(self, name):
        def call(*arguments):
            buffers = [each[0] if isinstance(each, list) else each for each in arguments]
            assert max(getattr(each, "nbytes", 0) for each in buffers) <= self.MOST_BYTES, name
            return getattr(self.handle, name)(*arguments)

        return call


@check
def long_messages_are_cut(jit, rank, size):
    @jit
    def exchange(x):
        sent, total, gathered, share = x[0].clone(), x.clone(), x.new_empty(size, LARGE), x.new_empty(LARGE)
        dist.broadcast(sent, size - 1)
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, x[0])
        dist.reduce_scatter_tensor(share, x)
        return sent, total, gathered, share

    everyones, peers = per_rank(size, LARGE), dist.group.WORLD._communicator
    with (
        mock.patch.object(peers, "_handle", SmallCounts(getattr(peers, "_handle", None)), create=True),
        mock.patch("anfold._core.communication.mpi.MOST_MESSAGE_BYTES", SmallCounts.MOST_BYTES),
    ):
        results = exchange(everyones[rank])
    data = values(everyones)
    for result, right in zip(results, (data[-1, 0], data.sum(0), data[:, 0], data.sum(0)[rank])):
        assert_close(result, right)


@check
def loaders_with_workers_cover_the_dataset(jit, rank, size):
    parts, loader = [None] * size, DataLoader(range(12), sampler=DistributedSampler(range(12)), num_workers=1)
    dist.all_gather_object(parts, [index.item() for index in loader])
    assert sorted(index for part in parts for index in part) == list(range(12))


def resume_and_train(folder, rank, size):
    """Three more steps on batches of twelve, from the checkpoint in `folder` if there is one."""
    anfold.manual_seed(0)
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(convolutional()))
    optimizer, path, done = anfold.optim.AdamW(model.parameters(), 0.01), Path(folder, "state.safetensors"), 0
    if path.exists():
        state = anfold.load(path)
        model.module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["steps"]
    step = anfold.jit(training_step(model, optimizer, size / 12))
    for number in range(done, done + 3):
        x = anfold.randn(12, 2, 5, 5, generator=anfold.Generator().manual_seed(number))
        step(x[rank::size], (anfold.arange(12) % 3)[rank::size])
    if rank == 0:
        anfold.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "steps": done + 3}, path)


def main(folder, *names):
    dist.init_process_group(timeout=timedelta(minutes=3))
    rank, size = dist.get_rank(), dist.get_world_size()
    for name in names or CHECKS:
        for mode, jit in MODES.items():
            CHECKS[name](jit, rank, size)
            dist.barrier()
            if rank == 0:
                print("passed", name, mode, flush=True)
    resume_and_train(folder, rank, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
