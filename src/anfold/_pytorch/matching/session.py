"""A jitted call as PyTorch sees it: a `TorchFunctionMode` that matches each call with those that it remembers.

A call that is known at its place in the tree costs one comparison and one deferred tensor. Any other is translated
first. What cannot be translated is left to PyTorch, after the calls that it depends on have run.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from anfold._core.differentiation.mode import mode
from anfold._core.support.errors import error
from anfold._core.support.interrupts import InterruptsHeld
from anfold._core.tracing.foreign import Journal
from anfold._pytorch import private
from anfold._pytorch.arguments import tensors_in
from anfold._pytorch.devices import obstacle
from anfold._pytorch.matching.index_checks import indices_are_valid
from anfold._pytorch.matching.learning import learn
from anfold._pytorch.matching.matchers import add_matcher
from anfold._pytorch.pending.deferred import Deferred, refuse_compiled_code
from anfold._pytorch.pending.grads import Grads
from anfold._pytorch.pending.paths import Paths, Step, name_of
from anfold._pytorch.pending.piece import LITERAL, WITH_VARYING_FLOATS, WITH_VARYING_NUMBERS, Piece
from anfold._pytorch.refusals import EarlyEnd, RefusedError, StaleError
from anfold._pytorch.running.pieces import run_piece
from anfold._pytorch.translating.functions import ARITHMETIC, PICKING, READING, THRESHOLDS, body_of
from anfold._pytorch.translating.translation import SyntheticCall

MOST_COPIED_BYTES = 16 << 20  # a call that picks a few elements of a larger exposed tensor is left to PyTorch
BAD_INDEX = "an index is out of range"
MOST_CALLS = 200_000  # a piece runs once it has this many
CHECKPOINT_PATIENCE = 30.0  # seconds that a thread waits for another's checkpoint before it assumes a deadlock

Handler: TypeAlias = "Callable[[Session, Any, Sequence[Any], dict[str, Any]], Any]"

# The calls that are not simply put off. A handler raises `RefusedError` to leave its call to PyTorch.
HANDLERS: dict[Any, Handler] = {}

_LITERALS = dict.fromkeys(ARITHMETIC, WITH_VARYING_NUMBERS) | dict.fromkeys(THRESHOLDS, WITH_VARYING_FLOATS)
_NO_KEYWORDS: dict[str, Any] = {}
_has_grad, _default_dtype, _function_modes = torch.is_grad_enabled, torch.get_default_dtype, private.function_modes


class _Thread(threading.local):
    session: Session | None = None  # None too while PyTorch or the compiler is at work inside a jitted call


thread = _Thread()


def handles(*funcs: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(funcs, handler))
        return handler

    return register


class Session(TorchFunctionMode):
    """The mode of one jitted call. PyTorch takes it off its stack while one of its methods runs.

    The lock lets another thread make the pending calls run.
    """

    def __init__(self, journal: Journal, paths: Paths) -> None:
        self.journal, self.paths = journal, paths
        self.grads = Grads()
        self.piece = Piece(self, paths)
        self.ends: list[Step] = []  # the steps at which its pieces have ended
        self.has_ended = False
        self.checkpoint: Any = None  # the open checkpoint, unless PyTorch has taken it over
        self.lock, self._thread = threading.RLock(), threading.get_ident()
        self._func: Any = None  # the function whose call is being matched
        self._failure: BaseException | None = None  # the error of a piece that a fork or another thread has run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = HANDLERS.get(func)
        try:
            if handler is not None:
                return handler(self, func, args, kwargs or _NO_KEYWORDS)
            return self.record(func, args, kwargs)
        except RefusedError as refusal:
            cause, harmless = str(refusal), refusal.harmless
        return self.leave(func, args, kwargs or _NO_KEYWORDS, cause, harmless)

    # Putting calls off

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        """Put a call off and give its results, or raise `RefusedError`."""
        with self.lock:
            piece = self.piece
            try:
                step = self.advance(func, args, kwargs)
            except StaleError as stale:
                if piece.step.parent is None:
                    raise RefusedError(str(stale)) from None
                reason = str(stale)
            else:
                if (slot := step.sole_result) is not None:
                    tensor = slot.tensor
                    return piece.handle(slot) if tensor is None else tensor
                result = piece.built(step.outcome)
                if piece.snapshots and step.writes:
                    self.finish_writes(step)
                if step.ends_run:
                    raise EarlyEnd
                return result
            self.read(reason)
            return self.record(func, args, kwargs)

    def advance(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Step:
        """Move along the tree by one call. Nothing has changed if this raises."""
        piece, self._func = self.piece, func
        try:
            if piece.step.parent is None and (reason := obstacle()):
                raise RefusedError(reason)
            step = piece.step.likely
            if step is None or step.matches is None or step.func != func or _function_modes():
                step = self._look_up(piece, func, args, kwargs)
            elif not step.matches(piece, args, kwargs):
                piece.roll_back()
                step = self._look_up(piece, func, args, kwargs)
            if step.sole_result is None:
                self._take_care(piece, step)
            if not piece.is_open:
                raise StaleError("a signal's handler has used a tensor")
        except BaseException:
            piece.roll_back()
            raise
        piece.step = step
        return step

    def _look_up(self, piece: Piece, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Step:
        """Find the call's step by its key, or else add one."""
        key, paths = [func, _has_grad(), _default_dtype(), private.plain_autocast()], self.paths
        literal = _LITERALS.get(func) or (
            WITH_VARYING_NUMBERS if type(func) is SyntheticCall and func.varying else LITERAL
        )
        if is_unusual := key[3] is None or _function_modes():
            key[1], key[3], kwargs = private.unusual_modes(Session, func, kwargs)
        for each in args:
            kind = type(each)
            if kind is Deferred and each._paths is paths:
                key.append(each._slot)
            else:
                key.append(each if kind in literal else piece.describe(each, literal))
        if kwargs:
            keywords: list[Any] = [dict]
            for name, each in kwargs.items():
                keywords += name, each if type(each) in literal else piece.describe(each, literal)
            key.append(tuple(keywords))
        step = piece.step.children.get(whole := tuple(key))
        if step is None:
            step = self._learn(whole)
        elif step.matches is None and not is_unusual:
            add_matcher(step, args, kwargs, literal)
        piece.step.likely = step
        return step

    def _learn(self, key: tuple[Any, ...]) -> Step:
        if self.piece.step.depth >= MOST_CALLS:
            raise StaleError(f"{MOST_CALLS:,} calls are pending")
        with _Suspension():
            return learn(self.piece, key)

    def _take_care(self, piece: Piece, step: Step) -> None:
        """Do what a step needs beyond its match: repeat its refusal, check its indices and note its writes."""
        if step.refusal is not None:
            raise step.refusal()
        if step.checks and not indices_are_valid(piece.inputs, step.checks):
            raise RefusedError(BAD_INDEX)
        if step.writes:
            if piece.siblings or piece.views:
                piece.check_writes(step.writes)
            piece.written.update(step.writes)

    def finish_writes(self, step: Step) -> None:
        """Run the piece at once if the step has written to memory that NumPy or another process can see."""
        snapshots = self.piece.snapshots
        if [snapshots.pop(index) for index in step.writes if index in snapshots]:
            self.read("a write to memory that NumPy, DLPack or another process shares")

    def check_worth_copying(self, tensor: torch.Tensor) -> None:
        """Refuse to copy a large shared tensor for a call that only picks a few of its elements."""
        if self._func in PICKING and tensor.nbytes > MOST_COPIED_BYTES and not tensor.requires_grad:
            raise RefusedError("it reads a large tensor that others share", harmless=True)

    # Leaving calls to PyTorch

    def leave(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str, harmless: bool = False) -> Any:
        """Have PyTorch make a call. If that is a function in Python, the calls inside it may still be put off."""
        if (body := body_of(func)) and not harmless and cause != BAD_INDEX:
            with self:
                return body(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if tensors:
            is_reading = func in READING
            reason = "Python needs a value" if is_reading else f"{name_of(func)} runs in PyTorch"
            reason += f" ({cause})" if cause and not is_reading else ""
            may_save = self.checkpoint and not is_reading and (not harmless or any(x.requires_grad for x in tensors))
            if may_save or self.piece.concerns(tensors, harmless or is_reading):
                self.read(reason)
                self.confirm()
            elif is_reading and not all(each.is_cpu for each in tensors):
                self.confirm()
            elif not (harmless or is_reading) and any(each.ndim or each.requires_grad for each in tensors):
                self.journal.note_read(reason)
        result = self.in_pytorch(func, *args, **kwargs)
        return result if tensors or self.checkpoint is None else self.checkpoint.hand_out(result)

    def in_pytorch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call that this session has no part in. A jitted function that it reaches is a call of its own."""
        with _Suspension():
            return function(*args, **kwargs)

    def from_compiled_code(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Serve an op that C++ has applied to a deferred tensor without showing it to the mode."""
        with private.without_hooks(), private.with_autograd():
            if func is torch.ops.aten.alias.default and thread.session is self:
                alias = self.record(func, args)
                self.piece.let_go(alias)  # C++ goes on to mark it as a view
                return alias
            pending = [each for each in tensors_in((args, kwargs)) if type(each) is Deferred]
            self.read("code that jit does not see uses a tensor", pending[0]._paths.piece)
            if _has_grad() and func is not torch.ops.aten.detach.default and any(x.requires_grad for x in pending):
                refuse_compiled_code(f"called {func} on a pending tensor that requires grad")
        return Deferred.__torch_function__(func, (), args, kwargs)

    # Running

    def read(self, reason: str | None, piece: Piece | None = None) -> None:
        """Run the pending calls, and make every deferred tensor real. With `piece`, only if that is still pending."""
        with self.lock:
            if self.checkpoint is not None and threading.get_ident() != self._thread:
                self._wait_for_checkpoints(piece)
            pending = self.piece
            if pending.step.parent is None or piece not in (None, pending):
                return
            if self.checkpoint is not None:
                return self.checkpoint.leave_to_pytorch(reason)  # type: ignore[no-any-return]
            if reason is not None:
                self.journal.note_read(reason)
            try:
                with InterruptsHeld(), _Suspension(), private.without_hooks():
                    alive = pending.take_kept()  # before the next piece starts, which may clear a full tree
                    self.piece = Piece(self, self.paths)
                    run_piece(pending, alive)
            except BaseException as failure:
                if threading.get_ident() != self._thread:
                    self._failure = failure
                raise

    def _wait_for_checkpoints(self, piece: Piece | None) -> None:
        """Wait until the recording thread is outside any checkpoint, since only it can hand one to PyTorch.

        This polls, because waking a thread is itself a read in the recording thread.
        """
        while (checkpoint := self.checkpoint) is not None and piece in (None, self.piece):
            deadline = time.monotonic() + CHECKPOINT_PATIENCE
            while self.checkpoint is checkpoint and piece in (None, self.piece):
                if time.monotonic() > deadline:
                    raise error(
                        RuntimeError, "jit", "this tensor is pending in another thread, which waits in a checkpoint"
                    )
                threading.Condition(self.lock).wait(0.001)

    def confirm(self) -> None:
        """Raise any check that has failed on a GPU. PyTorch knows nothing of those, and would read invalid values."""
        if self.journal.programs and not obstacle():
            self.journal.programs[-1].confirm()

    def read_quietly(self, reason: str) -> None:
        """Like `read`, for a caller that would swallow an error. The jitted call raises it when it ends."""
        try:
            self.read(reason)
        except BaseException as failure:
            self._failure = failure

    def end(self) -> None:
        try:
            self.read(None)
            if self._failure is not None:
                raise self._failure
        finally:
            self.has_ended, self._failure = True, None
            self.paths.last_ends = self.ends
            self.grads.spares.clear()
            self.piece.session = self.paths.piece = None  # or the tree would keep this call alive


class _Suspension:
    """Inside, neither PyTorch's patches nor our own tensors know of the jitted call."""

    __slots__ = ("_before",)

    def __enter__(self) -> None:
        self._before = thread.session, mode.trace
        thread.session = mode.trace = None

    def __exit__(self, *exception: object) -> None:
        thread.session, mode.trace = self._before


def suspend_compile() -> None:
    """In a jitted call, what `torch.compile` has wrapped runs as plain Python, whose ops then join that call's."""
    private.run_eagerly_when(_is_recording)


def _is_recording() -> bool:
    return thread.session is not None


def call(journal: Journal, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make the call that `journal` is of, with the ops on PyTorch's tensors put off like ours."""
    if private.is_scripting_trace():
        return function(*args, **kwargs)
    trees: list[Paths] = journal.remembered("torch", list)
    session, outer = Session(journal, trees.pop() if trees else Paths()), thread.session
    suspend_compile()
    is_unwanted = functools.partial(_has_ended, session)
    try:
        try:
            thread.session = session
            private.push_mode(session)
            return function(*args, **kwargs)
        finally:
            private.remove_modes(is_unwanted)
            session.end()  # an exception undoes nothing
    finally:
        thread.session, session.has_ended = outer, True
        if session.paths.piece is None:  # Ctrl-C may have kept the piece from ending, and then the tree is dropped
            trees.append(session.paths)
        private.remove_modes(is_unwanted)


def _has_ended(session: Session, other: Any) -> bool:
    """Whether a mode on PyTorch's stack is this session or a finished one, which a Ctrl-C may have left there."""
    return other is session or (type(other) is Session and other.has_ended)
