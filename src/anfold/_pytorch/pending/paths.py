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
from anfold._pytorch.pending.deferred import Slot

MOST_STEPS = 100_000  # which take about 125 MB with their programs; a function that has more forgets them


class Input:
    """The real tensor that a path met at this place in their order."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class _Inputs(dict[int, Input]):
    def __missing__(self, index: int) -> Input:
        return self.setdefault(index, Input(index))


INPUTS, _NO_INPUTS = _Inputs(), frozenset[int]()
FLOAT_NUMBER, INT_NUMBER = object(), object()


class InputKind(NamedTuple):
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
        "all_slots", "checks", "children", "depth", "endings", "ends_run", "func", "has_effects", "inputs", "ints",
        "key", "likely", "matches", "method", "numbers", "outcome", "parent", "refusal", "skeleton", "slots",
        "sole_result", "source", "target", "translator", "writes",
    )  # fmt: skip

    def __init__(self, parent: Step | None = None, key: Any = None) -> None:
        # The call, and where it stands.
        self.parent, self.key = parent, key
        self.func: Any = key and key[0]
        self.source: Source | None = None  # the user's line
        self.depth: int = parent.depth + 1 if parent else 0
        self.inputs = self.numbers = 0  # how many of each the path has once this call is made
        self.target: Any = parent and parent.target  # the device of the path, which its first call decides

        # What its translation has found. A call that cannot be put off here has only a refusal.
        self.refusal: Callable[[], Exception] | None = None
        self.translator: Any = None  # the function that makes the call on twins
        self.outcome: Any = None  # what the call gives, with slots and inputs in the place of tensors
        self.slots: tuple[Slot, ...] = ()  # the results that it adds to the path
        self.sole_result: Slot | None = None  # the outcome, if that is one new slot and nothing below applies
        self.writes = _NO_INPUTS  # the numbers of the inputs that it writes to
        self.checks: tuple[Any, ...] = ()  # the ranges in which inputs that serve as indices must lie
        self.has_effects = False  # whether it does more than give results
        self.ends_run = False  # whether the second run of a checkpoint ends with it

        # How the next call is found, and how this one is recognised again.
        self.children: dict[Hashable, Step] = {}
        self.likely: Step | None = None  # the child that was taken last, which is tried before a key is built
        self.matches: Any = None  # a function from `matchers.py`, once the step has come a second time
        self.method: Any = None  # `func` again, if `methods.py` may match it without going through the mode
        self.skeleton: Any = None  # `stencils.py` splits the key into this and its ints
        self.ints: list[int] = []

        # These are filled in once a piece has ended here.
        self.all_slots: list[Slot] | None = None
        self.endings: dict[Hashable, Any] | None = None  # by the slots that were still needed, and the settings

    @property
    def modes(self) -> Modes:
        return Modes(*self.key[1:4])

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
        self.piece: Any = None  # the piece that is on its way through the tree
        self.root = Step()
        self.last_ends: list[Step] = []  # the steps at which the pieces of the last call ended
        # Memory is estimated in steps. Skeletons and stencils are counted apart, since they can outlive the tree.
        self.size = self.skeletons_size = 0

    def start(self) -> Step:
        if self.size + self.skeletons_size > MOST_STEPS:
            self._forget()
        return self.root

    def _forget(self) -> None:
        """Start a new tree. The old one is taken apart, or its cycles would last until a full garbage collection."""
        steps, self.root = [self.root], Step()
        if self.skeletons_size < MOST_STEPS // 2:
            self.root.skeleton = steps[0].skeleton
        else:
            self.skeletons_size = 0
        self.size, self.last_ends = 0, []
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


def name_in(item: Any) -> Any:
    """The `Slot` or the `Input` in what stands for a tensor in a key."""
    return item[0] if type(item) is tuple else item


def name_of(func: Any) -> str:
    if hasattr(func, "__objclass__") and func.__name__ in ("__get__", "__set__"):
        return f"torch.Tensor.{func.__self__.__name__}"
    return torch.overrides.resolve_name(func) or str(getattr(func, "__name__", func))
