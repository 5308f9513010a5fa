"""Collectives and training with GPU tensors: `mpiexec -n 2 python on_gpu.py own|shared [FAULT]`.

The ranks take a GPU each, or share the first. Without GPUs they use the simulator, which any FAULT needs.
"""

import copy
import importlib
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from checks import LARGE, MODES, assert_close, assert_same_on_all_ranks, per_rank

import anfold
from anfold import distributed as dist
from anfold import nn
from anfold._core.backends.cuda import driver


def collectives(x, gathered, share, sent):
    dist.all_gather_into_tensor(gathered, x)
    dist.reduce_scatter_tensor(share, gathered)
    dist.broadcast(sent, 1)
    dist.all_reduce(x)


def check_collectives(jit, rank):
    data = per_rank(LARGE)
    tensors = [x.cuda() for x in (data[rank], anfold.zeros_like(data), data[rank], data[rank])]
    jit(collectives)(*tensors)
    for found, wanted in zip(tensors, (data.sum(0), data, len(data) * data[rank], data[1])):
        assert found.is_cuda
        assert_close(found.cpu(), wanted)


def step(model, x):
    model(x).sin().mean().backward()


def check_training(jit, rank):
    anfold.manual_seed(dist.get_rank())
    alone = nn.Sequential(nn.Linear(3, 400), nn.BatchNorm1d(400))
    for parameter in alone.parameters():
        dist.broadcast(parameter, 0)
    synchronised, data = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).cuda(), per_rank(16, 3)
    parallel, shared = nn.parallel.DistributedDataParallel(synchronised, [anfold.cuda.current_device()]), jit(step)
    for _ in range(3):  # from the second call on, a program without collectives would be a CUDA graph
        parallel.zero_grad()
        alone.zero_grad()
        shared(parallel, data[rank])
        step(alone, data.flatten(0, 1))
    assert_close(synchronised[1].weight.grad.cpu(), alone[1].weight.grad)
    assert_close(synchronised[1].running_var.cpu(), alone[1].running_var)
    assert_same_on_all_ranks([parameter.grad.cpu() for parameter in parallel.parameters()])


def check_host_memory(rank):
    """What NCCL has no part in: a rank whose tensor is on the CPU, a group on MPI, a type it lacks, and small sums."""
    data, plain = per_rank(LARGE), dist.new_group(backend="mpi")
    whole = (data * 9).short()
    for values, device, group in [
        (data, ("cuda", "cpu")[rank % 2], None),
        (data, "cuda", plain),
        (whole, "cuda", None),
        (data[:, :2], "cuda", None),
    ]:
        dist.all_reduce(x := values[rank].to(device, copy=True), group=group)
        assert_close(x.cpu(), values.sum(0))


def check_disagreement(rank):
    x = anfold.ones(LARGE + rank).cuda()
    with pytest.raises(dist.DistError, match=rf"(?s)disagree.*float32\[{LARGE}\].*float32\[{LARGE + 1}\]"):
        dist.all_reduce(x)
    assert_close(x.cpu(), 1)


def check_device(index):
    x = anfold.ones(1).to(f"cuda:{index}")
    assert str(x.device) == f"cuda:{index}" == str(anfold.Generator("cuda").device) and f"cuda:{index}" in repr(x)
    assert x.__dlpack_device__() == (2, index) and anfold.from_dlpack(x).device == x.device
    assert anfold.cuda.get_device_name(0) and anfold.cuda.current_device() == x.get_device() == index
    with pytest.raises(RuntimeError, match=f"has taken cuda:{index}"):
        x.to(f"cuda:{index + 1}")


def suffer(fault, fake, rank):
    """The first rank prints what it is told, and what became of its tensor and the group."""
    group, x = dist.new_group(timeout=timedelta(seconds=2)), anfold.ones(LARGE).cuda()
    dist.all_reduce(x, group=group)
    fake.nccl.fault = fault
    for _ in range(2 * (fault != "skips" or rank == 0)):
        with pytest.raises(dist.DistError) as failure:
            dist.all_reduce(x, group=group)
        assert_close(x.cpu(), 2)
        if rank == 0:
            print(failure.value, flush=True)
    assert fake.nccl.calls["comm_abort"] == (fault != "skips")
    fake.nccl.fault = None
    fake.nccl.calls.clear()
    dist.barrier()


def main(sharing, *faults):
    fake = None
    if not driver.is_available():
        sys.path.append(str(Path(__file__).parents[1] / "cuda"))
        fake = importlib.import_module("simulator").install(pytest.MonkeyPatch())
    dist.init_process_group("nccl", timeout=timedelta(minutes=3))
    rank, own = dist.get_rank(), sharing == "own"
    assert anfold.backends.cudnn.version() and not anfold.cuda.memory_allocated(0)  # which take no GPU
    anfold.cuda.set_device(index := dist.get_node_local_rank() * own)
    for fault in faults:
        suffer(fault, fake, rank)
    if faults:
        return
    check_device(index)
    check_disagreement(rank)
    check_host_memory(rank)
    assert not fake or not fake.nccl.calls["comm_init_rank_config"]
    for jit in MODES.values():
        check_collectives(jit, rank)
    if fake:
        kinds = ("all_gather", "reduce_scatter", "broadcast", "all_reduce")
        assert [fake.nccl.calls[kind] for kind in kinds] == [len(MODES) * own] * 4
    check_training(anfold.jit, rank)
    if fake:  # the gradients have a communicator of their own
        assert (fake.nccl.calls["comm_init_rank_config"], fake.nccl.calls["all_reduce"]) == (2 * own, 5 * own)
        assert fake.driver.device == index


if __name__ == "__main__":
    main(*sys.argv[1:])
