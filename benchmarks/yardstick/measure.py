"""Time one workload on one runner in this process and print one line of JSON.

    python measure.py WORKLOAD RUNNER [cpu|cuda] [float32|bfloat16] </dev/null

Each line on standard input then asks for one more timing, so that compare.py can alternate between runners.
"""

import contextlib
import itertools
import json
import math
import os
import statistics
import sys
import time

import workloads


def training_step(fw, job, loss, optimizer, half):
    def step(*data):
        optimizer.zero_grad()
        with fw.autocast(data[0].device.type, dtype=fw.bfloat16) if half else contextlib.nullcontext():
            value = loss(*data)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def gradients_of(model):
    return lambda: (p.grad.cpu().numpy() for p in model.parameters() if p.grad is not None)


def product(name, device, half, options):
    import anfold as fw

    job = workloads.build(fw, name, device)
    step = training_step(fw, job, job.loss, fw.optim.AdamW(job.model.parameters(), lr=1e-3), half)
    if "jit" in options:
        step = fw.jit(step)
    return step, job.batches, gradients_of(job.model)


def pytorch(name, device, half, options):
    """PyTorch as an expert sets it up: fused AdamW, channels-last images, cuDNN's autotuner."""
    import torch

    torch.backends.cudnn.benchmark = True
    job = workloads.build(torch, name, device)
    if name == "resnet":
        job.model.to(memory_format=torch.channels_last)
        for batch in job.batches:
            batch[0] = batch[0].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=1e-3, fused=True, capturable="graph" in options)
    step = training_step(torch, job, torch.compile(job.loss) if "compile" in options else job.loss, optimizer, half)
    if "graph" in options:
        step = as_cuda_graph(torch, step, [t.clone() for t in job.batches[0]])
    return step, job.batches, gradients_of(job.model)


def as_cuda_graph(torch, step, slots):
    stream, graph, done, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0, None

    def replay(*data):
        nonlocal done, captured
        for slot, tensor in zip(slots, data):
            slot.copy_(tensor)
        done += 1
        if done <= 2:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                value = step(*slots)
            stream.synchronize()
            return value
        if captured is None:
            with torch.cuda.graph(graph, stream=stream):
                captured = step(*slots)
        graph.replay()
        return captured

    return replay


def jax(name, device, half, options):
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="default" if half else "highest"
    )
    import jax_workloads
    import torch

    rng = workloads.np.random.default_rng(0)
    sizes = workloads.SIZES[device][name]
    model, _, arrays = workloads.WORKLOADS[name](torch, rng, **sizes)
    weights = {key: value for key, _, value in workloads.first_weights(model, rng)}
    step, gradients = jax_workloads.make_step(name, weights, sizes, half)
    return step, [[jax_workloads.jnp.asarray(a) for a in batch] for batch in workloads.two_batches(arrays)], gradients


def memory_mb(device, field):
    if device == "cuda":
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / 2**20
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def seconds_per_step(step, count):
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    float(loss)  # waits for the device
    return (time.perf_counter() - start) / count


FAMILIES = {"anfold": product, "torch": pytorch, "jax": jax}


def main(name, runner, device="cpu", precision="float32"):
    family, *options = runner.split("-")
    train, batches, gradients = FAMILIES[family](name, device, precision == "bfloat16", options)
    feed = itertools.cycle(batches)

    def step():
        return train(*next(feed))

    before = memory_mb(device, "VmRSS")
    start = time.perf_counter()
    losses = [float(step())]
    warm_up = time.perf_counter() - start
    gradient_norm = math.sqrt(sum(float((g * g).sum()) for g in gradients()))  # AdamW would hide a wrong scale
    start = time.perf_counter()
    losses += [float(step()) for _ in range(4)]
    warm_up += time.perf_counter() - start
    count = max(1, int(0.2 / seconds_per_step(step, 3)))
    steady = statistics.median(seconds_per_step(step, count) for _ in range(5))
    figures = dict(ms=steady * 1e3, wait_s=max(0.0, warm_up - 5 * steady), mb=memory_mb(device, "VmHWM") - before)
    print(json.dumps(dict(workload=name, runner=runner, **figures, values=[gradient_norm, *losses])), flush=True)
    for _ in sys.stdin:
        seconds_per_step(step, max(1, count // 4))
        print(seconds_per_step(step, count) * 1e3, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
