"""How long compilation takes: from an empty and a warm cache, at ten times the layers, and for new batch sizes."""

import json
import sys
import tempfile
import time

from harness import compare, in_fresh_process, measure, workloads

BATCHES = (8, 7, 6, 5, 9, 11)


def gpt_calls(layers, batches):
    """The seconds that the first call at each batch size takes beyond the second, and the kernels that it compiles."""
    import anfold as fw

    sizes = workloads.SIZES["cpu"]["gpt"] | {"layers": layers}
    built = [workloads.gpt(fw, workloads.np.random.default_rng(0), **sizes | {"batch": batch}) for batch in batches]
    models = {batch: model for batch, (model, _, _) in zip(batches, built)}
    # The workload fixes its batch size in each model, so there is a model for each size, and they share parameters.
    first = models[batches[0]]
    for model in models.values():
        for ours, theirs in zip(model.modules(), first.modules()):
            for name, parameter in theirs.named_parameters(recurse=False):
                setattr(ours, name, parameter)
    losses = {batch: loss for batch, (_, loss, _) in zip(batches, built)}
    optimizer = fw.optim.AdamW(first.parameters())
    step = fw.jit(measure.training_step(fw, None, lambda x, y: losses[len(x)](x, y), optimizer, False))
    rows = []
    for _, _, arrays in built:
        data, before, times = [fw.tensor(array) for array in arrays], fw.stats()["kernels_compiled"], []
        for _ in range(2):
            start = time.perf_counter()
            float(step(*data))
            times.append(time.perf_counter() - start)
        rows.append((times[0] - times[1], fw.stats()["kernels_compiled"] - before))
    return rows


def main():
    for name in workloads.WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (in_fresh_process(compare.MEASURE, name, "anfold-jit", cache=cache) for _ in range(2))
        print(f"{name:7} empty cache {cold['wait_s']:5.2f} s   warm cache {warm['wait_s']:5.2f} s", flush=True)
    for layers in (4, 40):
        with tempfile.TemporaryDirectory() as cache:
            ((cold, kernels),), ((warm, _),) = (in_fresh_process(__file__, layers, 8, cache=cache) for _ in range(2))
        print(
            f"gpt of {layers:2} layers: empty cache {cold:5.2f} s, {kernels} kernels   warm cache {warm:5.2f} s",
            flush=True,
        )
    for batch, (seconds, kernels) in zip(BATCHES, in_fresh_process(__file__, 4, *BATCHES)):
        print(f"gpt, then a batch of {batch:2}: {seconds:5.2f} s, {kernels} kernels")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(gpt_calls(int(sys.argv[1]), [int(batch) for batch in sys.argv[2:]])))
    else:
        main()
