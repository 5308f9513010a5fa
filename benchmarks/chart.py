"""Draws the yardstick's table as each runner's speed over PyTorch eager's.

python yardstick/compare.py | python chart.py ../docs/speed.svg
"""

import re
import sys

import matplotlib.pyplot as plt

RUNNERS = {
    "torch": ("PyTorch eager", "#c8c8c8"),
    "torch-compile": ("torch.compile", "#969696"),
    "jax": ("JAX", "#5a5a5a"),
    "anfold": ("Anfold eager", "#9ecae1"),
    "anfold-jit": ("Anfold compiled", "#08519c"),
}

if __name__ == "__main__":
    times = {}
    for line in sys.stdin:
        print(line, end="", flush=True)
        if row := re.match(r"(\w+) +([\w-]+) +([\d.]+) ms", line):
            times.setdefault(row[1], {})[row[2]] = float(row[3])
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(2, 3, figsize=(9, 3.8), sharey=True, layout="constrained")
    labels, colours = zip(*RUNNERS.values())
    for panel, (workload, rows) in zip(panels.flat, times.items()):
        speeds = [rows["torch"] / rows[runner] if runner in rows else 0 for runner in RUNNERS]
        bars = panel.barh(labels, speeds, color=colours)
        panel.bar_label(bars, [f"{speed:.1f}x" if speed else "fails" for speed in speeds], padding=3)
        panel.set(title=workload, xticks=[], xlim=(0, max(speeds) * 1.2))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels.flat[0].invert_yaxis()
    figure.suptitle("Training steps per second, relative to PyTorch eager")
    figure.savefig(sys.argv[1], metadata={"Date": None})
