"""Runs pieces of models at random sizes, dtypes and strides, compiled and on the reference backend.

The long run, in the tests' folder: `python -m fuzz.layers --device cuda --count 300`. A GPU's backend has passes for
patterns that a random program seldom contains, such as a rotary embedding, and kernels for large sizes. Each case
here is one such pattern with its gradients. It is called at several lengths, so that its plan is also rebound.
"""

import argparse
import faulthandler
import math
import random
import sys
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np
from fuzz.interpreting import interpreted
from fuzz.tuning import tuned

import anfold
import anfold.nn.functional as F
from anfold._core.support.settings import GpuFlags, settings

LENGTH = -1  # stands for the extent that changes from call to call
WIDTHS = (1, 3, 8, 9, 12, 20, 33, 64, 67, 96, 130, 192, 256, 520, 768, 1031, 1100, 2056, 4100, 8192, 8203, 20_008)
SMALL_ELEMENTS, LARGE_ELEMENTS = 3000, 300_000  # of the largest operand; the second reaches the real thresholds
# The share of a result's largest element by which any of its elements may be off.
TOLERANCE = {anfold.float64: 1e-10, anfold.float32: 1e-4, anfold.float16: 8e-3, anfold.bfloat16: 4e-2}
STRIDES = ("dense",) * 5 + ("transposed", "padded", "shifted", "spaced")


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: anfold.dtype
    strides: str
    bound: int = 0  # if not zero, these are indices below it


class Choices(random.Random):
    """All that is random about one case."""

    def __init__(self, seed):
        super().__init__(seed)
        self.large, self.deterministic = self.chance(0.3), self.chance(0.3)
        self.elements = LARGE_ELEMENTS if self.large else SMALL_ELEMENTS
        self.dtype = self.choice([anfold.float32, anfold.float32, anfold.float64, anfold.bfloat16, anfold.float16])
        self.wide = anfold.promote_types(self.dtype, anfold.float32)

    def chance(self, share):
        return self.random() < share

    def width(self, least=1, most=math.inf):
        return self.choice([width for width in WIDTHS if least <= width <= min(most, self.elements // 4)])

    def floats(self, *shape, dtype=None):
        return Operand(shape, dtype or self.dtype, self.choice(STRIDES))

    def indices(self, *shape, bound):
        return Operand(shape, anfold.int64, self.choice(STRIDES), bound)


def normalised_rows(pick):
    width, is_rms = pick.width(least=3), pick.chance(0.3)

    def function(x, skip, bias, gain, shift):
        total = (x + bias).to(pick.wide) + skip
        y = F.rms_norm(total, (width,), gain, 0.1) if is_rms else F.layer_norm(total, (width,), gain, shift, 0.1)
        return total, y.to(x.dtype)

    shape = (*[2] * pick.chance(0.3), LENGTH, width)
    weights = [pick.floats(width), pick.floats(width, dtype=pick.wide), pick.floats(width, dtype=pick.wide)]
    return function, [pick.floats(*shape), pick.floats(*shape, dtype=pick.wide), *weights]


def reductions(pick):
    names = pick.sample(["sum", "mean", "amax", "amin", "logsumexp", "softmax"], 3)
    shape = pick.sample([LENGTH, pick.width(), *[pick.choice([2, 3, 8])] * pick.chance(0.4)], 2)
    shape = shape if LENGTH in shape else [LENGTH, *shape]
    axes = [pick.randrange(len(shape)) for _ in names]

    def function(x, scale):
        y = x.to(pick.wide) * scale
        return y, *[getattr(y, name)(axis) for name, axis in zip(names, axes) if y.numel()], (y > 0).sum(0)

    return function, [pick.floats(*shape), pick.floats(*[n if pick.chance(0.5) else 1 for n in shape])]


def normalised_channels(pick):
    channels, space = pick.width(most=130), pick.choice([(), (7,), (16,), (3, 5), (8, 8)])
    groups, offset = pick.choice([0, 0, 0, 1, 2 - channels % 2]), pick.choice([0, 0, 30])

    def function(x, gain, shift):
        x = x.to(pick.wide) + offset
        if x.numel() <= channels:
            return [x]
        if groups:
            return [F.silu(F.group_norm(x, groups, gain, shift, 0.1))]
        mean, variance = anfold.zeros_like(gain), anfold.ones_like(gain)
        return F.silu(F.batch_norm(x, mean, variance, gain, shift, True, eps=0.1)), mean, variance

    return function, [pick.floats(LENGTH, channels, *space), *[pick.floats(channels, dtype=pick.wide)] * 2]


def classification(pick):
    classes, smoothing, cut = pick.width(least=3), pick.choice([0, 0, 0.1]), pick.choice([0, 0, 1])

    def function(scores, target):
        wide = scores.to(pick.wide)[:, : classes - cut]
        return [F.cross_entropy(wide, target, ignore_index=1, reduction="none", label_smoothing=smoothing)]

    return function, [pick.floats(LENGTH, classes), pick.indices(LENGTH, bound=classes - cut)]


def rotation(pick):
    half, heads, form = pick.width(most=67), pick.choice([1, 2, 3]), pick.randrange(4)

    def function(x, cos, sin):
        q = x.transpose(0, 1)
        first, second = q.chunk(2, -1) if form % 2 else (q[..., :half], q[..., half:])
        if form == 3:
            return [anfold.cat((second * 2 - first, first * second + 1), -1) * cos]
        turned = anfold.cat((-second, first) if form < 2 else (first, -first), -1)
        return [(q * cos + turned * sin).to(x.dtype)]

    return function, [pick.floats(LENGTH, heads, 2 * half), *[pick.floats(LENGTH, 2 * half, dtype=pick.wide)] * 2]


def messages(pick):
    nodes, width = pick.choice([1, 5, 37, 300]), pick.width(most=520)
    kind = pick.choice(["sum", "sum", "sum", "amax", "table"])

    def function(h, weight, source, target):
        h = h.to(pick.wide)
        if kind == "table":
            return F.embedding(source, h, padding_idx=0) * weight, F.embedding(source, h[:, :1])
        if kind == "amax":
            return [h.scatter_reduce(0, target[:, None].expand(-1, width), h[source] * weight, "amax")]
        more = F.pad(h, (0, 0, 0, 3)).index_add(0, target, h[source] * weight)
        return more, h.index_add(0, target, more[source] * weight / max(len(source), 1))

    edges = [pick.indices(LENGTH, bound=nodes) for _ in range(2)]
    table, weight = pick.floats(nodes, width), pick.floats(LENGTH, pick.choice([1, width]))
    pick.elements //= width // weight.shape[1]  # the messages are as wide as the table, however narrow their weights
    return function, [table, weight, *edges]


def perceptron(pick):
    inner, outer, out = (pick.width(least=3, most=1100) for _ in range(3))
    in_pieces = pick.chance(0.5)
    pick.elements = pick.elements * outer // max(inner, outer, out)  # the input need not be the widest

    def function(x, up, bias, down, last):
        h = F.linear(x / outer**0.5, up, bias)
        y = 0.5 * h * (1 + anfold.tanh(0.8 * (h + 0.04 * h * h * h))) if in_pieces else F.gelu(h)
        return [anfold.addmm(last, y / inner**0.5, down)]

    shapes = [(LENGTH, outer), (inner, outer), (inner,), (inner, out), (out,)]
    return function, [pick.floats(*shape) for shape in shapes]


def recurrence(pick):
    cell, gates = pick.choice([(anfold.lstm, 4), (anfold.gru, 3), (anfold.rnn_tanh, 1)])
    batch, features, hidden = pick.choice([1, 3, 4, 8]), pick.choice([3, 8, 12]), pick.choice([2, 5, 8, 12])
    sides, batch_first = pick.choice([1, 2]), pick.chance(0.5)
    pick.elements = 10 * batch * features

    def function(x, h, c, *weights):
        if not x.numel():
            return [x * 2]
        weights, state = [weight / 8 for weight in weights], (h, c) if gates == 4 else h
        return cell(x, state, weights, True, 1, 0.0, True, sides == 2, batch_first)

    sequence = (batch, LENGTH, features) if batch_first else (LENGTH, batch, features)
    weights = [(gates * hidden, features), (gates * hidden, hidden), (gates * hidden,), (gates * hidden,)] * sides
    return function, [pick.floats(*shape) for shape in [sequence, *[(sides, batch, hidden)] * 2, *weights]]


def updates(pick):
    count = pick.randint(2, 6)

    def function(*tensors):
        totals, steps = [x.detach() for x in tensors[:count]], [x.detach() for x in tensors[count:]]
        before = [total * 2 for total in totals]
        for total, step in zip(totals, steps):
            total.mul_(0.5).addcmul_(step, step)
        return *before, *[total.sum() for total in totals], *tensors[:count]

    shapes = [(LENGTH, pick.width(most=67)) if not n or pick.chance(0.3) else (pick.width(),) for n in range(count)]
    return function, [pick.floats(*shape, dtype=pick.wide) for shape in shapes * 2]


PATTERNS = (
    normalised_rows, reductions, normalised_channels, classification, rotation, messages, perceptron, recurrence,
    updates,
)  # fmt: skip


def values_of(operand, length, rng):
    """Multiples of a sixteenth, which every dtype holds. Low indices are the most common."""
    shape = [length if extent == LENGTH else extent for extent in operand.shape]
    return (rng.random(shape) ** 3 * operand.bound).astype(int) if operand.bound else rng.integers(-32, 33, shape) / 16


def tensor_of(values, operand, device):
    x = anfold.tensor(values, dtype=operand.dtype)
    if operand.strides == "transposed":
        return x.movedim(-1, 0).contiguous().to(device).movedim(0, -1)
    width = x.shape[-1]
    room, place = {
        "dense": (width, slice(None)),
        "padded": (width + 8 - width % 8, slice(width)),
        "shifted": (width + 1, slice(1, None)),
        "spaced": (2 * width, slice(None, None, 2)),
    }[operand.strides]
    whole = x.new_full((*x.shape[:-1], room), 10**9 if operand.bound else math.nan)  # so that a stray read shows
    whole[..., place] = x
    return whole.to(device)[..., place]


def with_gradients(function):
    def step(*operands):
        operands = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
        results = function(*operands)
        followed = [y for y in results if y.requires_grad]
        seeds = [((anfold.arange(y.numel(), device=y.device) % 7 - 2) / 4).view(y.shape).to(y.dtype) for y in followed]
        gradients = anfold.autograd.grad(followed, [x for x in operands if x.requires_grad], seeds, allow_unused=True)
        return [y.detach() for y in (*results, *gradients) if y is not None]

    return step


def outcome(step, arrays, operands, device):
    """The results on the CPU, or None if an index was out of range."""
    try:
        return [y.cpu() for y in step(*[tensor_of(*pair, device) for pair in zip(arrays, operands)])]
    except IndexError:
        return None


def compare(got, wanted, tolerance, label):
    assert (got is None) == (wanted is None), f"{label}: only one of the two has raised an IndexError"
    for number, (ours, theirs) in enumerate(zip(got or (), wanted or (), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{label}: result {number}"
        allowed = max(tolerance, TOLERANCE[ours.dtype]) if ours.is_floating_point() else 0
        ours, theirs = ours.double().numpy(), theirs.double().numpy()
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, 0, allowed * size, err_msg=f"{label}: result {number}")


def check(seed, device):
    """Raise an `AssertionError` if the compiled case and the reference disagree."""
    pick, rng, pattern = Choices(seed), np.random.default_rng(seed), PATTERNS[seed % len(PATTERNS)]
    function, operands = pattern(pick)
    least = max(pick.elements // max(-math.prod(operand.shape) for operand in operands), 2)
    lengths = [pick.randint(least, 2 * least) for _ in range(5)]
    lengths += [lengths[-1]] * 2 + [pick.choice([0, 1, 2, least // 8 * 8 + 8])]  # a repeated one is replayed as a graph
    spoiled = pick.randrange(2 * len(lengths))  # the call, if any, that has an index out of range
    # Only the products' patterns compute in half precision. The others round once, at the end.
    tolerance = TOLERANCE[pick.dtype if pattern in (perceptron, recurrence, rotation, normalised_rows) else pick.wide]
    compiled, reference = anfold.jit(with_gradients(function)), anfold.jit(with_gradients(function))
    flags = mock.patch.object(settings, "gpu", GpuFlags(deterministic=pick.deterministic))
    with tuned(1, not pick.large), flags:
        for call, length in enumerate(lengths):
            arrays = [values_of(operand, length, rng) for operand in operands]
            if call == spoiled and length and operands[-1].bound:
                arrays[-1][pick.randrange(length)] = pick.choice([-(2**40), operands[-1].bound, 2**31])
            with interpreted():
                wanted = outcome(reference, arrays, operands, "cpu")
            label = f"{pattern.__name__} of {operands}, at the last of the lengths {lengths[: call + 1]}"
            compare(outcome(compiled, arrays, operands, device), wanted, tolerance, label)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=300, help="how many cases")
    parser.add_argument("--start", type=int, default=0, help="the seed of the first")
    parser.add_argument("--device", default="cpu", help="where the compiled ones run")
    options, failed = parser.parse_args(), 0
    faulthandler.enable()
    settings.verify = True
    for done, seed in enumerate(range(options.start, options.start + options.count), 1):
        try:
            check(seed, options.device)
        except Exception as error:
            failed += 1
            print(f"\n## seed {seed}\n{''.join(traceback.format_exception(error, limit=-3))}", flush=True)
        print(f"\r{done} cases, {failed} failed", end="", file=sys.stderr, flush=True)
    print(f"\n{options.count} cases, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
