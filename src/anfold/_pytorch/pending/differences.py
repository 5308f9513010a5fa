"""Says in words why a call has needed a new program, for `explain`."""

from __future__ import annotations

import itertools
from typing import Any

from anfold._pytorch.pending.paths import Step, arguments_of, name_of


def difference(end: Step, earlier: Step | None) -> str:
    """Where a path first leaves the one that the last call has taken at its place, in words."""
    pairs = itertools.zip_longest(end.since(None), earlier.since(None) if earlier else ())
    new, old = next((pair for pair in pairs if pair[0] is not pair[1]), (None, None))
    if new is None:
        kept = "other tensors were kept, or a setting of the compiler changed"
        return kept if old is None else f"the ops ended before {name_of(old.func)}, which the last call went on to"
    return f"{name_of(new.func)} {_change(new, old)}" + (f", at {new.source}" if new.source else "")


def _change(new: Step, old: Step | None) -> str:
    if old is None:
        return "came where the last call had nothing more to run"
    if new.func != old.func:
        return f"came in the place of {name_of(old.func)}"
    if new.modes != old.modes:
        return "ran in another grad mode, autocast or default dtype"
    for now, before in zip(_new_tensors(new), _new_tensors(old)):
        if now[1:3] != before[1:3]:
            return f"got a tensor of {now[1]}{list(now[2])} in the place of {before[1]}{list(before[2])}"
    return "had other arguments"


def _new_tensors(step: Step) -> list[tuple[Any, ...]]:
    found: list[Any] = []
    arguments_of(step.key, found.append)
    return [item for item in found if type(item) is tuple]
