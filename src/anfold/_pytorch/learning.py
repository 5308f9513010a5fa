"""Adds a call that is new at its place to the tree, and finds out how to translate it."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any

import torch

from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import user_line
from anfold._pytorch import private
from anfold._pytorch.computing import with_ours
from anfold._pytorch.deferred import RefusedError, Slot
from anfold._pytorch.devices import HOST, TorchDevice, device_for
from anfold._pytorch.foreign import in_pytorch
from anfold._pytorch.functions import OURS, READING
from anfold._pytorch.paths import Input, Step, arguments_of, members_of, name_of
from anfold._pytorch.piece import Piece, StaleError
from anfold._pytorch.stencils import Fitting, place_in_outline
from anfold._pytorch.tracer import DRAWS, NEEDS_VALUES
from anfold._pytorch.translation import Own, Translation

_WRITING = re.compile("[a-z].*_|__i.*|__set.*")  # the names of the functions that work in place
_FOR_ALL_SIZES = (DRAWS, NEEDS_VALUES)


def translation_of(piece: Piece, place: TorchDevice) -> Translation:
    """The translation of a piece's path so far. The calls that were matched are only translated now."""
    step = piece.step
    translation: Translation | None = piece.translation
    if translation is None or translation.step.depth > step.depth or step.parent is None:
        translation = Translation(step.root(), place)
    piece.translation = None  # it is of no use if what follows is interrupted
    piece.session.journal.translated += step.depth - translation.step.depth
    translation.catch_up(step)
    return translation


def learn(piece: Piece, key: tuple[Any, ...]) -> Step:
    """Add the step for a new key. It is filled in from a stencil if one fits, and is translated otherwise."""
    parent, journal = piece.step, piece.session.journal
    step = Step(parent, key)
    step.inputs, step.numbers = len(piece.inputs), len(piece.numbers)
    outline = place_in_outline(step, parent)
    piece.fitting = piece.fitting or Fitting()
    if outline.refusal is not None:
        step.refusal = outline.refusal
    elif piece.translation is None and piece.fitting.fill_in(step):
        step.source = outline.source
        journal.fitted += 1
    else:
        piece.paths.outlined += outline.source is None
        step.source = outline.source = outline.source or user_line()
        try:
            with collector_paused(), private.without_hooks():
                _translate(piece, step)
        except (RefusedError, StaleError) as refusal:
            step.refusal = functools.partial(type(refusal), str(refusal), *vars(refusal).values())
            if str(refusal) in _FOR_ALL_SIZES and step.key[0] in OURS:
                outline.refusal = step.refusal
    piece.paths.size += 1
    parent.children[key] = step
    return step


def _translate(piece: Piece, step: Step) -> None:
    func = step.key[0]
    if func in READING:
        raise RefusedError
    place = _place_for(piece, step)
    if step.place not in (None, place):
        reason = f"the work moves to {place.theirs}"
        raise StaleError(reason) if place.queues else RefusedError(reason, harmless=_only_reads(step))
    step.place, translation = place, translation_of(piece, place)
    piece.session.journal.translated += 1
    try:
        translation.translate(step, func.way if type(func) is Own else with_ours)
    except RefusedError as refusal:
        if type(func) is Own or refusal.harmless or translation.written:
            raise
        try:
            translation.translate(step, in_pytorch)
        except RefusedError as second:
            raise (refusal if str(refusal) else second) from None
    finally:
        is_spoiled = translation.written or type(func) is Own  # a call that is refused may have done half its work
        piece.translation = translation if step.way or not is_spoiled else None


def _only_reads(step: Step) -> bool:
    """Whether a call is known to write to none of its operands."""
    func, (_, kwargs) = step.key[0], arguments_of(step.key, lambda item: None)
    is_known = func in OURS or func in (torch.Tensor.cuda, torch.Tensor.pin_memory)
    return is_known and not _WRITING.fullmatch(func.__name__) and kwargs.keys().isdisjoint(("out", "inplace"))


def _place_for(piece: Piece, step: Step) -> TorchDevice:
    """The device that a call works on."""

    def tensor_for(item: Any) -> Any:
        name = item[0] if type(item) is tuple else item
        return piece.inputs[name.index] if type(name) is Input else name

    args, kwargs = arguments_of(step.key, tensor_for)
    operands = members_of((args, kwargs), (Slot, torch.Tensor))
    if not operands:
        if type(step.key[0]) is Own and step.place is not None:
            return step.place  # type: ignore[no-any-return]
        return device_for(torch.device(kwargs.get("device") or HOST))
    if type(step.key[0]) is not Own and all(_is_counter(piece, each) for each in operands):
        raise RefusedError
    return device_for(next((each.device for each in operands if each.device != HOST), HOST))


def _is_counter(piece: Piece, operand: Any) -> bool:
    """Whether an operand looks like an optimiser's count. Those are read after each change, so they stay real."""
    if type(operand) is not torch.Tensor or operand.ndim or operand.requires_grad or not operand.is_cpu:
        return False
    name = piece.known.get(id(operand))
    return operand.is_floating_point() and name is not None and name.index >= piece.step.inputs


def difference(end: Step, earlier: Step | None) -> str:
    """Where a path first leaves the one that the last call has taken at its place, in words."""
    pairs = itertools.zip_longest(end.since(None), earlier.since(None) if earlier else ())
    new, old = next((pair for pair in pairs if pair[0] is not pair[1]), (None, None))
    if new is None:
        kept = "other tensors were kept, or a setting of the compiler changed"
        return kept if old is None else f"the ops ended before {name_of(old.key[0])}, which the last call went on to"
    return f"{name_of(new.key[0])} {_change(new, old)}" + (f", at {new.source}" if new.source else "")


def _change(new: Step, old: Step | None) -> str:
    if old is None:
        return "came where the last call had nothing more to run"
    if new.key[0] != old.key[0]:
        return f"came in the place of {name_of(old.key[0])}"
    if new.key[1:4] != old.key[1:4]:
        return "ran in another grad mode, autocast or default dtype"
    for now, before in zip(_new_tensors(new), _new_tensors(old)):
        if now[1:3] != before[1:3]:
            return f"got a tensor of {now[1]}{list(now[2])} in the place of {before[1]}{list(before[2])}"
    return "had other arguments"


def _new_tensors(step: Step) -> list[tuple[Any, ...]]:
    found: list[Any] = []
    arguments_of(step.key, found.append)
    return [item for item in found if type(item) is tuple]
