"""Makes a known order of calls with new sizes cheap.

A path's *skeleton* is its keys without their ints. Once a skeleton has come with several sizes, it is translated with
the ints that changed as `Varying` ones (see `support/recipes.py`). That leaves a *stencil*: for each call, the
arithmetic that gives the sizes of its results and every question that the translation has asked; and for the end, a
blueprint. A later path whose ints give the same answers gets its steps and its ending from the stencil.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anfold._core.support.errors import Source
from anfold._core.support.recipes import Stage, recording
from anfold._pytorch.arguments import mapped, members_of
from anfold._pytorch.pending.deferred import Slot
from anfold._pytorch.pending.paths import Fixed, Step
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.running.endings import Blueprint, Ending
from anfold._pytorch.translating.foreign import in_pytorch
from anfold._pytorch.translating.tracer import Resizing
from anfold._pytorch.translating.translation import Translation

PLAIN_RUNS = 2  # translations of a skeleton before its first stencil, which waits for a sign that more sizes will come
SPARE_STENCILS = 6  # a skeleton may have this many more stencils than the times that one has served
MOST_STENCILS = 32  # are tried at one call

_Size = torch.Size


class Skeleton:
    """A place in the tree of skeletons."""

    __slots__ = ("children", "ends", "refusal", "source", "stencils")

    def __init__(self) -> None:
        self.children: dict[Hashable, Skeleton] = {}
        self.stencils: list[Stencil] = []  # the stencils whose paths lead through here, the newest first
        self.ends: dict[Hashable, _Seen] | None = None  # by the numbers of the slots that were needed
        self.source: Source | None = None  # the user's line
        self.refusal: Any = None  # the refusal of a step here, if it holds for all sizes


def place_in_skeleton(step: Step, parent: Step) -> Skeleton:
    """Give a new step its skeleton and its ints."""
    flat: list[Any] = []
    step.ints = []
    _split(step.key, flat, step.ints)
    above: Skeleton = parent.skeleton or Skeleton()
    parent.skeleton, whole = above, tuple(flat)
    skeleton = step.skeleton = above.children.get(whole) or above.children.setdefault(whole, Skeleton())
    return skeleton


def _split(items: Iterable[Any], flat: list[Any], ints: list[int]) -> None:
    """Separate the ints of a key from all the rest of it, which goes into `flat`."""
    for item in items:
        kind = type(item)
        if kind is int:
            flat.append(int)
            ints.append(item)
        elif kind is _Size:
            flat += _Size, len(item)
            ints += item
        elif kind is tuple:
            flat.append(~len(item))
            _split(item, flat, ints)
        else:
            flat.append(item.number if kind is Slot else item)


def _with_ints(items: Iterable[Any], ints: Iterator[Any]) -> tuple[Any, ...]:
    """Put other ints into a key. A `torch.Size` becomes a tuple, since it would ask a varying int for its value."""
    return tuple(
        [
            next(ints)
            if type(x) is int
            else _with_ints(x, ints)
            if type(x) in (tuple, _Size)
            else tuple
            if x is _Size
            else x
            for x in items
        ]
    )


class _Seen:
    """The paths of one skeleton that have ended with the same slots needed."""

    def __init__(self, ints: list[int]) -> None:
        self.first, self.changed = ints, set[int]()  # the places at which later ones differed from the first
        self.plain_runs, self.credit = 0, SPARE_STENCILS


class _StencilStep(NamedTuple):
    """One call of a stencil."""

    model: Step  # the step that it was recorded from
    binds: Sequence[tuple[int, int]]  # the places among its ints at which an input of the recipe first stands
    stage: Stage  # gives all its ints, the shape and strides of each new slot, and its checks


class Stencil:
    """A translation that was recorded with varying ints, and so serves other sizes too."""

    def __init__(self, end: Step, wanted: Sequence[Slot], seen: _Seen) -> None:
        steps = end.since(None)
        if any(step.translator is in_pytorch for step in steps):  # such a node holds its sizes in a function
            raise RefusedError
        ints = [each for step in steps for each in step.ints]
        inputs = {value: number for number, value in enumerate(dict.fromkeys(ints[at] for at in sorted(seen.changed)))}
        translation, unbound, start = Translation(end.root(), end.target), set(inputs), 0
        self.seen, self.skeleton, self.calls = seen, end.skeleton, list[_StencilStep]()
        with recording([*inputs]) as recorder:
            for step in steps:
                given, binds = list[Any](step.ints), []
                for place, value in enumerate(step.ints):
                    if start + place in seen.changed:
                        given[place] = recorder.inputs[inputs[value]]
                        binds += [(place, inputs[value])] * (value in unbound)
                        unbound.discard(value)
                start += len(given)
                translation.translate(step, step.translator, _with_ints(step.key, iter(given)))
                if members_of([translation.given_back], Fixed) != members_of([step.outcome], Fixed):
                    raise RefusedError  # the comparison also becomes a question of the recipe
                forms = tuple([translation.described(translation.twins[slot])[1][:2] for slot in step.slots])
                self.calls.append(
                    _StencilStep(step, binds, recorder.finish_stage((tuple(given), forms, tuple(translation.checks))))
                )
            self.blueprint = blueprint = Blueprint(translation, wanted)
            parts = [
                *blueprint.forms_and_types(),
                *[part for each in blueprint.traced_graphs() for part in each.parts()],
            ]
            self._parts = tuple(dict.fromkeys(parts))
            self._last, self.slots = recorder.finish_stage(self._parts), recorder.slots
        self.wanted = tuple([slot.number for slot in wanted])

    def sizes(self, slots: list[Any]) -> Resizing | None:
        """The sizes for the blueprint, once all the calls have been followed. None if they do not fit."""
        parts = self._last.follow(slots)
        return None if parts is None else Resizing(zip(self._parts, parts))


class Fitting:
    """The stencils that one piece has tried, each with how far it has been followed. None if it does not fit."""

    def __init__(self) -> None:
        self._tried: dict[Stencil, tuple[int, list[Any]] | None] = {}

    def _follow(self, stencil: Stencil, end: Step) -> Any:
        """What the stencil gives for the call of `end`, if it fits the whole path."""
        state = self._tried.get(stencil, ())
        if state is None:
            return None
        depth, slots = state or (0, stencil.slots.copy())
        self._tried[stencil], found = None, None
        for step in [end] if depth == end.depth - 1 else end.since(None)[min(depth, end.depth - 1) :]:
            _, binds, stage = stencil.calls[step.depth - 1]
            ints = step.ints
            for place, number in binds:
                slots[number] = ints[place]
            found = stage.follow(slots)
            if found is None or [*found[0]] != ints:
                return None
        self._tried[stencil] = end.depth, slots
        return found

    def fill_in(self, step: Step) -> bool:
        """Give a new step all that a translation would, if a stencil fits it."""
        for stencil in step.skeleton.stencils:
            if found := self._follow(stencil, step):
                model, (_, forms, step.checks) = stencil.calls[step.depth - 1].model, found
                step.translator, step.target, step.writes, step.has_effects = (
                    model.translator,
                    model.target,
                    model.writes,
                    model.has_effects,
                )
                step.slots, step.ends_run = tuple(map(_resized, model.slots, forms)), model.ends_run
                if model.sole_result is not None:
                    step.sole_result = step.outcome = step.slots[0]
                elif model.outcome is not None:
                    step.outcome = _outcome_like(model, step)
                return True
        return False

    def ending(self, end: Step, wanted: Sequence[Slot]) -> tuple[Ending, Blueprint] | None:
        numbers = tuple([slot.number for slot in wanted])
        for stencil in end.skeleton.stencils:
            if stencil.skeleton is end.skeleton and stencil.wanted == numbers and self._follow(stencil, end):
                sizes = stencil.sizes(self._tried[stencil][1])  # type: ignore[index]
                if sizes is not None:
                    stencil.seen.credit += 1
                    exact = functools.cache(functools.partial(translated, end, wanted))
                    return Ending(stencil.blueprint, end, sizes, exact), stencil.blueprint
        return None


def _outcome_like(model: Step, step: Step) -> Any:
    """What `step` gives, which is what `model` has given with this path's slots in the place of its own."""
    slots = {slot.number: slot for slot in (*members_of(step.key, Slot), *step.slots)}

    def like(part: Slot | Fixed) -> Any:
        return part if isinstance(part, Fixed) else slots.get(part.number) or step.slots_so_far()[part.number]

    return mapped(model.outcome, (Slot, Fixed), like)


def _resized(slot: Slot, form: tuple[tuple[int, ...], tuple[int, ...]]) -> Slot:
    """A slot like this one with another shape and strides. If they are the same, the slot serves both paths."""
    shape, strides = form
    if shape == slot.shape and strides == slot.strides:
        return slot
    return Slot(slot.number, _Size(shape), strides, slot.dtype, slot.device)


def translated(end: Step, wanted: Sequence[Slot]) -> Blueprint:
    translation = Translation(end.root(), end.target)
    translation.catch_up(end)
    return Blueprint(translation, wanted)


def note_translation(end: Step, wanted: Sequence[Slot], blueprint: Blueprint) -> int:
    """Count a path that has had to be translated, and perhaps make a stencil of it. Gives the size of what is kept."""
    steps, skeleton = end.since(None), end.skeleton
    ints, skeleton.ends = [each for step in steps for each in step.ints], skeleton.ends or {}
    seen = skeleton.ends.setdefault(tuple([slot.number for slot in wanted]), _Seen(ints))
    seen.changed.update(place for place, (first, now) in enumerate(zip(seen.first, ints)) if first != now)
    if seen.plain_runs < PLAIN_RUNS or not seen.changed or seen.credit <= 0:
        seen.plain_runs += 1
        return 0
    seen.credit -= 1
    try:
        stencil, fitting = Stencil(end, wanted, seen), Fitting()
        sizes = fitting._follow(stencil, end) and stencil.sizes(fitting._tried[stencil][1])  # type: ignore[index]
        is_sound = sizes is not None and stencil.blueprint.printed(sizes) == blueprint.printed(Resizing())
    except (RefusedError, TypeError, ValueError, AssertionError):  # from code that takes only plain numbers
        is_sound = False
    if not is_sound:
        seen.credit = 0
        return 0
    for step in steps:
        step.skeleton.stencils = [stencil, *step.skeleton.stencils][:MOST_STENCILS]
    return len(steps) + len(blueprint.traced.graph.nodes)
