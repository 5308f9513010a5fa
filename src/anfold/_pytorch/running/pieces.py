"""Runs a piece, and leaves PyTorch with all that it would have had without `jit`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from anfold._core.ir.verifier import MalformedError
from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import error
from anfold._core.support.settings import settings
from anfold._pytorch import private
from anfold._pytorch.devices import Target
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.differences import difference
from anfold._pytorch.pending.piece import Piece
from anfold._pytorch.running.endings import Blueprint, Ending
from anfold._pytorch.running.stencils import Fitting, note_translation, translated
from anfold._pytorch.translating.tracer import CallSource, Resizing
from anfold._pytorch.translating.translation import Translation

_WITHOUT_DRAWS = contextlib.nullcontext()


def run_piece(piece: Piece, alive: dict[int, Deferred]) -> None:
    """Run a piece's program and hand its results back. The caller has switched PyTorch's function hooks off."""
    try:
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


def translation_of(piece: Piece, target: Target) -> Translation:
    """The translation of a piece's path so far. The calls that were matched are only translated now."""
    step = piece.step
    translation: Translation | None = piece.translation
    if translation is None or translation.step.depth > step.depth or step.parent is None:
        translation = Translation(step.root(), target)
    piece.translation = None  # it is of no use if what follows is interrupted
    piece.session.journal.translated += step.depth - translation.step.depth
    translation.catch_up(step)
    return translation


def _wanted(piece: Piece, alive: dict[int, Deferred]) -> tuple[Slot, ...]:
    return (*[tensor._slot for tensor in alive.values()], *piece.grads.slots.values())


def _ending_for(piece: Piece, alive: dict[int, Deferred]) -> Ending:
    step, wanted = piece.step, _wanted(piece, alive)
    key = (wanted, len(piece.grads.slots), settings.snapshot(), step.target.switches())
    ending: Ending | None = step.endings and step.endings.get(key)  # type: ignore[assignment]
    if not ending:
        with collector_paused():
            ending = _new_ending(piece, [*dict.fromkeys(wanted)])
        step.endings = {**(step.endings or {}), key: ending}
    if piece.session.journal.checks:
        printed = translated(step, [*dict.fromkeys(wanted)]).printed(Resizing())
        if printed != (ending.printed or printed):
            raise error(RuntimeError, "jit", "the check has failed: a call matched a path whose graph is another")
        ending.printed = printed
    return ending


def _new_ending(piece: Piece, wanted: Sequence[Slot]) -> Ending:
    step, paths, journal = piece.step, piece.paths, piece.session.journal
    fitted = None if piece.translation else (piece.fitting or Fitting()).ending(step, wanted)
    if fitted is None:
        blueprint = Blueprint(translation_of(piece, step.target), wanted)
        ending, is_novel = Ending(blueprint, step, Resizing()), not step.skeleton.ends
        paths.skeletons_size += note_translation(step, wanted, blueprint)
        paths.size += len(blueprint.traced.graph.nodes) * bool(blueprint.segments)
    else:
        (ending, blueprint), is_novel = fitted, False
        if settings.verify and blueprint.printed(ending.sizes) != translated(step, wanted).printed(Resizing()):
            raise MalformedError("a stencil does not give what the translation gives")
    paths.size += len(blueprint.traced.graph.nodes) // 4
    if ending.program is not None:
        journal.built, journal.novel = True, journal.novel or is_novel
        if paths.last_ends and journal.departure is None:
            earlier = paths.last_ends[journal.pieces :]
            journal.departure = difference(step, earlier[0] if earlier else None)
    return ending


def _run(piece: Piece, ending: Ending, alive: dict[int, Deferred], until: float = float("inf")) -> None:
    """Run an ending. Only the calls before the depth `until` advance an optimiser's counts of steps."""
    journal, gradients = piece.session.journal, [(tensor, tensor._gradient) for tensor in alive.values()]
    with ending.target.running(piece.series) if piece.series else _WITHOUT_DRAWS:
        results = ending.run(piece, alive)
    ending.hand_back(results)
    for depth, counters, cells in piece.counters:
        if depth < until and cells:
            cells.advance()
            private.increment_versions(counters)
        elif depth < until:
            private.ADD_TO_EACH(counters, 1)
    for owner, gradient in gradients:
        if gradient is not None and Deferred not in (type(gradient), type(owner)):
            owner.grad = gradient
    if ending.program is not None:
        journal.programs.append(ending.program)
        journal.foreign_calls += ending.foreign
        journal.elements, journal.updated = journal.elements + ending.elements, journal.updated + len(piece.written)


def _run_what_is_left(piece: Piece, alive: dict[int, Deferred], failure: Exception) -> None:
    """Make up for a program in which a check has failed, and which has therefore written nothing.

    PyTorch would have stopped at that call. So the writes before it are made, and none after it. A tensor gets its
    value unless it depends on that call.
    """
    failed: list[int] = []
    while type(source := getattr(failure, "source", None)) is CallSource and source.depth not in failed:
        if piece.step.target.queues:  # it is the failure of an earlier program, which only shows now
            return
        failed.append(source.depth)
        piece.grads.undo_changes(min(failed))
        translation = Translation(piece.step.root(), piece.step.target)
        translation.skip_failed(piece.step, failed)
        alive = {number: tensor for number, tensor in alive.items() if tensor._slot in translation.twins}
        ending = Ending(Blueprint(translation, [*dict.fromkeys(_wanted(piece, alive))]), piece.step, Resizing())
        try:
            return _run(piece, ending, alive, min(failed))
        except Exception as later:
            failure = later
