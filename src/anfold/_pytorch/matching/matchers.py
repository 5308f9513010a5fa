"""Writes a small function for each step that repeats, which says whether a call is that step again.

That is quicker than building a key only to compare it. For `x.view(2, -1)` the function comes to this:

    a0, a1, a2 = args
    if a0 is not c0.tensor or a0 is None: return False
    if a1 is not c1 and (type(a1) is not c2 or a1 != c1): return False
    ...

What it compares with are the defaults of its parameters, so all calls of one form share their code. A false answer
proves nothing: the caller then builds the key after all.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.paths import FLOAT_NUMBER, INT_NUMBER, Input, Step
from anfold._pytorch.pending.piece import GREATEST_EXACT, LITERAL
from anfold._pytorch.translating.functions import REARRANGING

MOST_MEMBERS = 6  # of a list whose members are compared one by one

_NAMES = vars(private.modes) | {"has_grad": torch.is_grad_enabled, "default_dtype": torch.get_default_dtype}


def add_matcher(step: Step, args: Sequence[Any], kwargs: dict[str, Any] | None, literal: frozenset[Any]) -> None:
    """Give a step its generated comparison. `args` and `kwargs` are those of a call that has the step's key."""
    writer, (func, grad, dtype, autocast, *items) = _Writer(), step.key
    writer.fail_if(f"has_grad() is not {writer.constant(grad)}")
    if func in REARRANGING:  # autocast, the default dtype and hooks on saved tensors mean nothing to it
        writer.fail_if(private.IS_NOT_PLAIN_FOR_VIEWS)
    else:
        writer.fail_if(f"default_dtype() is not {writer.constant(dtype)}")
        writer.fail_if(f"plain_autocast() != {writer.constant(autocast)}" if autocast else private.IS_NOT_PLAIN)
    writer.fail_if(f"not kwargs or tuple(kwargs) != {writer.constant(tuple(kwargs))}" if kwargs else "kwargs")
    writer.fail_if(f"len(args) != {len(args)}")
    writer.members("args", args, items, literal)
    if kwargs:
        writer.members("kwargs.values()", [*kwargs.values()], items[-1][2::2], literal)
    step.matches = writer.finish()
    needs_care = writer.calls_pytorch or step.refusal or step.checks or step.writes or step.ends_run or step.depth == 1
    if type(step.outcome) is Slot and not needs_care:
        step.method = func


class _Writer:
    def __init__(self) -> None:
        self.calls_pytorch = False  # on a real tensor, which the jitted call's mode must not see
        self._lines: list[str] = []
        self._constants: list[Any] = []
        self._numbers: list[str] = []  # the variables that have yet to be added to the piece's numbers
        self._variables = (f"a{number}" for number in itertools.count())

    def constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def fail_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return False")

    def members(self, source: str, values: Sequence[Any], items: Sequence[Any], literal: frozenset[Any]) -> None:
        names = [*itertools.islice(self._variables, len(values))]
        if names:
            self._lines.append(f"{', '.join(names)}, = {source}")
        for name, value, item in zip(names, values, items):
            self._compare(name, value, item, literal)

    def _compare(self, name: str, value: Any, item: Any, literal: frozenset[Any]) -> None:
        """Add the lines that test the variable `name`, whose present `value` stands in the key as `item`.

        This must accept nothing for which `Piece.describe` would give another item.
        """
        kind, constant = type(value), self.constant
        if kind is Deferred:
            self.fail_if(f"{name} is not {constant(item)}.tensor or {name} is None")
        elif item is FLOAT_NUMBER or item is INT_NUMBER:
            if kind not in (int, float):
                return self._describe(name, item, literal)
            self.fail_if(f"type({name}) is not {kind.__name__}" + (kind is int) * f" or abs({name}) > {GREATEST_EXACT}")
            self._numbers.append(name)
        elif kind in LITERAL or kind in (bool, float):
            same = constant(value)
            differs = f"{name} != {same}" if kind is not float or value else f"repr({name}) != {constant(repr(value))}"
            self.fail_if(f"{name} is not {same} and (type({name}) is not {constant(kind)} or {differs})")
        elif kind in (tuple, list, torch.Size) and len(value) <= MOST_MEMBERS:
            self.fail_if(f"type({name}) is not {constant(kind)} or len({name}) != {len(value)}")
            self.members(name, value, item[1:], literal)
        elif kind is slice:
            self.fail_if(f"type({name}) is not slice")
            parts = value.start, value.stop, value.step
            self.members(f"{name}.start, {name}.stop, {name}.step", parts, item[1:], LITERAL)
        elif kind in PLAIN and type(item) is Input:
            self.fail_if(f"piece.known.get(id({name})) is not {constant(item)}")
        elif kind in PLAIN and not item[-1]:
            self.calls_pytorch = True
            self.fail_if(f"not piece.admit_like({name}, {constant(private.guard_for(value))})")
        else:
            self._describe(name, item, literal)

    def _describe(self, name: str, item: Any, literal: frozenset[Any]) -> None:
        self._add_numbers()
        self.calls_pytorch = True
        self.fail_if(f"piece.describe({name}, {self.constant(literal)}) != {self.constant(item)}")

    def _add_numbers(self) -> None:
        self._lines += [f"piece.numbers.append({name})" for name in self._numbers]
        self._numbers = []

    def finish(self) -> Callable[..., bool]:
        self._add_numbers()
        code = _compiled((*self._lines, "return True"), len(self._constants))
        return types.FunctionType(code, _NAMES, None, tuple(self._constants))


@functools.lru_cache(maxsize=4096)
def _compiled(lines: tuple[str, ...], constants: int) -> types.CodeType:
    parameters = ", ".join(["piece", "args", "kwargs", *[f"c{number}" for number in range(constants)]])
    module = compile("\n    ".join([f"def matches({parameters}):", *lines]), __file__, "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))
