"""Runs a program with the one line and without it, and cuts down one that differs."""

import contextlib
import functools

import numpy as np
import torch
from fuzz.interpreting import interpreted
from fuzz.one_line.soundness import failures_in_pytorch
from fuzz.one_line.world import Call, Program, history

import anfold
from anfold._core.tracing.worth import Worth
from anfold._pytorch.handlers import custom

TOLERANCE = 1e-7
COMPILED_EVERY = 20  # nearly every program has kernels of its own, so the other seeds use the reference interpreter
BACKEND_EVERY = 50  # Dynamo takes twenty times as long as all the rest


class Mismatch(AssertionError):
    pass


def _unchanged(function):
    return function


def _compiled_by(backend):
    torch.compiler.reset()
    return functools.partial(torch.compile, backend=backend)


ROUTES = {
    "step": lambda: (anfold.jit, _unchanged),
    "part": lambda: (_unchanged, anfold.jit),
    "backend": lambda: (_unchanged, _compiled_by("anfold")),
}


def _is_close(ours, theirs):
    if ours == theirs or not all(type(each) in (list, float) for each in (ours, theirs)):
        return ours == theirs
    return np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, TOLERANCE, TOLERANCE, equal_nan=True)


def _compare(got, wanted):
    (ours, our_failures), (theirs, their_failures) = got, wanted
    for key in [*theirs, *ours]:
        if not _is_close(ours.get(key, "missing"), theirs.get(key, "missing")):
            cause = (our_failures if ours.get(key) else their_failures)[-1] if key.endswith("error") else None
            raise Mismatch(
                f"{key} is {ours.get(key, 'missing')}, and PyTorch gives {theirs.get(key, 'missing')}"
            ) from cause


def check(program, route, compiled=True):
    """Raise `Mismatch` if the line changes anything. Unless `compiled`, graphs run on the reference interpreter."""
    custom._compiled_call._memory.worth = Worth()  # or earlier programs would decide whether it is compiled
    with contextlib.nullcontext() if compiled else interpreted():
        got = history(program, *ROUTES[route]())
    wanted = history(program, _unchanged, _unchanged)
    if route == "backend":  # Dynamo drops what a checkpoint's Python does, before any backend sees it
        got, wanted = [({k: x for k, x in seen.items() if "log of run" not in k}, rest) for seen, rest in (got, wanted)]
    try:
        _compare(got, wanted)
    except Mismatch:
        wrap = _compiled_by("eager") if route == "backend" else _unchanged  # what Dynamo changes is not up to us
        if not any(_agree(got, history(each, _unchanged, wrap)) for each in (program, _with_fresh_views(program))):
            raise


def _agree(got, wanted):
    with contextlib.suppress(Mismatch):
        _compare(got, wanted)
        return True
    return False


def _with_fresh_views(program):
    """The same program, which also asks before each line whether its variables are leaves.

    That should change nothing, but PyTorch has a bug: after a write to its base, a view keeps its old history until
    something asks for that. So `a = torch.ones(3, 4).T; a[0] = parameter; a.mul_(2)` raises that `a` is a leaf, and
    works with `a.is_leaf` before the last step. Anfold has always asked by then.
    """
    asking = "a.is_leaf, b.is_leaf, c.is_leaf, d.is_leaf"
    part, rest = ([x for line in (*lines, "") for x in (asking, line)] for lines in (program.part, program.rest))
    return program._replace(part=part, rest=rest)


def runs_for(seed):
    """The routes that a seed's program takes, each with whether it is compiled."""
    routes = ["step", "part", "backend"] if seed % BACKEND_EVERY == 1 else ["step", "part"]
    return [(route, seed % COMPILED_EVERY == 0) for route in routes]


def failure(program, route, compiled):
    try:
        check(program, route, compiled)
    except Exception as error:
        return error
    return None


def _smaller(program):
    """The programs that are one step simpler."""
    for field in ("calls", "rest", "part"):
        members = getattr(program, field)
        for place in reversed(range(len(members))):
            yield program._replace(**{field: members[:place] + members[place + 1 :]})
            if field != "calls" and "\n" in members[place]:
                inner = members[place].split("\n")[1].strip()
                yield program._replace(**{field: (*members[:place], inner, *members[place + 1 :])})
    for name, default in Call._field_defaults.items():
        yield program._replace(calls=tuple(call._replace(**{name: default}) for call in program.calls))
    yield program._replace(optimizer=Program().optimizer)


def shrunk(program, route, compiled):
    """A program that fails too, and from which nothing more can be taken."""
    while True:
        candidates = (each for each in _smaller(program) if each != program and _is_sound(each))
        smaller = next((each for each in candidates if failure(each, route, compiled)), None)
        if smaller is None:
            return program
        program = smaller


def _is_sound(program):
    is_whole = not any(line.endswith(":") for line in (*program.part, *program.rest))
    return is_whole and failures_in_pytorch(program) is not None


def as_python(program, route):
    """A statement that runs in the tests' folder, given `check`, `Program` and `Call`."""

    def shown(call):
        changed = [f"{name}={value!r}" for name, value in call._asdict().items() if value != Call._field_defaults[name]]
        return f"Call({', '.join(changed)})"

    fields = [repr([*program.part]), repr([*program.rest]), f"[{', '.join(map(shown, program.calls))}]"]
    fields += [repr(program.optimizer)] * (program.optimizer != Program().optimizer)
    return f"check(Program({', '.join(fields)}), {route!r})"
