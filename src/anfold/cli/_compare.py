"""`anfold compare`: whether a script is faster with `jit`, and whether it gives the same results."""

from __future__ import annotations

import collections
import itertools
import math
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from anfold.cli._observer import Call, Run
from anfold.cli._reachable import PARAMETERS, RESULT, Sample

DIFFERENT, UNDECIDED = 1, 2  # exit statuses

# The relative difference that rounding may cause in one call, by the bits of the narrowest floats in a run. It allows
# for a value that crosses the kink of a ReLU or a maximum in one run only, which changes gradients by far more than it.
ROUNDING = {64: 1e-6, 32: 5e-3, 16: 1e-1}
LEEWAY = 10  # for parameters, since Adam takes whole steps along a gradient that is nothing but rounding
GROWTH = 10  # training amplifies a difference from call to call, but by less than this
SMALLEST_SCALE = 1e-4  # a quantity that stays below this may be nothing but rounding, as a sum that cancels is
SHOWN_LINES = 20  # of the output of a script that has failed
SHOWN_READS = 5

_OBSERVE = "import sys; from anfold.cli._observer import observe; observe(sys.argv[1:])"


class Difference(NamedTuple):
    size: float  # relative to the largest values that the group has in any call
    function: str
    call: int
    where: str
    group: str


def run_comparison(script: str, arguments: Sequence[str], most_calls: int, seed: int) -> None:
    if not Path(script).is_file():
        _give_up(f"there is no file {script}")
    plain, _ = _run([script, *arguments], most_calls, seed, False)
    if not plain.calls:
        _give_up(
            f"{script} made no jitted call in its own process. Wrap its training step or its model in anfold.jit, "
            'or pass backend="anfold" to torch.compile'
        )
    compiled, warnings = _run([script, *arguments], most_calls, seed, True)
    pairs = [*itertools.takewhile(lambda pair: pair[0].function == pair[1].function, zip(plain.calls, compiled.calls))]
    differences, tolerance = _differences(pairs), _tolerance(plain)
    for function in dict.fromkeys(call.function for call, _ in pairs):
        own = [pair for pair in pairs if pair[0].function == function]
        _show(function, own, compiled.reads.get(function, []), [d for d in differences if d.function == function])
    for line in warnings:
        print(line)
    if pairs and (name := _first_unequal(pairs[0][0].before, pairs[0][1].before, tolerance)):
        _give_up(
            f"{name} differed before the first jitted call, so the results cannot be compared. "
            "Seed every generator that the script makes, and let it start from the same files each time"
        )
    fault = _beyond_rounding(differences, tolerance)
    if fault is not None:
        print(f"The results differ by more than rounding: by {fault.size:.1e} in {fault.where}, at call {fault.call}.")
    elif len(pairs) < max(len(plain.calls), len(compiled.calls)):
        print(f"The results differ: after call {len(pairs)}, the two runs do not make the same calls.")
    else:
        return print("The results are the same, up to rounding.")
    sys.exit(DIFFERENT)


def _give_up(message: str, status: int = UNDECIDED) -> NoReturn:
    sys.stdout.flush()
    print(f"anfold compare: {message}", file=sys.stderr)
    sys.exit(status)


def _run(command: Sequence[str], most_calls: int, seed: int, with_jit: bool) -> tuple[Run, list[str]]:
    """What the script has done, and the warnings about speed that it has got."""
    how = "with jit" if with_jit else "without jit"
    print(f"Running {command[0]} {how}, for up to {most_calls} jitted calls", file=sys.stderr, flush=True)
    variables = {name: value for name, value in os.environ.items() if name != "ANFOLD_DISABLE_JIT"}
    variables |= {"PYTHONHASHSEED": str(seed)} | ({} if with_jit else {"ANFOLD_DISABLE_JIT": "1"})
    with tempfile.TemporaryDirectory(prefix="anfold-compare-") as folder:
        record, log = Path(folder, "run"), Path(folder, "log")
        with log.open("wb") as output:
            child = [sys.executable, "-P", "-c", _OBSERVE, str(record), str(most_calls), str(seed), *command]
            status = subprocess.call(child, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        lines = log.read_text(errors="replace").splitlines()
        if status or not record.exists():
            message = f"{command[0]} failed {how}, with exit status {status}. Its output ends:"
            _give_up("\n".join([message, *lines[-SHOWN_LINES:]]), DIFFERENT if with_jit else UNDECIDED)
        return pickle.loads(record.read_bytes()), [line for line in lines if "PerformanceWarning: " in line]


# Is it faster?


def _show(function: str, pairs: Sequence[tuple[Call, Call]], reads: list[str], found: Sequence[Difference]) -> None:
    plain, compiled = zip(*pairs)
    usual = _usual([call.seconds for call in compiled])
    rows = {"a call": _both_times([call.seconds for call in plain], [call.seconds for call in compiled])}
    if len(pairs) > 1:
        periods = [[b.start - a.start for a, b in itertools.pairwise(calls)] for calls in (plain, compiled)]
        rows["call to call"] = _both_times(*periods)
    wait = sum(max(call.seconds - usual * (len(pairs) > 1), 0) for call in compiled if call.built)
    rows["wait"] = f"{wait:.2f} s, in {_counted(sum(call.built for call in compiled), 'call')} that built a graph"
    rows["reads"] = "\n".join([str(len(reads) or "none"), *[*dict.fromkeys(reads)][:SHOWN_READS]])
    for row, is_result in (("results", True), ("writes", False)):
        largest = max([each for each in found if each.group.startswith(RESULT) is is_result], default=None)
        rows[row] = f"differ by {largest.size:.1e}, most in {largest.where}" if largest and largest.size else "equal"
    print(f"{function}: {_counted(len(pairs), 'call')}")
    for name, text in rows.items():
        print(f"  {name:14}{text}".replace("\n", "\n" + " " * 16))


def _usual(seconds: Sequence[float]) -> float:
    return statistics.median(seconds[len(seconds) // 2 :])


def _both_times(plain: Sequence[float], compiled: Sequence[float]) -> str:
    before, after = _usual(plain), _usual(compiled)
    return f"{before * 1e3:.2f} ms without jit, {after * 1e3:.2f} ms with it: {before / after:.2f} times the speed"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


# Is it the same?


def _tolerance(run: Run) -> float:
    bits = [sample.bits for call in run.calls for sample in (*call.results.values(), *call.state.values())]
    return ROUNDING[16 if run.has_autocast else max(min(bits, default=32), 16)]


def _distance(plain: Sample | None, compiled: Sample | None) -> float:
    if plain is None or compiled is None or plain.shape != compiled.shape:
        return math.inf
    unequal = (plain.values != compiled.values) & ~(np.isnan(plain.values) & np.isnan(compiled.values))
    distance = float(np.linalg.norm(plain.values[unequal] - compiled.values[unequal]))
    return math.inf if math.isnan(distance) else distance


def _size(sample: Sample) -> float:
    return float(np.linalg.norm(sample.values[np.isfinite(sample.values)]))


def _first_unequal(plain: dict[str, Sample], compiled: dict[str, Sample], tolerance: float) -> str | None:
    shared = [name for name in plain if name in compiled]
    return next((n for n in shared if _distance(plain[n], compiled[n]) > tolerance * _size(plain[n])), None)


def _differences(pairs: Sequence[tuple[Call, Call]]) -> list[Difference]:
    """One for each group of tensors in each call, in the order of the calls.

    A tensor is not judged alone, since some hold nothing but rounding, like the gradient of a bias before a batch norm.
    """
    found, scales, earlier = [], collections.defaultdict[tuple[str, str], float](float), dict[str, Sample]()
    for number, (plain, compiled) in enumerate(pairs, 1):
        groups = collections.defaultdict[str, dict[str, tuple[float, float]]](dict)
        earlier |= plain.before
        ours, theirs = compiled.results | compiled.state, plain.results | plain.state
        for name, sample in (ours | theirs).items():
            is_optional = name in plain.state or name in compiled.state  # a library may keep other things under jit
            if is_optional and not (name in ours and name in theirs) and not name.endswith(".grad"):
                continue
            distance = _distance(theirs.get(name), ours.get(name))
            if distance or _distance(earlier.get(name), sample):  # what is only read would dilute the rest
                groups[sample.group][name] = distance, _size(sample)
        earlier |= plain.state
        for group, members in groups.items():
            distances, sizes = zip(*members.values())
            key = plain.function, group
            scales[key] = max(scales[key], math.hypot(*sizes), SMALLEST_SCALE)
            found.append((math.hypot(*distances), key, number, max(members, key=members.__getitem__)))
    return [Difference(distance / scales[key], key[0], number, where, key[1]) for distance, key, number, where in found]


def _beyond_rounding(differences: Sequence[Difference], tolerance: float) -> Difference | None:
    """The first that is large and has not grown out of smaller ones."""
    earlier = 0.0
    for _, together in itertools.groupby(differences, lambda each: each.call):
        found = [*together]
        bounds = [max(tolerance * (LEEWAY if each.group == PARAMETERS else 1), GROWTH * earlier) for each in found]
        if faults := [each for each, bound in zip(found, bounds) if each.size > bound]:
            return max(faults)
        earlier = max(earlier, max(found).size)
    return None
