"""What needs no second process: bad arguments, conversion, the sampler, and jobs that cannot start."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

import anfold
from anfold import distributed as dist
from anfold import nn
from anfold._core.communication.job import join_job
from anfold.nn.parallel import DistributedDataParallel
from anfold.utils.data import DistributedSampler


@pytest.fixture
def group():
    dist.init_process_group()
    yield
    dist.destroy_process_group()


def test_nothing_works_without_a_group():
    assert not dist.is_initialized() and dist.group.WORLD is None
    for call in (dist.get_rank, dist.barrier, dist.new_group, lambda: DistributedDataParallel(nn.Linear(1, 1))):
        with pytest.raises(ValueError, match="Call init_process_group first"):
            call()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (dict(backend="ucc"), ValueError, "backend must be"),
        (dict(init_method="file:///tmp/store"), NotImplementedError, "init_method is not supported"),
        (dict(world_size=2), ValueError, "world_size is 2, but the launcher made it 1"),
        (dict(timeout=5), TypeError, "timedelta"),
        (dict(timeout=timedelta(0)), ValueError, "positive"),
    ],
)
def test_bad_options_leave_no_group(options, kind, message):
    with pytest.raises(kind, match=f"init_process_group: .*{message}"):
        dist.init_process_group(**options)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: dist.all_reduce([x]), TypeError, "all_reduce: expected a tensor"),
        (lambda x: dist.all_reduce(x, "sum"), TypeError, "all_reduce: op must be a ReduceOp"),
        (lambda x: dist.all_reduce(x.int(), dist.ReduceOp.AVG), RuntimeError, "AVG needs floating point"),
        (lambda x: dist.all_reduce(x, group="world"), TypeError, "all_reduce: expected a process group"),
        (lambda x: dist.broadcast(x, 1), ValueError, r"broadcast: src must be one of the group's ranks \[0\]"),
        (lambda x: dist.broadcast(x), ValueError, "expected one of src and group_src"),
        (lambda x: dist.all_gather([x, x], x), RuntimeError, "all_gather: tensor_list must hold one"),
        (lambda x: dist.all_gather_into_tensor(x, x[:1]), RuntimeError, r"output_tensor must be float32\[1\]"),
        (lambda x: dist.reduce_scatter(x, [x.double()]), RuntimeError, "reduce_scatter: input_list must hold"),
    ],
)
def test_bad_arguments_of_collectives(group, jit, call, kind, message):
    with pytest.raises(kind, match=message):
        jit(call)(anfold.ones(2))


def test_groups_are_made_from_distinct_ranks(group):
    with pytest.raises(ValueError, match="already initialised"):
        dist.init_process_group()
    for ranks in ([], [0, 0], [1]):
        with pytest.raises(ValueError, match="new_group: expected distinct ranks from 0 to 0"):
            dist.new_group(ranks)
    assert dist.get_world_size(anfold.jit(lambda: dist.new_group())()) == 1


def test_a_trace_depends_on_the_default_group():
    shift = anfold.jit(lambda x: x + dist.is_initialized())
    assert shift(anfold.zeros(())).item() == 0
    dist.init_process_group()
    try:
        assert shift(anfold.zeros(())).item() == 1
    finally:
        dist.destroy_process_group()


def test_the_wrapper_has_pytorchs_keys_and_refuses_what_it_cannot_do(group):
    assert list(DistributedDataParallel(nn.Linear(1, 1)).state_dict()) == ["module.weight", "module.bias"]
    with pytest.raises(ValueError, match="device_ids"):
        DistributedDataParallel(nn.Linear(1, 1), device_ids=[0])
    with pytest.raises(RuntimeError, match="no parameter"):
        DistributedDataParallel(nn.ReLU())


def test_conversion_keeps_tensors_settings_and_mode(group):
    layer = nn.BatchNorm2d(2, eps=0.5, momentum=None).eval()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Sequential(layer), nn.InstanceNorm2d(2)))
    converted = model[0][0]
    assert type(converted) is nn.SyncBatchNorm and type(model[1]) is nn.InstanceNorm2d
    assert converted.weight is layer.weight and converted.running_var is layer.running_var
    assert (converted.eps, converted.momentum, converted.training) == (0.5, None, False)
    assert list(converted.state_dict()) == list(torch.nn.SyncBatchNorm(2).state_dict())
    own = nn.SyncBatchNorm(2, process_group=dist.new_group())
    assert copy.deepcopy(own).process_group is own.process_group


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [0, 1, 6, 7])
def test_the_sampler_deals_as_pytorchs_does(length, drop_last):
    for rank in range(3):
        ours, theirs = (
            kind(range(length), 3, rank, shuffle=False, drop_last=drop_last)
            for kind in (DistributedSampler, torch.utils.data.DistributedSampler)
        )
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_the_sampler_shuffles_by_epoch_alone():
    sampler = DistributedSampler(range(20), 2, 1)
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    with pytest.raises(ValueError, match="rank must be from 0 to 1"):
        DistributedSampler(range(20), 2, 2)


def test_one_process_needs_no_mpi_and_several_never_run_as_one():
    script = """
import os, sys, pytest
import anfold.distributed as dist
dist.init_process_group()
dist.barrier()
dist.destroy_process_group()
assert "mpi4py" not in sys.modules
os.environ["WORLD_SIZE"] = "2"
sys.modules["mpi4py"] = None
with pytest.raises(RuntimeError, match="need mpi4py"):
    dist.init_process_group()
del sys.modules["mpi4py"]
with pytest.raises(RuntimeError, match="WORLD_SIZE says that the job has 2 processes, but MPI sees 1"):
    dist.init_process_group()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    "outer", [{}, {"SLURM_STEP_NUM_TASKS": "1"}, {"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "0"}, {"PMI_SIZE": "1"}]
)
def test_torchrun_is_refused_whatever_started_it(monkeypatch, outer):
    for name, value in (outer | {"WORLD_SIZE": "4", "RANK": "1", "LOCAL_RANK": "1"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=r"torchrun.*mpiexec -n 4.*srun"):
        join_job()
