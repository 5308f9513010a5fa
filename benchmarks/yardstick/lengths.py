"""Two epochs over batches of 150 different lengths, from an empty cache: our time over that of PyTorch eager.

Passes when, compiled, the first epoch takes at most 3 times PyTorch's and the second at most 0.9; eagerly, 2 and 1.3.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np

BARS = {"anfold-jit": (3, 0.9), "anfold": (2, 1.3)}


def transformer(nn):
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers), lambda result: result


def lstm(nn):
    return nn.LSTM(64, 64, batch_first=True), lambda result: result[0]


MODELS = {"transformer": transformer, "lstm": lstm}


def epochs(name, runner):
    warnings.simplefilter("ignore")
    fw = importlib.import_module(runner.split("-")[0])
    model, first = MODELS[name](fw.nn)
    optimizer, rng = fw.optim.AdamW(model.parameters()), np.random.default_rng(0)
    batches = [fw.tensor(rng.standard_normal((16, n, 64), np.float32)) for n in rng.permutation(range(20, 170))]

    def step(x):
        optimizer.zero_grad()
        loss = first(model(x)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = fw.jit(step) if runner.endswith("jit") else step
    for _ in range(2):
        start = time.perf_counter()
        for x in batches:
            step(x).item()
        print(time.perf_counter() - start)


def run(name, runner):
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(
            [sys.executable, __file__, name, runner], env=os.environ | {"ANFOLD_CACHE_DIR": cache}
        )
    return np.array(output.split(), float)


def main():
    rows, over = [], False
    for name in MODELS:
        theirs = run(name, "torch")
        for runner, bars in BARS.items():
            ratios = run(name, runner) / theirs
            rows.append(f"{name} {runner} {ratios[0]:.1f}x then {ratios[1]:.1f}x")
            over |= bool((ratios > bars).any())
    print("; ".join(rows))
    sys.exit(over)


if __name__ == "__main__":
    epochs(*sys.argv[1:]) if sys.argv[1:] else main()
