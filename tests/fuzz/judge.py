"""Runs a program compiled, eagerly, on the reference backend and on PyTorch, and compares all that it leaves."""

import math
import textwrap
import warnings
from unittest import mock

import numpy as np
import torch
from fuzz.generator import make_input, scope_for
from fuzz.interpreting import interpreted
from fuzz.tuning import guard_bytes, tuned
from on_device import anfold_on

import anfold
from anfold._core.runtime import memory
from anfold._core.support.settings import settings

CALLS = 4  # the second and the last find their arguments as the call before left them
EPSILON = {"float64": 2.0**-48, "float32": 2.0**-21, "float16": 2.0**-10, "bfloat16": 2.0**-7}
NOISY_RUNS = 12  # enough that a tie which rounding may break is broken both ways


class Mismatch(AssertionError):
    pass


def _backward(fw, outputs):
    followed = [x for x in outputs if x.requires_grad]
    weights = [(fw.arange(x.numel()) % 5 - 1).reshape(x.shape).to(x.dtype) for x in followed]
    if followed:
        fw.autograd.backward(followed, weights)


def _source(program, noisy):
    body = [line.text + f"; shake({line.name})" * (noisy and line.rounds) for line in program.lines]
    body += [f"outputs = [{', '.join(program.outputs)}]", "backward(fw, outputs)" * (program.gradient == "inside")]
    parameters = ", ".join(spec.name for spec in program.inputs if not spec.captured)
    return f"def function({parameters}):\n" + textwrap.indent("\n".join([*body, "return outputs"]), "    ")


def _snapshot(x):
    return None if x is None else (str(x.dtype).split(".")[1], x.detach().cpu().double().clone().numpy())


def run(program, fw, wrap=lambda function: function, shake=None):
    """Every result, input and gradient after each call, by name."""
    scope = scope_for(fw) | {"backward": _backward, "shake": shake}
    exec(_source(program, shake is not None), scope)
    function, tensors, seen = wrap(scope["function"]), {}, {}
    for call in range(CALLS):
        for spec in program.inputs:
            if call == 0 or (call == 2 and not spec.captured):
                tensors[spec.name] = make_input(fw, spec, call, program.special)
            if spec.captured:
                scope[spec.name] = tensors[spec.name]
        outputs = function(*[tensors[spec.name] for spec in program.inputs if not spec.captured])
        if program.gradient == "outside":
            _backward(fw, outputs)
        seen |= {f"call {call}: result {name}": _snapshot(x) for name, x in zip(program.outputs, outputs)}
        for spec in program.inputs:
            seen[f"call {call}: input {spec.name}"] = _snapshot(tensors[spec.name])
            if spec.wants_gradient:
                if fw is torch and tensors[spec.name].grad is not None:  # it can give several leaves one `.grad`
                    tensors[spec.name].grad = tensors[spec.name].grad.clone()
                seen[f"call {call}: gradient {spec.name}"] = _snapshot(tensors[spec.name].grad)
            elif tensors[spec.name].requires_grad:  # a write gave it a history, which backward has freed
                tensors[spec.name] = tensors[spec.name].detach()
    return seen


def _epsilon(program):
    text = repr(program)
    return max(EPSILON[name] for name in ("float64", *[name for name in EPSILON if name in text], "float32"))


def _leeway(program, expected):
    """How far each value moves in PyTorch when the results that get rounded are off by a few rounding errors."""
    rng, leeway = torch.Generator().manual_seed(0), {}

    def noise(x):
        size = x.detach().double().nan_to_num(0, 0, 0).abs()
        scale = (size + size.mean() + 0.01) * _epsilon(program)
        return (torch.randn(x.shape, generator=rng) * scale).to(x.dtype)

    def shake(x):
        if x.is_floating_point():
            x.data += noise(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: None if gradient is None else gradient + noise(gradient))

    for _ in range(NOISY_RUNS):
        for key, found in run(program, torch, shake=shake).items():
            if found is not None:
                leeway[key] = np.maximum(leeway.get(key, 0), _distance(found[1], expected[key][1]))
    return leeway


def _distance(got, wanted):
    with np.errstate(invalid="ignore", over="ignore"):
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        return np.where(same, 0, np.nan_to_num(np.abs(got - wanted), nan=math.inf, posinf=math.inf))


def _difference(program, got, expected, leeway):
    """The first value that is off, in words."""
    for key, wanted in expected.items():
        found = got[key]
        if wanted is None or found is None:
            if any(each is not None and each[1].any() for each in (wanted, found)) and not program.special:
                return f"{key} is {'missing' if found is None else 'there'}"
            continue
        if found[0] != wanted[0] or found[1].shape != wanted[1].shape:
            return f"{key} is {found[0]}{found[1].shape} instead of {wanted[0]}{wanted[1].shape}"
        size = np.abs(wanted[1][np.isfinite(wanted[1])]).max(initial=1)
        allowed = 8 * leeway.get(key, 0) + (16 * _epsilon(program) * size if "float" in wanted[0] else 0)
        wrong = np.argwhere(_distance(found[1], wanted[1]) > allowed)
        if len(wrong):
            first = tuple(wrong[0].tolist())
            return f"{key} has {len(wrong)} wrong, as {found[1][first]} instead of {wanted[1][first]} at {first}"
    return None


def _settled(key, snapshot, program):
    """Libraries differ, and may, in where a gradient multiplies zero by something that is not finite."""
    return "gradient" not in key or not (program.special or (snapshot and not np.isfinite(snapshot[1]).all()))


def check(program, device="cpu"):
    """Raise `Mismatch` if the runs disagree. False if PyTorch refuses the program, which then shows nothing."""
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = run(program, torch)
        except RuntimeError:  # mostly, its backward needs a value that a later line overwrote
            inputs = tuple(spec._replace(wants_gradient=False) for spec in program.inputs)
            return bool(program.gradient) and check(program._replace(inputs=inputs, gradient=""), device)
        runs = _run_ours(program, device)
        settled = {key: value for key, value in expected.items() if _settled(key, value, program)}
        pairs = [(name, "PyTorch", found, settled) for name, found in runs.items()]
        pairs.append(("compiled", "reference", runs["compiled"], runs["reference"]))
        leeway = {}
        for name, oracle, found, wanted in pairs:
            if not leeway and _difference(program, found, wanted, leeway):
                leeway = _leeway(program, expected)
            if difference := _difference(program, found, wanted, leeway):
                raise Mismatch(f"{name} against {oracle}: {difference}")
    return True


def _run_ours(program, device):
    memory.overruns.clear()
    # Memory that is never reused keeps a guard after each of its parts.
    apart = frozenset({"plan_memory"} if len(program.lines) % 4 == 0 else ())
    with tuned(1, program.small_tuning), guard_bytes():
        with interpreted():
            runs = {"reference": run(program, anfold, anfold.jit)}
        runs["eager"] = run(program, anfold_on(device))
        with mock.patch.multiple(settings, disabled_passes=apart, threads=program.threads):
            runs["compiled"] = run(program, anfold_on(device), anfold.jit)
    if memory.overruns:
        raise Mismatch(f"guard bytes were overwritten beside buffers of {memory.overruns} bytes")
    return runs
