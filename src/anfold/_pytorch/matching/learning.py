"""Adds a call that is new at its place to the tree, and finds out how to translate it."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import user_line
from anfold._pytorch import private
from anfold._pytorch.arguments import members_of
from anfold._pytorch.devices import HOST, Target, target_for
from anfold._pytorch.pending.deferred import Slot
from anfold._pytorch.pending.paths import Input, Step, arguments_of, name_in
from anfold._pytorch.pending.piece import Piece
from anfold._pytorch.refusals import DRAWS, NEEDS_VALUES, RefusedError, StaleError
from anfold._pytorch.running.pieces import translation_of
from anfold._pytorch.running.stencils import Fitting, place_in_skeleton
from anfold._pytorch.translating.computing import with_ours
from anfold._pytorch.translating.foreign import in_pytorch
from anfold._pytorch.translating.functions import OURS, READING
from anfold._pytorch.translating.translation import SyntheticCall

_WRITING = re.compile("[a-z].*_|__i.*|__set.*")  # the names of the functions that work in place
_FOR_ALL_SIZES = (DRAWS, NEEDS_VALUES)


def learn(piece: Piece, key: tuple[Any, ...]) -> Step:
    """Add the step for a new key. It is filled in from a stencil if one fits, and is translated otherwise."""
    parent, journal = piece.step, piece.session.journal
    step = Step(parent, key)
    step.inputs, step.numbers = len(piece.inputs), len(piece.numbers)
    skeleton = place_in_skeleton(step, parent)
    piece.fitting = piece.fitting or Fitting()
    if skeleton.refusal is not None:
        step.refusal = skeleton.refusal
    elif piece.translation is None and piece.fitting.fill_in(step):
        step.source = skeleton.source
        journal.fitted += 1
    else:
        piece.paths.skeletons_size += skeleton.source is None
        step.source = skeleton.source = skeleton.source or user_line()
        try:
            with collector_paused(), private.without_hooks():
                _translate(piece, step)
        except (RefusedError, StaleError) as refusal:
            step.refusal = functools.partial(type(refusal), str(refusal), *vars(refusal).values())
            if str(refusal) in _FOR_ALL_SIZES and step.func in OURS:
                skeleton.refusal = step.refusal
    piece.paths.size += 1
    parent.children[key] = step
    return step


def _translate(piece: Piece, step: Step) -> None:
    func = step.func
    if func in READING:
        raise RefusedError
    target = _target_of(piece, step)
    if step.target not in (None, target):
        reason = f"the work moves to {target.theirs}"
        raise StaleError(reason) if target.queues else RefusedError(reason, harmless=_only_reads(step))
    step.target, translation = target, translation_of(piece, target)
    piece.session.journal.translated += 1
    try:
        translation.translate(step, func.translator if type(func) is SyntheticCall else with_ours)
    except RefusedError as refusal:
        if type(func) is SyntheticCall or refusal.harmless or translation.written:
            raise
        try:
            translation.translate(step, in_pytorch)
        except RefusedError as second:
            raise (refusal if str(refusal) else second) from None
    finally:
        is_spoiled = (
            translation.written or type(func) is SyntheticCall
        )  # a call that is refused may have done half its work
        piece.translation = translation if step.translator or not is_spoiled else None


def _only_reads(step: Step) -> bool:
    """Whether a call is known to write to none of its operands."""
    func, (_, kwargs) = step.func, arguments_of(step.key, lambda item: None)
    is_known = func in OURS or func in (torch.Tensor.cuda, torch.Tensor.pin_memory)
    return is_known and not _WRITING.fullmatch(func.__name__) and kwargs.keys().isdisjoint(("out", "inplace"))


def _target_of(piece: Piece, step: Step) -> Target:
    """The device that a call works on."""

    def tensor_for(item: Any) -> Any:
        name = name_in(item)
        return piece.inputs[name.index] if type(name) is Input else name

    args, kwargs = arguments_of(step.key, tensor_for)
    operands = members_of((args, kwargs), (Slot, torch.Tensor))
    if not operands:
        if type(step.func) is SyntheticCall and step.target is not None:
            return step.target  # type: ignore[no-any-return]
        return target_for(torch.device(kwargs.get("device") or HOST))
    if type(step.func) is not SyntheticCall and all(_is_counter(piece, each) for each in operands):
        raise RefusedError
    return target_for(next((each.device for each in operands if each.device != HOST), HOST))


def _is_counter(piece: Piece, operand: Any) -> bool:
    """Whether an operand looks like an optimiser's count. Those are read after each change, so they stay real."""
    if type(operand) is not torch.Tensor or operand.ndim or operand.requires_grad or not operand.is_cpu:
        return False
    name = piece.known.get(id(operand))
    return operand.is_floating_point() and name is not None and name.index >= piece.step.inputs
