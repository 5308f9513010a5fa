"""What a training step would ask of a GPU. It needs none: each step is planned at the GPU's sizes, and never run.

    python gpu_plans.py [WORKLOAD ...] [--kernels]

It prints the launches, the bytes that generated kernels read and write, and the flops of the libraries by dtype. The
libraries are taken to accept every request, and what PyTorch computes is a launch with no bytes. The workloads are
the yardstick's six and the full-size models of `transformers`. `--kernels` adds a line for each kind of launch.
"""

import argparse
import collections
import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import anfold
from anfold._core.backends.cuda import blas, dnn, driver
from anfold._core.backends.cuda.autocast import AUTOCAST
from anfold._core.backends.cuda.backend import PASSES
from anfold._core.backends.registry import register
from anfold._core.compiler.report import bytes_moved
from anfold._core.ops.lowered.routines import Routine
from anfold._core.ops.primitives.control import Foreign
from anfold._core.runtime.arrays import Array, meta_of
from anfold._core.runtime.backend import HostMemory, ResultPlace
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.runtime.memory import allocate

sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
import full_models
import measure
import workloads

ARCHITECTURE = 90  # an H100


class PlannedProgram:
    """Gives results of the right types and strides, whose memory is never touched."""

    def __init__(self, request, ran):
        self.ran, self.refusals = ran, request.refusals
        self.plan, self.homes = request.run_passes(request), {output: n for n, output in request.donated.items()}
        results = zip(self.plan.results, request.result_devices)
        self.results = [(allocation, meta_of(allocation.dtype, layout, on)) for (allocation, layout), on in results]
        self.result_places = [ResultPlace(None, 0, x[1]) for n, x in enumerate(self.results) if n not in self.homes]

    def run_at(self, addresses, lender=None):
        self.ran.append(self.plan)
        new = [result for number, result in enumerate(self.results) if number not in self.homes]
        return [Array(allocate(allocation.nbytes), 0, meta) for allocation, meta in new]

    def __call__(self, inputs):
        new = iter(self.run_at(None))
        return [inputs[self.homes[n]] if n in self.homes else next(new) for n in range(len(self.results))]

    start = __call__

    def __getattr__(self, name):
        """There is no work to wait for or to start early."""
        return lambda *arguments, **options: None


class Planner(HostMemory):
    """Stands in for the GPU's backend. `ran` has the plan of every call so far."""

    device, passes, dlpack_type = CUDA, PASSES, None

    def __init__(self):
        self.ran = []

    def compile(self, request):
        return PlannedProgram(request, self.ran)

    def index(self):
        return 0

    def copy(self, target, source, nbytes):
        pass


def install_planner():
    def accept(*request):
        return blas.LibraryCall(None, 0)

    blas.plan_product = dnn.plan = accept
    driver.gpu = lambda: SimpleNamespace(architecture=ARCHITECTURE)
    driver.device_count = lambda: 1  # or autocast would stay off
    register(planner := Planner())
    return planner


def own_step(name):
    CUDA.backend.autocast = AUTOCAST
    model, loss, arrays = workloads.WORKLOADS[name](anfold, np.random.default_rng(0), **workloads.SIZES["cuda"][name])
    optimizer = anfold.optim.AdamW(model.cuda().parameters())
    step = measure.training_step(anfold, None, loss, optimizer, name in workloads.AUTOCAST)
    return anfold.jit(step), [anfold.tensor(array).cuda() for array in arrays]


def library_step(name):
    """A model of `transformers` under bfloat16 autocast. Its tensors stay on the CPU, and stand for a GPU's."""
    import torch
    import transformers

    from anfold._pytorch import devices

    class StandIn(devices.Gpu):
        """Attention takes the CPU's fused operator, which has the same operands, and which cannot drop weights."""

        zeros, watched, obstacle = devices.Target.zeros, devices.Target.watched, devices.Target.obstacle
        generator_state = skip = lambda *_: None
        running = drawing = lambda *_: contextlib.nullcontext()

    devices.known[devices.HOST] = StandIn(devices.HOST)
    CUDA.backend.autocast = CPU.backend.autocast  # or the result types would not be those that PyTorch gives
    kind, make_batch, options, _, size = full_models.MODELS[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**options | dict(attention_probs_dropout_prob=0.0))).train()
    batch, optimizer = make_batch(torch, model.config, *size), torch.optim.AdamW(model.parameters(), fused=True)
    step = measure.training_step(torch, None, lambda *data: model(**dict(zip(batch, data))).loss, optimizer, True)
    return anfold.jit(step), list(batch.values())


def plans_of(planner, step, data):
    """Those of the second call, since the first also makes the optimiser's state."""
    step(*data)
    planner.ran.clear()
    step(*data)
    return planner.ran


def show(name, plans, kernels):
    moved, flops, kinds = 0, collections.Counter(), collections.defaultdict(lambda: [0, 0])
    for band in [band for plan in plans for band in plan.bands]:
        first = band.launches[0]
        by_library = isinstance(first.kernel, Foreign) or (isinstance(first.kernel, Routine) and first.kernel.call)
        nbytes = 0 if by_library else sum(bytes_moved([launch]) for launch in band.launches)
        moved += nbytes
        if isinstance(first.kernel, Routine) and first.kernel.flops:
            flops[first.operands[0].allocation.dtype.name] += first.kernel.flops
        kind = kinds[first.origin.name, first.shape if len(band.launches) == 1 else "batched"]
        kind[:] = kind[0] + nbytes, kind[1] + 1
    products = ", ".join(f"{count / 1e9:,.0f} GFLOP in {dtype}" for dtype, count in flops.most_common())
    launches, arena = sum(count for _, count in kinds.values()), max(plan.arena_bytes for plan in plans)
    print(f"{name:13}{launches:5} launches {moved / 1e9:6.2f} GB moved {arena / 1e9:6.2f} GB of arena   {products}")
    for (label, shape), (nbytes, count) in sorted(kinds.items(), key=lambda item: -item[1][0]) if kernels else ():
        print(f"    {count:4} x {nbytes / count / 1e6:8.1f} MB  {label} {shape or ''}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*workloads.WORKLOADS, *full_models.MODELS])
    parser.add_argument("--kernels", action="store_true")
    options, planner = parser.parse_args(), install_planner()
    for name in options.names:
        step, data = own_step(name) if name in workloads.WORKLOADS else library_step(name)
        show(name, plans_of(planner, step, data), options.kernels)


if __name__ == "__main__":
    main()
