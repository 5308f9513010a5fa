"""Ordinary eager calls that a poor algorithm makes very slow or very large. Prints our time over PyTorch's.

Each case is a set-up and a statement, run as `fw` on both. Passes when none takes more than twice PyTorch's time.
"""

import importlib
import subprocess
import sys
import time

MOST = 2.0
SETTLE_S = 0.3  # lets the other library's threads stop spinning
TIMES = {
    "add to one row": ("b = fw.zeros(200_000, 32)", "b[5] += 1"),
    "copy one row to another": ("b = fw.zeros(200_000, 32)", "b[6] = b[5]"),
    "fill some rows": ("b, i = fw.zeros(200_000, 32), fw.arange(32)", "b.index_fill_(0, i, 1.0)"),
    "top 5 of a vocabulary": ("x = fw.randn(64, 50_000)", "x.topk(5)"),
    "permutation": ("", "fw.randperm(1_000_000)"),
    "median": ("x = fw.randn(1_000_000)", "x.median()"),
    "sort": ("x = fw.randn(1_000_000)", "x.sort()"),
    "unique": ("x = fw.randint(5000, (500_000,))", "x.unique()"),
    "sine": ("x = fw.randn(2_000_000)", "x.sin()"),
    "float64 tanh": ("x = fw.randn(1_000_000).double()", "x.tanh()"),
    "distances": ("x = fw.randn(1000, 128)", "fw.cdist(x, x)"),
    "pad a batch": ("xs = [fw.randn(n, 16) for n in range(20, 52)]", "fw.nn.utils.rnn.pad_sequence(xs)"),
    "wide 1-d convolution": (
        "c, x = fw.nn.Conv1d(1, 256, 512, 128), fw.randn(8, 1, 16_000, requires_grad=True)",
        "c(x).sum().backward()",
    ),
    "LSTM of 1,000 steps": ("r, x = fw.nn.LSTM(32, 64), fw.randn(1000, 16, 32)", "r(x)[0].sum().backward()"),
    "a small policy's action": (
        "n, x = fw.nn, fw.randn(4, 4)\n"
        "p = n.Sequential(n.Linear(4, 64), n.Tanh(), n.Linear(64, 64), n.Tanh(), n.Linear(64, 2))",
        "fw.multinomial(p(x).softmax(-1), 1).tolist()",
    ),
}
FLOOR_S = 30e-6  # a call shorter than this counts as this long
SIZES = {
    "attention over 32,768 tokens": (
        "q = fw.randn(1, 1, 32768, 64); fw.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)"
    ),
    "distances of 2,000 points": "x = fw.randn(2000, 128); fw.cdist(x, x)",
}
SPARE_MB = 80  # for the compiler
PEAK = "int(next(l for l in open('/proc/self/status') if l.startswith('VmHWM')).split()[1]) / 1024"


def seconds(name, setup, statement):
    scope = {"fw": importlib.import_module(name)}
    exec(setup, scope)
    code, times = compile(statement, "case", "exec"), []
    time.sleep(SETTLE_S)
    while len(times) < 4 or sum(times[1:]) < 0.3:
        start = time.perf_counter()
        exec(code, scope)
        times.append(time.perf_counter() - start)
    return min(times)


def megabytes(name, statement):
    code = f"import {name} as fw; before = {PEAK}; {statement}; print({PEAK} - before)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main(times=TIMES, sizes=SIZES):
    over = []
    for case, (setup, statement) in times.items():
        theirs, ours = (seconds(name, setup, statement) for name in ("torch", "anfold"))
        ratio = ours / max(theirs, FLOOR_S)
        print(f"{case:32}{ours * 1e3:10.3f} ms against {theirs * 1e3:9.3f} {ratio:8.1f}x", flush=True)
        over += [f"{case} {ratio:.0f}x"] * (ratio > MOST)
    for case, statement in sizes.items():
        theirs, ours = (megabytes(name, statement) for name in ("torch", "anfold"))
        print(f"{case:32}{ours:10.0f} MB against {theirs:9.0f}", flush=True)
        over += [f"{case} {ours:.0f} MB"] * (ours > theirs + SPARE_MB)
    print(f"{len(over)} of {len(times) + len(sizes)} over:", ", ".join(over))
    sys.exit(bool(over))


if __name__ == "__main__":
    main()
