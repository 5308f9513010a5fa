"""What a jitted function remembers of its calls on PyTorch's tensors: a tree of the sequences that they have taken.

Each call of a tensor function is described by a *key*, which is a tuple of the function, the modes and the arguments.
A key holds all that the call depends on and no tensor, so the call can be translated from its key alone, at any time.
An argument stands in a key as one of these:

    a `Slot`                        a result of an earlier call on the path
    an `Input`                      a real tensor that the path has met before
    (Input, *kind)                  a real tensor that it meets for the first time
    FLOAT_NUMBER or INT_NUMBER      a Python number that only feeds arithmetic, and is an input of the program
    (float, 0.5), (bool, True)      a value that is equal to one of another type, and must not be taken for it
    (list, *members) and the like   a list, tuple or slice; the keywords come last, as (dict, name, value, ...)
    itself                          an int, a string, None, a dtype and so on
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from anfold._core.support.errors import Source
from anfold._pytorch.deferred import Slot

MOST_STEPS = 100_000  # which take about 125 MB with their programs; a function that has more forgets them


class Input:
    """The real tensor that a path met at this place in their order."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class _Inputs(dict[int, Input]):
    def __missing__(self, index: int) -> Input:
        return self.setdefault(index, Input(index))


INPUTS = _Inputs()
FLOAT_NUMBER, INT_NUMBER = object(), object()


class Kind(NamedTuple):
    """All that a translation may know of a real tensor."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    exposed: bool  # another library or process may use its memory at any time


class Modes(NamedTuple):
    """The state of PyTorch that a call reads. Its three fields follow the function in a key."""

    grad: bool
    dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]  # the dtype of products, on each type of device where it is on


class Fixed(NamedTuple):
    """A part of what a call gives that is the same every time, and is handed out as it is."""

    value: Any


class Step:
    """A call at one place in the tree, and what it was found to give."""

    __slots__ = (
        "acts", "all_slots", "checks", "children", "depth", "endings", "ends_run", "func", "inputs", "ints", "key",
        "likely", "matches", "method", "numbers", "only", "outcome", "outline", "parent", "place", "refusal", "slots",
        "source", "way", "writes",
    )  # fmt: skip

    def __init__(self, parent: Step | None = None, key: Any = None) -> None:
        self.parent, self.key = parent, key
        self.source: Source | None = None
        self.depth: int = parent.depth + 1 if parent else 0
        self.inputs = self.numbers = 0  # how many of each the path has, with those of this call
        self.place: Any = parent and parent.place  # the device of the path, which its first call decides
        self.acts = False  # whether it does more than give results
        self.ends_run = False  # whether the second run of a checkpoint ends with it
        self.way: Any = None  # the function that translates the call
        self.refusal: Callable[[], Exception] | None = None  # for a call that cannot be put off here
        self.outcome: Any = None  # what the call gives, with slots and inputs in the place of tensors
        self.slots: tuple[Slot, ...] = ()  # those that it adds
        self.only: Slot | None = None  # the outcome, if that is one new slot and the call needs no further care
        self.writes: tuple[int, ...] = ()  # the inputs that it writes to
        self.checks: tuple[Any, ...] = ()  # of indices that are inputs
        self.children: dict[Hashable, Step] = {}
        self.outline: Any = None  # its key without the ints, as `stencils.py` knows it
        self.ints: list[int] = []
        self.likely: Step | None = None  # the child that was taken last, which is compared before any is looked up
        self.matches: Any = None  # once it has repeated, the function from `matchers.py` that compares a call with it
        self.func: Any = None  # the key's function, from then on
        self.method: Any = None  # the same, if a match needs no further care and may skip the mode
        self.all_slots: list[Slot] | None = None  # of the whole path, where pieces have ended here
        self.endings: dict[Hashable, Any] | None = None  # by what was still needed, where pieces have ended here

    def slots_so_far(self) -> list[Slot]:
        if self.all_slots is None:
            self.all_slots = [slot for step in self.since(None) for slot in step.slots]
        return self.all_slots

    def root(self) -> Step:
        step = self
        while step.parent is not None:
            step = step.parent
        return step

    def since(self, earlier: Step | None) -> list[Step]:
        """The steps after `earlier`, or else after the root, up to this one."""
        steps, step = [], self
        while step is not earlier and step.parent is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]


class Paths:
    """A tree of one jitted function. It serves one call at a time, so threads that call at once get one each."""

    def __init__(self) -> None:
        self.piece: Any = None  # that is on its way through the tree
        self.root = Step()
        self.size = self.outlined = 0  # of the tree, and at most that of the outlines and stencils, in steps' worth
        self.lists: dict[Hashable, Any] = {}  # what `Piece._describe_many` has last seen at each place
        self.last_ends: list[Step] = []  # of the pieces of the last call

    def start(self) -> Step:
        if self.size + self.outlined > MOST_STEPS:
            self._forget()
        return self.root

    def _forget(self) -> None:
        """Start a new tree. The old one is taken apart, or its cycles would last until a full garbage collection."""
        steps, self.root = [self.root], Step()
        if self.outlined < MOST_STEPS // 2:
            self.root.outline = steps[0].outline
        else:
            self.outlined = 0
        self.size, self.lists, self.last_ends = 0, {}, []
        while steps:
            step = steps.pop()
            steps += step.children.values()
            step.children, step.likely, step.endings = {}, None, None
            for slot in step.slots:
                slot.tensor = None


def arguments_of(key: tuple[Any, ...], resolve: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments and keywords that a key describes. `resolve` gives each tensor and each varying number."""

    def decoded(item: Any) -> Any:
        kind = type(item)
        if kind is not tuple:
            return resolve(item) if kind is Slot or kind is Input or kind is object else item
        head = item[0]
        if type(head) is Input:
            return resolve(item)
        if head in (float, bool, complex):
            return head(item[1])
        members = [*map(decoded, item[1:])]
        if head is dict:
            return dict(zip(members[::2], members[1::2]))
        return slice(*members) if head is slice else head(members)

    args = [*map(decoded, key[4:])]
    return (args[:-1], args[-1]) if args and type(args[-1]) is dict else (args, {})


def mapped(value: Any, kinds: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Arguments or results, with each member of one of these classes changed."""
    if isinstance(value, kinds):
        return change(value)
    if type(value) is dict:
        return {name: mapped(member, kinds, change) for name, member in value.items()}
    if isinstance(value, tuple | list) and type(value) is not torch.Size:
        members = [mapped(member, kinds, change) for member in value]
        return value._make(members) if hasattr(value, "_make") else type(value)(members)
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), kinds, change))
    return value


def members_of(value: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """Those that `mapped` would change, in its order."""
    found = []
    for member in value.values() if type(value) is dict else value:
        if isinstance(member, kinds):
            found.append(member)
        elif isinstance(member, tuple | list | dict):
            found += members_of(member, kinds)
        elif type(member) is slice:
            found += members_of((member.start, member.stop, member.step), kinds)
    return found


def name_of(func: Any) -> str:
    if hasattr(func, "__objclass__") and func.__name__ in ("__get__", "__set__"):
        return f"torch.Tensor.{func.__self__.__name__}"
    return torch.overrides.resolve_name(func) or str(getattr(func, "__name__", func))
