"""What the benchmarks share: the yardstick's modules, and timing that holds up on a machine whose speed drifts."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("yardstick")))

import compare
import measure
import workloads

from anfold._core.runtime import background

__all__ = ["compare", "in_fresh_process", "measure", "seconds_each", "side_by_side", "workloads"]


def seconds_each(functions, budget=0.1, turns=7):
    """The lower quartile of each function's time for one call, with the functions taking turns."""
    counts = []
    for function in functions:
        function()
        start = time.perf_counter()
        function()
        counts.append(max(1, int(budget / (time.perf_counter() - start))))
    rounds = []
    for _ in range(turns):
        rounds.append([])
        for function, count in zip(functions, counts):
            function()
            background.wait()
            start = time.perf_counter()
            for _ in range(count):
                function()
            background.wait()
            rounds[-1].append((time.perf_counter() - start) / count)
    return [statistics.quantiles(times)[0] for times in zip(*rounds)]


def side_by_side(name, runner, environments):
    """The yardstick's row for one workload and runner under each set of environment variables, timed in turns."""
    with contextlib.ExitStack() as stack:
        rows = []
        for variables in environments:
            before = dict(os.environ)
            os.environ.update(variables)
            rows.append(compare.start(stack, compare.MEASURE, name, runner, "cpu"))
            os.environ.clear()
            os.environ.update(before)
        turns = [[compare.time_once_more(row) for row in rows] for _ in range(5)]
        for row, times in zip(rows, zip(*turns)):
            row["ms"] = statistics.quantiles(times)[0]
    return rows


def in_fresh_process(script, *arguments, cache=None):
    """The last line that a script prints, as JSON. Its kernel cache is `cache`, or else an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"ANFOLD_CACHE_DIR": cache or empty}
        command = [sys.executable, str(script), *map(str, arguments)]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
