"""Attacks replay: a random function is called many times, in changing ways, eagerly and under one `jit`.

The long run, in the tests' folder: `python -m fuzz.histories --count 10000`. Every value is a float64[4, 3], so a
program is cheap, any variable fits anywhere, and rounding cannot pass for a wrong match. With `--library torch` the
tensors are PyTorch's.
"""

import argparse
import contextlib
import functools
import importlib
import random
import sys
import textwrap
import traceback
from typing import NamedTuple

import numpy as np
from fuzz.interpreting import interpreted

import anfold

CALLS = 10
FRESH_CALLS = 2  # the last ones, which a function that remembers nothing must repeat bit for bit
REFUSED = 3  # the ending of a call that PyTorch refuses, as it does a backward that needs an overwritten tensor
COMPILED_EVERY = 10  # the other seeds run their graphs on the reference interpreter

# {x} and {y} are variables, {t} is a tensor that may be written, k is a float, and i and j are positions.
VALUES = [
    "{x} - {y}", "{x} * {y}.tanh()", "{x}.sin()", "{x} * k", "{x} + i", "{x}.lerp({y}, k)", "{x} / 2", "{x}.detach()",
    "{x}.clone()", "{x}", "{x}.T.contiguous().T", "{x}.flip(0)", "({x} @ weight).tanh()", "{x}.softmax(1)",
    "{x} - {y}.mean()", "{x} - {y}[j]", "{x} * {y}[:, j, None].cos()", "table[i : i + 4]", "ring[i : i + 4]",
    "(table * k)[i : i + 4]", "ring[index].expand(4, 3)", "{x} - table[index]", "fw.where({x} > 0.123, {x}, {y})",
    "{x} + fw.rand(4, 3, generator=generator, dtype=fw.float64)", "fw.full((4, 3), k, dtype=fw.float64)",
    "{x} + {y}[{y} > 0.123].sum() / 9", "{x} * {y}.tanh().mean().item()", "fw.tensor(array)", "slope({x} * weight[0])",
    "fw.cond({x}.sum() > 0.123, fw.sin, fw.cos, [{y}])", "kept[-1].detach() if kept else {x}",
    "F.linear({x}, weight, {y}[0]).tanh()", "F.layer_norm({x}, [3], eps=1 + k * k)",
    "F.pad({x}[:3], (0, 0, 1, 0), value=k)", "F.pad({x}[:3], (0, 0, j % 2, 1 - j % 2))",
    "F.batch_norm({x}, None, None, {y}[0].tanh(), training=True, eps=1)", "{x}.tanh() * {y}.tanh()",
    "F.scaled_dot_product_attention({x}.tanh(), {y}.tanh(), {x}, is_causal=flags[0])",
]  # fmt: skip
WRITES = [
    "{t}.copy_({x})", "{t}.mul_(k)", "{t}.sub_({x}.tanh())", "{t}.lerp_({x}, k)", "{t}[j] = {x}[0]", "{t}[:, j] = k",
    "ring[i] = {x}[j]", "ring[i : i + 4] = {x}", "ring[index] = k", "ring[i].add_({x}[1].tanh())",
    "{t}.index_add_(0, index[None] % 4, {x}[:1].tanh())",
]  # fmt: skip
EFFECTS = [
    "kept.append({x})", "kept.append({x}.sin())", "log.append({x}.tolist())", "array[j] += k",
    "log.append(array.tolist())", "backward({x} * {y})", "backward({x})", "optimizer.step()", "optimizer.zero_grad()",
    "optimizer.param_groups[0]['lr'] = k / 9", "hook({x}, k, log)", "log.append({x}.detach().numpy().tolist())",
]  # fmt: skip
# An exception, an index that is checked at its op, and one that only the program can check.
FAILURES = [
    "kept.append({x}.cos())\nwith fw.no_grad(): state.add_({y}), ring[i].zero_()\n"
    "backward(table * 2), optimizer.step()\nraise KeyError",
    "with fw.no_grad(): state.add_(1)\nring[fw.tensor([9])]",
    "kept.append({x} * 2)\nring[index + 9]\nwith fw.no_grad(): state.add_(1)\nreturn a, b",
]
CONDITIONS = ["flags[0]", "flags[1]", "{x}.sum() > 0.123"]
ARGUMENTS = ["new", "new", "leaf", "transposed", "state", "ring", "pinned", "kept", "same"]


class Mismatch(AssertionError):
    pass


class Call(NamedTuple):
    arguments: tuple[str, str]
    flags: tuple[bool, bool]
    grad: bool
    backward_outside: bool
    fail: bool
    k: float
    i: int
    j: int


def _block(head, body):
    return f"{head}:\n{textwrap.indent(body, '    ')}"


def generate(rng):
    """The source of a function, and its calls."""
    # Operands that a piece has met already differ only in their numbers, which makes for nearer misses than new ones.
    names, lines = ["pinned", "state", "a", "b", "v4"], [rng.choice(["v4 = a - b", "v4 = (a - b) * state.cos()"])]

    def filled(template):
        x, y = rng.choices(names, range(1, len(names) + 1), k=2)
        return template.format(x=x, y=y, t=rng.choice(["a", "b", "state", "state", "pinned"]))

    for _ in range(rng.randint(3, 9)):
        kind, condition = rng.random(), filled(rng.choice(CONDITIONS)) if rng.random() < 0.5 else None
        if kind < 0.55:
            template, name = rng.choice(VALUES), f"v{len(names)}"
            line = f"{name} = {filled(template)}"
            if condition:  # often the same op on other operands, which is the nearest miss
                other = filled(rng.choice([template, template, rng.choice(VALUES)]))
                line = _block(f"if {condition}", line) + "\n" + _block("else", f"{name} = {other}")
            names.append(name)
        elif kind < 0.95:
            line = f"with fw.no_grad(): {filled(rng.choice(WRITES))}" if kind < 0.75 else filled(rng.choice(EFFECTS))
            line = _block(f"if {condition}", line) if condition else line
        else:
            line = _block("if fail", filled(rng.choice(FAILURES)))
        lines.append(line)
    shown = [name for name in names[4:-1] if rng.random() < 0.7]  # the rest die, or are kept in other ways
    body = "\n".join([*lines, f"return {' - '.join([names[-1], *shown])}, {rng.choice(names)}"])
    pairs = [tuple(rng.choices(ARGUMENTS, k=2)) for _ in range(2)]  # few, so that paths are met again
    calls = [
        Call(
            rng.choice(pairs),
            (rng.random() < 0.5, rng.random() < 0.2),
            *[rng.random() < chance for chance in (0.85, 0.4, 0.3)],
            rng.choice([0.5, 1.0, 0.0, rng.random(), rng.random()]),
            rng.randrange(5),
            rng.randrange(3),
        )
        for _ in range(CALLS)
    ]
    return _block("def function(a, b, flags, fail, k, i, j, index)", body), calls


def _backward(fw, x):
    if x.requires_grad and fw.is_grad_enabled():
        x.sin().sum().backward(retain_graph=True)


def _hook(x, factor, log):
    if x.requires_grad:
        x.register_hook(lambda gradient: (log.append([factor]), gradient * factor)[1])


def _slope(fw, x):
    return fw.autograd.grad(x.sin().sum(), x, create_graph=True)[0] if x.requires_grad else x


def _is_leaf(x):
    with contextlib.suppress(RuntimeError):  # PyTorch cannot say it of a view under `no_grad` whose base has changed
        return x.is_leaf


class World:
    """All that a function can reach, and the function."""

    def __init__(self, source, fw):
        self.fw, self.rng = fw, np.random.default_rng(0)
        self.array, self.ring, self.state = self.rng.normal(size=(4, 3)), self.new(8, 3), self.new(4, 3)
        self.table, self.weight = self.new(8, 3).requires_grad_(), self.new(3, 3).requires_grad_()
        self.optimizer = fw.optim.SGD([self.table, self.weight], 0.1, momentum=0.5)
        self.pinned, self.generator = fw.from_numpy(self.array), fw.Generator()
        self.kept, self.log = [], []
        scope = vars(self) | {"F": fw.nn.functional, "hook": _hook}
        scope |= {"backward": functools.partial(_backward, fw), "slope": functools.partial(_slope, fw)}
        exec(source, scope)
        self.function = scope["function"]

    def new(self, *shape):
        return self.fw.tensor(self.rng.normal(size=shape))

    def argument(self, kind, start, other):
        if kind == "ring":
            return self.ring[start : start + 4]
        if kind == "kept" and self.kept:
            return self.kept[0].detach().clone()
        if kind == "same" and other is not None:
            return other
        if kind in ("state", "pinned"):
            return getattr(self, kind)
        return self.new(3, 4).T if kind == "transposed" else self.new(4, 3).requires_grad_(kind == "leaf")

    def call(self, function, call):
        """The tensors that the call was given or gave, and what it raised."""
        a = self.argument(call.arguments[0], call.j, None)
        b = self.argument(call.arguments[1], call.i, a)
        try:
            with self.fw.set_grad_enabled(call.grad):
                results = function(a, b, call.flags, call.fail, call.k, call.i, call.j, self.fw.tensor(call.i))
            if call.backward_outside:
                _backward(self.fw, results[0])
        except (KeyError, IndexError) as failure:
            return [a, b], isinstance(failure, KeyError)
        except RuntimeError:
            if self.fw is anfold:
                raise
            return [], REFUSED
        return [a, b, *results], 2


def _history(source, calls, function_for, fw):
    """Everything that can be seen after each call, and at the end all the results once more."""
    world, seen, results = World(source, fw), {}, []

    def note(label, tensors):
        for place, x in enumerate(tensors):
            seen[f"{label} {place}"] = [*x.detach().flatten().tolist(), x.requires_grad]
            if _is_leaf(x):
                seen[f"gradient of {label} {place}"] = [] if x.grad is None else x.grad.tolist()

    for number, call in enumerate(calls):
        tensors, seen[f"call {number}: ending"] = world.call(function_for(world.function, number), call)
        if seen[f"call {number}: ending"] == REFUSED:
            return seen
        results += tensors[2:]
        note(f"call {number}: argument or result", tensors)
        note(f"call {number}: state", [world.state, world.ring, world.pinned, world.table, world.weight])
    note("old result", results)
    note("kept", world.kept)
    return seen | {f"log {place}": entry for place, entry in enumerate(world.log)}


def _compare(got, wanted, tolerance, oracle):
    for key in [*wanted, *got]:
        ours, theirs = got.get(key), wanted.get(key)
        if ours != theirs and not (
            None not in (ours, theirs)
            and np.shape(ours) == np.shape(theirs)
            and np.allclose(ours, theirs, tolerance, tolerance, equal_nan=True)
        ):
            raise Mismatch(f"{key} is {ours}, and {oracle} gives {theirs}")


def check(source, calls, compiled, fw=anfold):
    """Raise `Mismatch` if `jit` disagrees with eager mode, or, when it really compiles, with a fresh `jit`."""
    wanted, current = _history(source, calls, lambda function, _: function, fw), []
    warm = anfold.jit(lambda *args: current[0](*args))

    def remembering(function, number):
        current[:] = [function]
        return warm

    def forgetting(function, number):
        return remembering(function, number) if number < len(calls) - FRESH_CALLS else anfold.jit(function)

    with contextlib.nullcontext() if compiled else interpreted():
        got = _history(source, calls, remembering, fw)
        _compare(got, wanted, 1e-8, "eager mode")
        if compiled:
            _compare(got, _history(source, calls, forgetting, fw), 0, "a fresh function")


def check_seed(seed, fw=anfold):
    check(*generate(random.Random(seed)), compiled=seed % COMPILED_EVERY == 0, fw=fw)


def main():
    parser = argparse.ArgumentParser(description="Compare many calls of random functions under jit and eagerly.")
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--start", type=int, default=0, help="the seed of the first")
    parser.add_argument("--library", choices=("anfold", "torch"), default="anfold", help="whose tensors they are")
    options, compiled, failed = parser.parse_args(), 0, 0
    for done, seed in enumerate(range(options.start, options.start + options.count), 1):
        compiled += seed % COMPILED_EVERY == 0
        try:
            check_seed(seed, importlib.import_module(options.library))
        except Exception:
            failed += 1
            print(f"\n## seed {seed}\n{generate(random.Random(seed))[0]}\n{traceback.format_exc(-4)}", flush=True)
        print(f"\r{done} programs, {compiled} compiled, {failed} failed", end="", file=sys.stderr, flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
