"""Gradient checkpoints that are not reentrant, inside a jitted call.

PyTorch runs a checkpoint's function a second time during backward. If the function only computes, the program gets the
same values by repeating its ops, so those are put off as usual, and `second_runs.py` sees to its Python. Any other
function, such as one that updates running statistics or reads a value, needs PyTorch's own checkpoint. That only shows
part of the way through. The calls so far are then dropped from the piece and made again under that checkpoint, which
also sees the rest of the function.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anfold._core.tensor.handle import Tensor
from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN, is_among, members_of, tensors_in
from anfold._pytorch.devices import Generators
from anfold._pytorch.handlers.second_runs import SecondRun
from anfold._pytorch.matching.session import Handler, Session
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.paths import FLOAT_NUMBER, Fixed, Input, Step, arguments_of, name_in
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.translation import OpenCheckpoint, SyntheticCall, Translation
from anfold._pytorch.translating.trials import in_modes


def _open(translation: Translation, device: torch.device | None) -> None:
    """Translate the start of a checkpoint. If a piece starts with this call, it is a piece for `device`."""
    translation.checkpoint = OpenCheckpoint(translation.step.depth + 1, {*translation.owners})


def _close(translation: Translation, arguments: Sequence[Tensor]) -> Fixed:
    """Translate the end of a checkpoint, and give the count of its calls that save something.

    PyTorch saves only a checkpoint's arguments. Any other tensor that it uses is read as it is during backward.
    """
    checkpoint = translation.checkpoint
    assert checkpoint is not None
    calls, inputs = checkpoint.calls, [*dict.fromkeys(each._storage for each in arguments)]
    saving, inside = [call for call in calls if call.saves], {*calls}
    for storage in {each for call in saving for each in call.saved}.intersection(translation.savers):
        translation.savers[storage] = [call for call in translation.savers[storage] if call not in inside]
    for call in calls:
        call.reads = checkpoint.closed_over
    for call in saving:
        call.saved = inputs
    for storage in inputs:
        translation.savers.setdefault(storage, []).extend(saving)
    for storage in {*checkpoint.closed_over.values()}.difference(inputs):
        translation.readers.setdefault(storage, []).extend(saving)
    translation.saving_calls[checkpoint.number], translation.checkpoint = saving, None
    return Fixed(len(saving))


_OPEN, _CLOSE = SyntheticCall("checkpoint", _open), SyntheticCall("checkpoint", _close)


class _Original(NamedTuple):
    """One call of the user's that a handler has put off as several steps."""

    call: Callable[[], Any]
    results: Sequence[torch.Tensor]  # that the handler has given for it
    generators: Generators | None = None  # as they were before it


_NOTHING = _Original(tuple, ())
_DRAWING_LIKE = (torch.rand_like, torch.randn_like, torch.randint_like)


class Checkpoint:
    """A checkpoint whose function is running. `theirs` is PyTorch's own generator for it, which has not started."""

    def __init__(self, session: Session, theirs: Iterator[None], call: private.CheckpointCall) -> None:
        self._session, self._theirs, self._call, self._start = session, theirs, call, session.piece.step
        self._device: torch.device = self._start.target.theirs
        self._generators = Generators(self._device)
        self._originals: dict[int, _Original] = {}  # by the depth of each step that it stands for
        self.is_drawing = self.is_in_pytorch = False

    def note_original(self, since: Step, call: Callable[[], Any], results: Any, generators: Any = None) -> None:
        """Note the user's `call` that the steps after `since` stand for. PyTorch makes it if it takes over."""
        depths = range(since.depth + 1, self._session.piece.step.depth + 1)
        self._originals.update(dict.fromkeys(depths, _NOTHING))
        if depths:
            self._originals[depths[-1]] = _Original(call, tensors_in(results), generators)

    def draw(self, handler: Handler, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the handler of a draw. Its steps save other tensors than PyTorch would, so they count as one."""
        since, generators = self._session.piece.step, Generators(self._device)
        try:
            self.is_drawing = True
            result = handler(self._session, func, args, kwargs)
        except BaseException:
            generators.restore()
            self.note_original(since, _NOTHING.call, ())
            raise
        finally:
            self.is_drawing = False
        self.note_original(since, functools.partial(func, *args, **kwargs), result, generators)
        return self.hand_out(result) if func in _DRAWING_LIKE else result

    def hand_out(self, made: Any) -> Any:
        """Give the user a pending copy of a tensor that PyTorch has made here, so that the original stays as it is."""
        if type(made) is torch.Tensor and private.has_storage(made) and made.untyped_storage().resizable():
            with contextlib.suppress(RefusedError):
                if made.device == self._device and not made.requires_grad:
                    return self._session.record(torch.clone, (made,))
        return made

    def close(self, arguments: Sequence[torch.Tensor]) -> None:
        """End a checkpoint whose function has only computed, and keep that function for its second run."""
        session, call = self._session, self._call
        if not call.repeats_draws and self._generators.have_moved():
            raise RefusedError  # its second run draws other numbers, and PyTorch's gradient goes by those
        saving_calls = session.record(_CLOSE, ([x for x in arguments if x.device == self._device],))
        if saving_calls and call.again is not None:
            generators, modes = self._generators if call.repeats_draws else None, self._start.modes
            second_run = SecondRun(call.again, saving_calls * call.ends_early, modes, self._device, generators)
            session.piece.second_runs[self._start.depth] = second_run

    def leave_to_pytorch(self, reason: str | None) -> None:
        """Run the calls from before the checkpoint as a program, and have PyTorch make those inside it."""
        if self.is_drawing:
            raise RefusedError(reason or "")
        session, piece = self._session, self._session.piece
        steps = piece.step.since(self._start)
        handles = {slot: piece.handle(slot) for step in steps for slot in members_of(step.key, Slot)}
        for slot in [slot for step in steps for slot in step.slots]:  # the program must not compute these
            handles[slot], slot.tensor = piece.handle(slot), None
            vars(handles[slot])["_paths"] = None
            piece.released.pop(slot, None)
        numbers = iter(piece.numbers[self._start.numbers :])
        inputs = [x if x.requires_grad else piece.snapshots.get(index, x) for index, x in enumerate(piece.inputs)]

        def resolve(item: Any) -> Any:
            if type(item) is object:
                return next(numbers) if item is FLOAT_NUMBER else int(next(numbers))
            name = name_in(item)
            return inputs[name.index] if type(name) is Input else handles[name]

        session.checkpoint = None
        session.read(reason)
        session.in_pytorch(self._replay, steps, resolve)

    def _replay(self, steps: Sequence[Step], resolve: Callable[[Any], Any]) -> None:
        now = Generators(self._device)
        with private.without_hooks(), private.in_plain_modes():
            self._generators.restore()
            with self._in_modes_of(self._start):
                next(self._theirs)
            self.is_in_pytorch = True
            for step in steps:
                func, (args, kwargs) = step.func, arguments_of(step.key, resolve)
                original = self._originals.get(step.depth)
                if original is None and type(func) is not SyntheticCall:
                    results = [*map(resolve, members_of([step.outcome], (Slot, Input)))]
                    original = _Original(functools.partial(func, *args, **kwargs), results)
                with self._in_modes_of(step):
                    _make(original or _NOTHING, tensors_in((args, kwargs)))
        now.restore()

    def _in_modes_of(self, step: Step) -> contextlib.AbstractContextManager[None]:
        return in_modes(step.modes, self._device.type)


def _make(original: _Original, operands: Collection[torch.Tensor]) -> None:
    """Have PyTorch make one call of a checkpoint, and turn that call's deferred results into the real ones."""
    if original.generators is not None:
        original.generators.restore()
    for handle, tensor in zip(original.results, tensors_in(original.call())):
        if type(handle) is Deferred:
            private.become(handle, tensor.view_as(tensor) if is_among(tensor, operands) else tensor)


def drawing(handler: Handler) -> Handler:
    """Wrap the handler of a call that may draw, so that an open checkpoint can repeat that draw.

    One from a generator of the user's is left to PyTorch's own checkpoint.
    """

    def handle(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        checkpoint = session.checkpoint
        if checkpoint is None or checkpoint.is_drawing:
            return handler(session, func, args, kwargs)
        if kwargs.get("generator") is not None:
            session.read("a checkpoint draws from a generator of its own")
            raise RefusedError
        return checkpoint.draw(handler, func, args, kwargs)

    return handle


def run(session: Session, theirs: Iterator[None], call: private.CheckpointCall) -> Iterator[None]:
    """Takes the place of `theirs`, whose two halves PyTorch runs before a checkpoint's function and after it."""
    if not torch.is_grad_enabled():
        return (yield)
    tensors = [each for each in call.args if type(each) is Deferred or type(each) in PLAIN]
    with private.without_top_mode(session):
        try:
            session.record(_OPEN, (), {"device": next((x.device for x in tensors if x.device.type == "cuda"), None)})
            session.checkpoint = Checkpoint(session, theirs, call)
        except RefusedError:
            session.read("checkpoint runs in PyTorch")
    if (checkpoint := session.checkpoint) is None:
        return (yield from theirs)
    try:
        yield
    finally:
        if session.checkpoint is checkpoint:
            with private.without_top_mode(session):
                try:
                    checkpoint.close(tensors)
                except RefusedError:
                    session.read("checkpoint runs in PyTorch")
            session.checkpoint = None
        if checkpoint.is_in_pytorch:
            next(theirs, None)
