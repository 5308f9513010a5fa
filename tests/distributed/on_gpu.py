"""Collectives and training with GPU tensors, on the stand-in if there is no GPU: `mpiexec -n 2 python on_gpu.py`."""

import copy
import importlib
import sys
from pathlib import Path

import pytest
from checks import LARGE, MODES, assert_close, per_rank

from anfold import distributed as dist
from anfold import nn
from anfold._core.backends.cuda import driver


def step(model, x):
    model(x).sin().mean().backward()


def main():
    if not driver.is_available():
        sys.path.append(str(Path(__file__).parents[1] / "cuda"))
        importlib.import_module("stand_in").install(pytest.MonkeyPatch())
    dist.init_process_group()
    rank = dist.get_rank()
    for jit in MODES.values():
        data = per_rank(LARGE)
        jit(dist.all_reduce)(x := data[rank].cuda())
        assert x.is_cuda
        assert_close(x.cpu(), data.sum(0))

        alone, data = nn.BatchNorm1d(3), per_rank(4, 3)
        synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
        parallel, shared = nn.parallel.DistributedDataParallel(synchronised.cuda()), jit(step)
        for _ in range(3):  # from the second call on, a program without collectives would be a CUDA graph
            parallel.zero_grad()
            alone.zero_grad()
            shared(parallel, data[rank].cuda())
            step(alone, data.flatten(0, 1))
        assert_close(synchronised.weight.grad.cpu(), alone.weight.grad)
        assert_close(synchronised.running_var.cpu(), alone.running_var)


if __name__ == "__main__":
    main()
