"""Eager calls of the public functions beside PyTorch's, at two sizes ten times apart, to find what is far slower.

Prints our time over PyTorch's at each size, worst first. A ratio that grows with the size is the wrong complexity;
one that is high only at the small size is overhead. Words on the command line choose the calls that contain one.
"""

import argparse
import functools
import math
import warnings

import numpy as np
import torch
from harness import seconds_each

import anfold

COLUMNS = 100
CLIFF = 2.0  # times PyTorch's time
FLOOR = 30e-6  # seconds; a shorter call counts as this long

# Operands have about the given number of elements. `x`, `y` and `d` (float64) are [rows, COLUMNS], in (0.05, 0.95).
OF_ONE = """abs acos asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor frac isfinite
    isnan lgamma log log10 log1p log2 logit nan_to_num neg reciprocal relu round rsqrt sigmoid sign sin sinc sinh sqrt
    square tan tanh"""
OF_TWO = "add atan2 copysign div eq floor_divide fmax fmod hypot isclose logaddexp maximum mul pow remainder xlogy"
OF_ALL = "all argmax count_nonzero max mean median nanmedian nansum nonzero norm prod std sum unique"
ALONG = """amax argmin argsort cummax cumprod cumsum log_softmax logcumsumexp logsumexp max mean median mode softmax
    sort sum var"""
ACTIVATIONS = "celu elu gelu hardswish leaky_relu logsigmoid mish normalize selu silu softplus softsign dropout glu"
LOSSES = "binary_cross_entropy binary_cross_entropy_with_logits cosine_similarity huber_loss l1_loss mse_loss"
OTHERS = """
v.sort(); v.topk(5); x.topk(5); x.topk(50); v.kthvalue(len(v) // 3); v.quantile(0.3); v.cumsum(0); v.histc(50)
i.sort(); i.unique(return_counts=True); i.unique_consecutive(); i.bincount(); fw.isin(i, i[:1000]); i % 7; i // 7
fw.searchsorted(edges, v); fw.bucketize(v, edges[:16]); v[v > 0.5]; v[i]; x[rows]; x.gather(1, columns)
x.scatter_add(1, columns, y); x.index_add(0, rows, y); x.scatter_reduce(1, columns, y, "amax"); x.masked_fill(x > y, 0)
x.masked_scatter(x > y, y); fw.where(x > y, x, y); x.clamp(0.2, 0.8); x.lerp(y, 0.3); x**2.5; x**3; 2**x
x.t().contiguous(); x.flip(1); x.roll(3, 1); x.repeat(2, 1); x.repeat_interleave(2, 0); v.repeat_interleave(i % 3)
x.tril(); x.diff(); fw.cat([x, y], 1); fw.stack([x, y], 2); x.half(); x.long(); x.clone(); x.tolist()
fw.rand(len(v)); fw.randn(len(v)); fw.randint(1000, v.shape); fw.randperm(len(v)); x.bernoulli(); x.multinomial(1)
x.multinomial(5); v.multinomial(1000, True); fw.arange(len(v)); fw.linspace(0, 1, len(v)); fw.zeros(len(v))
x @ y[:100]; x.t() @ y; x @ y[0]; v @ v; fw.cdist(x, y[:100]); fw.cdist(x, y[:100], 1); x.t().cov()
fw.outer(x[:, 0], y[0]); fw.einsum("ij,ij->i", x, y)
F.layer_norm(x, (100,)); F.cross_entropy(x, columns[:, 0]); F.one_hot(columns[:, 0], 100); F.embedding(rows, x)
F.batch_norm(image, None, None, training=True); F.group_norm(image, 2); F.max_pool2d(image, 2); F.avg_pool2d(image, 3)
F.adaptive_avg_pool2d(image, 7); F.interpolate(image, scale_factor=2)
F.interpolate(image, scale_factor=2, mode="bilinear")
F.pad(image, (1, 1, 1, 1)); F.pad(image, (1, 1, 1, 1), "reflect"); F.unfold(image, 3); F.pixel_shuffle(image, 2)
F.conv2d(image, filters[..., :3, :3]); F.conv2d(image, filters, stride=8); F.conv_transpose2d(image, filters, stride=8)
F.conv2d(image, filters[:, :1, :3, :3], groups=8); F.conv1d(v[None], x[:8, None], stride=25)
F.conv_transpose1d(x.t(), y[:100, None], stride=25); F.scaled_dot_product_attention(tokens, tokens, tokens)
F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True); fw.nn.utils.rnn.pad_sequence(sequences)
"""
CALLS = [
    *[f"fw.{name}({x})" for name in OF_ONE.split() for x in "xd"],
    *[f"fw.{name}(x, y)" for name in OF_TWO.split()],
    *[f"fw.{name}(x)" for name in OF_ALL.split()],
    *[f"fw.{name}(x, {axis})" for name in ALONG.split() for axis in (0, 1)],
    *[f"F.{name}(x)" for name in ACTIVATIONS.split()],
    *[f"F.{name}(x, y)" for name in LOSSES.split()],
    *[call for line in OTHERS.strip().splitlines() for call in line.split("; ")],
]


def scope(fw, size):
    """The names that the calls use, with the same numbers for either framework."""
    rng, rows = np.random.default_rng(0), size // COLUMNS
    side = max(math.isqrt(size // 32) * 2, 16)

    def uniform(*shape):
        return rng.uniform(0.05, 0.95, shape).astype(np.float32)

    arrays = {
        "x": uniform(rows, COLUMNS),
        "y": uniform(rows, COLUMNS),
        "d": uniform(rows, COLUMNS).astype(np.float64),
        "v": uniform(size),
        "edges": np.sort(uniform(size)),
        "i": rng.integers(0, size, size),
        "rows": rng.integers(0, rows, rows),
        "columns": rng.integers(0, COLUMNS, (rows, COLUMNS)),
        "image": uniform(1, 8, side, side),
        "filters": uniform(8, 8, 16, 16),
        "tokens": uniform(1, 2, 2 * math.isqrt(size), 64),
    }
    tensors = {name: fw.tensor(array) for name, array in arrays.items()}
    sequences = [fw.tensor(uniform(length, 16)) for length in rng.integers(10, 110, size // 1000)]
    return {"fw": fw, "F": fw.nn.functional, "sequences": sequences, **tensors}


def ratio(call, scopes, budget):
    code = compile(call, call, "eval")
    ours, theirs = seconds_each([functools.partial(eval, code, names) for names in scopes], budget, turns=3)
    return ours / max(theirs, FLOOR)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--size", type=int, default=100_000, help="the smaller number of elements, 10,000 at least")
    parser.add_argument("--budget", type=float, default=0.02, help="seconds for each turn of each call")
    options = parser.parse_args()
    sizes = (options.size, 10 * options.size)
    scopes = [[scope(fw, size) for fw in (anfold, torch)] for size in sizes]
    chosen = [call for call in CALLS if any(word in call for word in options.words or [""])]
    with warnings.catch_warnings(action="ignore"):
        found = {call: [ratio(call, pair, options.budget) for pair in scopes] for call in chosen}
    print(f"{'our time over PyTorch, at elements':72}{sizes[0]:12,}{sizes[1]:12,}")
    for call, (small, large) in sorted(found.items(), key=lambda item: -item[1][1]):
        print(f"{call:72}{small:12.2f}{large:12.2f}")
    print(f"{sum(large > CLIFF for _, large in found.values())} of {len(found)} take over {CLIFF:g} times as long")


if __name__ == "__main__":
    main()
