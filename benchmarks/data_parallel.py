"""Throughput of the yardstick's resnet in one process and in several, each with one thread and a batch of its own.

    python benchmarks/data_parallel.py [--ranks 2] [--seconds 240]

Needs the `mpi` extra, and PyTorch for the rows that compare with it. Give each rank an idle core.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from yardstick import workloads

from anfold._core.runtime import background

BATCH = workloads.SIZES["cpu"]["resnet"]["batch"]
WARM_UP_STEPS = 3
STEPS_PER_TURN = 4  # the rows of one job take turns, so that a drifting machine treats them alike
TURNS = 2  # of each row, between two changes in the number of busy cores
SETTLING_STEPS = 16  # not timed, after each such change: a virtual core that has idled is slow for a second or two
ALONE = "alone"  # the row of a model that is not distributed, which one rank trains while the others wait
APART = "Anfold, ranks that exchange nothing"  # all train such a model at once: the most that the machine allows

# For each row: synchronised batch norm, and the passes to turn off.
VARIANTS = {
    ALONE: (False, ()),
    "Anfold, synchronised batch norm": (True, ()),
    "Anfold, the same without overlap": (True, ("overlap_gradients",)),
    "Anfold, the same without buckets": (True, ("bucket_gradients",)),
    "Anfold, the same without either": (True, ("bucket_gradients", "overlap_gradients")),
    "Anfold, ordinary batch norm": (False, ()),
    APART: (False, ()),
}


def stepper(job, optimizer, compile):
    """A function that runs the next training step."""

    def step(x, y):
        optimizer.zero_grad()
        loss(job.model(x), y).backward()
        optimizer.step()

    loss, batches, step = job.loss, itertools.cycle(job.batches), compile(step)
    return step, lambda: step(*next(batches))


def anfold_rows(store):
    import anfold
    from anfold._core.support.settings import settings

    anfold.distributed.init_process_group()
    rows = {}
    for name, (synchronised, disabled) in VARIANTS.items():
        job = workloads.build(anfold, "resnet")
        if synchronised:
            anfold.nn.SyncBatchNorm.convert_sync_batchnorm(job.model)
        if name not in (ALONE, APART):
            job.model = anfold.nn.parallel.DistributedDataParallel(job.model)
        job.loss = anfold.nn.functional.cross_entropy
        step, advance = stepper(job, anfold.optim.AdamW(job.model.parameters(), lr=1e-3), anfold.jit)
        settings.disabled_passes = frozenset(disabled)
        advance()
        rows[name] = advance, anfold.explain(step).collectives
    return anfold, rows


def pytorch_rows(store):
    import torch

    rank, size = int(os.environ.get("PMI_RANK", 0)), int(os.environ.get("PMI_SIZE", 1))
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    rows = {}
    for name in (ALONE, "PyTorch on gloo, ordinary batch norm"):
        job = workloads.build(torch, "resnet")
        job.model.to(memory_format=torch.channels_last)
        job.batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in job.batches]
        job.loss = torch.nn.functional.cross_entropy
        if name != ALONE:
            job.model = torch.nn.parallel.DistributedDataParallel(job.model)
        _, advance = stepper(job, torch.optim.AdamW(job.model.parameters(), lr=1e-3, fused=True), lambda step: step)
        rows[name] = advance, None
    return torch, rows


def turn(dist, advance, steps, takes_part):
    """Seconds for a step, until the slowest rank is done."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps if takes_part else 0):
        advance()
    background.wait()
    dist.barrier()
    return (time.perf_counter() - start) / steps


def work(runner, store, seconds):
    """One rank of a job. The first prints each row's seconds for a step in each turn, and its collectives."""
    framework, rows = {"anfold": anfold_rows, "pytorch": pytorch_rows}[runner](store)
    dist, times = framework.distributed, {name: [] for name in rows}
    for (advance, _), _ in itertools.product(rows.values(), range(WARM_UP_STEPS)):
        advance()
    together, order = [name for name in rows if name != ALONE], random.Random(0)
    end, go_on = time.perf_counter() + seconds, framework.ones(1)
    while go_on.item():
        for lone in range(dist.get_world_size()):
            order.shuffle(together)
            for names, takes_part in (([ALONE], dist.get_rank() == lone), (together, True)):
                turn(dist, rows[names[0]][0], SETTLING_STEPS, takes_part)
                for name in names * TURNS:
                    times[name].append(turn(dist, rows[name][0], STEPS_PER_TURN, takes_part))
        dist.broadcast(go_on.fill_(time.perf_counter() < end), 0)
    if dist.get_rank() == 0:
        print(json.dumps({name: (times[name], count) for name, (_, count) in rows.items()}))
    dist.destroy_process_group()


def launch(runner, ranks, seconds):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    environment = os.environ | dict(ANFOLD_NUM_THREADS="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        worker = [__file__, "--seconds", str(seconds), "--worker", runner, os.path.join(folder, "store")]
        command = [mpiexec, "-n", str(ranks), "-bind-to", "core", sys.executable, *worker]
        job = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return json.loads(job.stdout.splitlines()[-1])


def main(ranks, seconds):
    print(f"| | images/s, 1 rank | images/s, {ranks} ranks | speed-up | collectives per step |")
    print("| --- | --- | --- | --- | --- |")
    for runner in ("anfold", "pytorch"):
        rows = launch(runner, ranks, seconds)
        alone, _ = rows.pop(ALONE)
        for name, (together, count) in rows.items():
            # Means, since the median of a core that flips between two speeds is one or the other by chance.
            one, many = BATCH / statistics.mean(alone), BATCH * ranks / statistics.mean(together)
            print(f"| {name} | {one:.0f} | {many:.0f} | {many / one:.2f} | {count or ''} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=240, help="how long each framework is timed")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    work(*options.worker, options.seconds) if options.worker else main(options.ranks, options.seconds)
