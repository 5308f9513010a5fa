"""Runs a piece, and leaves PyTorch with all that it would have had without `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import error
from anfold._core.support.settings import settings
from anfold._pytorch import private
from anfold._pytorch.deferred import Deferred, Slot
from anfold._pytorch.endings import Ending, Results
from anfold._pytorch.learning import difference, translation_of
from anfold._pytorch.piece import Piece
from anfold._pytorch.tracer import CallSource
from anfold._pytorch.translation import IndexCheck, Translation

_LISTED = 64  # up to this many indices, Python finds the extremes sooner than PyTorch does


def indices_are_valid(inputs: Sequence[torch.Tensor], checks: Sequence[IndexCheck]) -> bool:
    for number, low, high, ignored in checks:
        index = inputs[number]
        if index.ndim == 1 and len(values := index.tolist() if index.numel() <= _LISTED else ()):
            least, most = min(values), max(values)
        else:
            least, most = (each.item() for each in index.aminmax())
        if not low <= least <= most < high and (
            ignored is None or not (((index >= low) & (index < high)) | (index == ignored)).all()
        ):
            return False
    return True


def run_piece(piece: Piece) -> None:
    """The caller has switched PyTorch's function hooks off."""
    try:
        alive = piece.take_kept()
        with private.in_plain_modes():
            try:
                _run(piece, _ending_for(piece, alive), alive)
            except Exception as failure:
                _run_what_is_left(piece, alive, failure)
                raise
    finally:
        journal = piece.session.journal
        journal.pieces, journal.calls = journal.pieces + 1, journal.calls + piece.step.depth
        piece.session.ends.append(piece.step)
        piece.close()


def _ending_for(piece: Piece, alive: dict[Slot, Deferred]) -> Ending:
    step, journal = piece.step, piece.session.journal
    wanted = (*alive, *[slot for _, slot in piece.grads.values()])
    key = (wanted, settings.snapshot(), step.place.switches())
    ending: Ending | None = step.endings and step.endings.get(key)  # type: ignore[assignment]
    if ending and not journal.checks:
        return ending
    with collector_paused():
        fresh = Ending(translation_of(piece, step.place), [*dict.fromkeys(wanted)], journal.checks)
    if ending:
        if ending.printed != fresh.printed:
            raise error(RuntimeError, "jit", "the check has failed: a call matched a path whose graph is another")
        return ending
    step.endings = {**(step.endings or {}), key: fresh}
    paths = piece.session.paths
    paths.size += fresh.size
    if fresh.program is not None:
        journal.built, journal.novel = True, paths.is_novel(step) or journal.novel
        if paths.last_ends and journal.departure is None:
            earlier = paths.last_ends[journal.pieces :]
            journal.departure = difference(step, earlier[0] if earlier else None)
    return fresh


def _run(piece: Piece, ending: Ending, alive: dict[Slot, Deferred], until: float = float("inf")) -> None:
    """Only the calls before the depth `until` have an effect."""
    session, gradients = piece.session, [(tensor, tensor._gradient) for tensor in alive.values()]
    results = ending.run(piece, alive, _spares_for(piece))
    ending.hand_back(results)
    for depth, counters in piece.counters:
        if depth < until:
            private.advance(counters)
    _set_gradients(piece, results, gradients)
    if ending.program is not None:
        session.journal.programs.append(ending.program)
        session.journal.inside += ending.foreign


def _set_gradients(piece: Piece, results: Results, others: Sequence[tuple[torch.Tensor, Any]]) -> None:
    tensors = results.tensors
    for owner, slot in piece.grads.values():
        owner.grad = tensors[slot]
    for owner, gradient in others:
        if gradient is not None and type(gradient) is not Deferred and type(owner) is not Deferred:
            owner.grad = gradient


def _spares_for(piece: Piece) -> dict[Slot, torch.Tensor]:
    """A new gradient moves into the tensor of the old one, unless anything else holds that.

    Fresh memory would cost a fault for each of its pages, and on a GPU a new address for the recorded graph.
    """
    spares, found = piece.session.spares, {}
    for number, (_, slot) in piece.grads.items() if spares else ():
        held = spares.pop(number, None)
        if held and private.is_reusable(held, slot):
            found[slot] = held[0]
    return found


def _run_what_is_left(piece: Piece, alive: dict[Slot, Deferred], failure: Exception) -> None:
    """After a check has failed in a program, which has then written nothing.

    PyTorch would have stopped at that call. So the writes before it are made, and none after it. A tensor gets its
    value unless it depends on that call.
    """
    failed: list[int] = []
    while type(source := getattr(failure, "source", None)) is CallSource and source.depth not in failed:
        if piece.step.place.queues:  # it is the failure of an earlier program, which only shows now
            return
        failed.append(source.depth)
        piece.undo_changes(min(failed))
        translation = Translation(piece.step.root(), piece.step.place)
        translation.skip_failed(piece.step, failed)
        alive = {slot: tensor for slot, tensor in alive.items() if slot in translation.twins}
        ending = Ending(translation, [*dict.fromkeys([*alive, *[slot for _, slot in piece.grads.values()]])], False)
        try:
            return _run(piece, ending, alive, min(failed))
        except Exception as later:
            failure = later
