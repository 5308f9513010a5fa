"""Single layers of full-size models, forward and backward: GFLOP/s under `jit`, and in PyTorch eager.

    python products.py [float32|bfloat16]

Passes when none has less than 0.95 of PyTorch's speed.
"""

import statistics
import sys
import time

import torch
import torch.nn.functional as F

import anfold

BAR = 0.95


def linear(rows, depth, columns):
    return F.linear, [(rows, depth), (columns, depth), (columns,)], rows * depth * columns


def addmm(rows, depth, columns):
    return lambda x, w, b: torch.addmm(b, x, w), [(rows, depth), (depth, columns), (columns,)], rows * depth * columns


def convolution(batch, channels, side, size):
    shapes = [(batch, channels, side, side), (channels, channels, size, size)]
    return lambda x, w: F.conv2d(x, w, padding=size // 2), shapes, batch * (channels * side * size) ** 2


LAYERS = {
    "linear 2048x768x768": linear(2048, 768, 768),
    "linear 2048x768x3072": linear(2048, 768, 3072),
    "linear 2048x3072x768": linear(2048, 3072, 768),
    "linear 256x768x50257": linear(256, 768, 50257),
    "addmm 1024x768x3072": addmm(1024, 768, 3072),
    "3x3, 64 maps of 56": convolution(16, 64, 56, 3),
    "3x3, 512 maps of 7": convolution(16, 512, 7, 3),
    "3x3, 512 maps of 2": convolution(32, 512, 2, 3),
    "1x1, 1024 maps of 14": convolution(16, 1024, 14, 1),
}


def seconds(step):
    time.sleep(0.05)
    step()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main(precision="float32"):
    ratios = {}
    for name, (layer, shapes, multiplications) in LAYERS.items():
        operands = [torch.randn(shape, dtype=getattr(torch, precision)) for shape in shapes]
        operands = [(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x).requires_grad_() for x in operands]
        incoming = layer(*operands).detach()

        def step(layer=layer, operands=operands, incoming=incoming):
            for x in operands:
                x.grad = None
            (result := layer(*operands)).backward(incoming)
            return result.detach()

        steps = step, anfold.jit(step)
        theirs, ours = (
            statistics.quantiles(each)[0] for each in zip(*[[seconds(each) for each in steps] for _ in range(5)])
        )
        ratios[name] = theirs / ours
        print(
            f"{name:24}PyTorch {6e-9 * multiplications / theirs:6.0f}, "
            f"ours {6e-9 * multiplications / ours:6.0f}: {ratios[name]:.2f}x",
            flush=True,
        )
    worst = min(ratios, key=ratios.get)
    print(
        f"{precision}: mean {statistics.geometric_mean(ratios.values()):.2f}x, "
        f"worst {worst} {ratios[worst]:.2f}x (bar {BAR})"
    )
    return ratios[worst] < BAR


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
