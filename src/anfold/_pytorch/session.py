"""A jitted call as PyTorch sees it: a `TorchFunctionMode` that sends each call to our function of the same name."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from anfold._core.differentiation.engine import backpropagate
from anfold._core.differentiation.mode import Autocast, mode, untraced
from anfold._core.runtime.arrays import Array, copy_from_numpy
from anfold._core.support.errors import skip_frames_in
from anfold._core.tensor.backward import tensor_of
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import defaults
from anfold._core.tracing.recording import Recording
from anfold._pytorch import private, rehearsal
from anfold._pytorch.functions import METADATA, OURS, body_of, result_type
from anfold._pytorch.history import Span
from anfold._pytorch.memory import OUR_DTYPES, LentStorage
from anfold._pytorch.results import hand_back, keep_what_has_values
from anfold._pytorch.special import SPECIAL, FinalError
from anfold._pytorch.twins import Deferred, Twins


class _Thread(threading.local):
    session: Session | None = None


_thread = _Thread()
_CPU = (None, "cpu")
_CONTAINERS = (tuple, list, dict)


class Session(TorchFunctionMode):
    """Its methods run with PyTorch's function hooks off, or with this mode off its stack."""

    def __init__(self, recording: Recording, floor: int = -1) -> None:
        self.recording = recording
        self.twins = Twins(recording, self.hand_back_unseen)
        self._floor, self._last_reason = floor, ""
        self._generator: torch.Generator | None = None  # that the function being called was given
        self._lock = threading.RLock()  # another thread may need a deferred tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA:
            if Deferred not in types and not (args and type(args[0]) is Deferred):
                return func(*args, **kwargs or {})
            with private.without_subclass_hooks():
                return func(*args, **kwargs or {})
        if func in private.LOSE_ARGUMENTS:
            kwargs = private.with_lost_argument(func, kwargs)
        if mode.trace is not self.recording:
            return func(*args, **kwargs or {})
        with self._lock:
            return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What `func` would do. Where our function cannot, or raises, PyTorch's is called and has the last word."""
        piece, refused = self.recording.piece, None
        try:
            if special := SPECIAL.get(func):
                return special(self, func, *args, **kwargs)
            if func in OURS:
                return self.call_same(func, args, kwargs)
            cause = ""
        except FinalError as final:
            assert final.__cause__ is not None
            raise final.__cause__ from None
        except Exception as failure:
            if piece.recording is None:  # it is a program that failed, and its writes are gone
                raise
            cause = f" ({str(failure).splitlines()[0]})" if str(failure) else ""
            refused = failure.kind if type(failure) is rehearsal.RefusedError else None
        else:
            if body := body_of(func):
                with self:
                    return body(*args, **kwargs)
        if not _has_tensors(args) and not _has_tensors(kwargs.values()):
            return func(*args, **kwargs)
        name = torch.overrides.resolve_name(func) or getattr(func, "__name__", func)
        result = self.in_pytorch(f"{name} runs in PyTorch{cause}", func, args, kwargs)
        if refused is not None:  # so it was the made-up values that it refused
            rehearsal.learn(refused, result)
        return result

    def call_same(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call our function at the path of `func`."""
        if kwargs and kwargs.get("out") is not None:
            result = self.call_same(func, args, {**kwargs, "out": None})
            return self.call_ours(_store, (kwargs["out"], result), {})
        result = self.call_ours(OURS[func], args, kwargs, func)
        return result_type(func)(result) if type(result) is tuple and result_type(func) else result

    def call_ours(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], like: Any = None
    ) -> Any:
        """Call one of our functions on twins, in the modes that PyTorch is in, and give results as `like` would."""
        if private.is_intercepted(Session):
            raise NotImplementedError("a hook on saved tensors, a transform or a mode is active")
        twins, options = self.twins, kwargs
        ours, self._generator = twins.ours, None
        operands = [ours(each) for each in args]
        if kwargs:
            self._generator = kwargs.get("generator")
            options = {key: ours(each) for key, each in kwargs.items() if key not in ("generator", "out")}
            if options.get("device") not in _CPU or options.get("pin_memory"):
                raise NotImplementedError("a device or pinned memory")
        grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        lower = Autocast(OUR_DTYPES[torch.get_autocast_dtype("cpu")]) if torch.is_autocast_enabled("cpu") else None
        dtype, expected = OUR_DTYPES[torch.get_default_dtype()], None
        everything = [*operands, *options.values()] if options else operands
        if like is not None:
            kind = (like, grad, lower, dtype, rehearsal.kinds_of(everything), *options)
            expected = rehearsal.known.get(kind)
            if expected is None:
                expected = rehearsal.rehearse(kind, like, args, kwargs)
        if twins.unversioned and operands:
            function = _unversioned(function, operands[0], twins)
        before = mode.grad, mode.autocast
        try:
            mode.grad, mode.autocast, mode.random_state, defaults.dtype = grad, lower, self._random_state, dtype
            result = function(*operands, **options)
            if expected and type(result) is Tensor:
                result = rehearsal.conformed(result, expected[0], everything)
            elif expected and isinstance(result, tuple) and len(result) == len(expected):
                result = tuple([rehearsal.conformed(*pair, everything) for pair in zip(result, expected)])
            return twins.theirs(result)
        finally:
            (mode.grad, mode.autocast), mode.random_state = before, None
            defaults.__dict__.clear()

    def _random_state(self) -> Array:
        """A key and a counter for one draw, from PyTorch's generator."""
        words = torch.empty(2, dtype=torch.int64, device="cpu").random_(generator=self._generator)
        return copy_from_numpy(words.numpy())

    def in_pytorch(self, reason: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A read, after which PyTorch makes a call itself. A jitted function that it reaches is a call of its own."""
        with self._lock:
            if self.twins.of_real or self.twins.deferred or reason != self._last_reason:  # or it cuts nothing anew
                self.recording.note_read(reason)
            self._last_reason = reason
            self.hand_back()
        with untraced():
            return func(*args, **kwargs)

    def hand_back(self) -> None:
        """Give PyTorch all that is pending, and forget every twin, since PyTorch may then change anything."""
        twins = self.twins
        if twins.of_real or twins.deferred:
            backward = functools.partial(_backward, self.recording.again)
            with private.without_hooks(), torch.inference_mode(False), torch.enable_grad(), self._recording_here():
                hand_back(twins, self.recording, self._floor, backward)
            self.twins = Twins(self.recording, self.hand_back_unseen)

    @contextlib.contextmanager
    def _recording_here(self) -> Iterator[None]:
        before = mode.trace, _thread.session
        try:
            mode.trace, _thread.session = self.recording, None
            yield
        finally:
            mode.trace, _thread.session = before

    def hand_back_unseen(self, reason: str) -> None:
        with self._lock:
            if self.twins.deferred:
                self.recording.note_read(reason)
                self.hand_back()

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`, and hand back what it leaves."""
        try:
            result = function()
            with self._lock:
                self.hand_back()
            return result
        except BaseException:
            with self._lock, contextlib.suppress(Exception):  # the failure that ended the call is the one to report
                try:
                    self.hand_back()
                except Exception:
                    keep_what_has_values(self.twins)
                    self.hand_back()
            raise
        finally:
            self.twins = _NO_TWINS  # its own refer back to it


_NO_TWINS: Any = Twins(None, None)  # type: ignore[arg-type]


def _store(out: Any, result: Any) -> Tensor:
    if type(out) is not Tensor or type(result) is not Tensor or out._type != result._type:
        raise NotImplementedError("out= of another shape or dtype")
    if result.requires_grad or (mode.grad and out.requires_grad):
        raise NotImplementedError("out= with a gradient")
    return out.copy_(result)


def _has_tensors(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            return True
        if isinstance(value, _CONTAINERS) and _has_tensors(value.values() if isinstance(value, dict) else value):
            return True
    return False


def _unversioned(function: Callable[..., Any], first: Any, twins: Twins) -> Callable[..., Any]:
    """`function`, whose writes to its first operand do not count if that came from `.data`."""
    if type(first) is not Tensor or id(first if first._base is None else first._base) not in twins.unversioned:
        return function
    storage = cast("LentStorage", first._storage)

    def call(*args: Any, **kwargs: Any) -> Any:
        version = storage.version
        result = function(*args, **kwargs)
        storage.unversioned += storage.version - version
        return result

    return call


def _backward(again: Callable[[], Recording], span: Span, gradients: Sequence[torch.Tensor | None]) -> list[Any]:
    """The gradients of a span's inputs. Our tape is not freed on the way: another span may share its entries."""
    with untraced():
        session = Session(again(), span.floor)
        session.twins.sources.update(span.inputs)

        def walk() -> list[Any]:
            twins = session.twins
            roots = [(edge, twins.ours(g)._tracked()) for edge, g in zip(span.outputs, gradients) if g is not None]
            found = backpropagate(roots, None, True, torch.is_grad_enabled(), span.floor)
            return [twins.theirs(tensor_of(found[edge])) if edge in found else None for edge in span.inputs]

        return list(session.recording.call(session.run, walk))


def _unseen(reason: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    session = _thread.session
    if session is None or mode.trace is not session.recording:
        return function(*args, **kwargs)
    return session.in_pytorch(f"{reason} runs in PyTorch", function, args, kwargs)


_patches = private.Patches(_unseen, lambda: _thread.session is not None and mode.trace is not None)


def _before_fork() -> None:
    """A child, such as a loader's worker, gets ordinary tensors."""
    if (session := _thread.session) and mode.trace is session.recording:
        session.hand_back_unseen("fork")


os.register_at_fork(before=_before_fork)
skip_frames_in(os.path.dirname(torch.__file__))


@contextlib.contextmanager
def _round_data_parallel() -> Iterator[None]:
    """`DistributedDataParallel` shows its buffers and results to C++, before and after it calls its module."""

    def before(module: torch.nn.Module, *_: Any) -> None:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            _unseen("DistributedDataParallel", tuple, (), {})

    def after(module: torch.nn.Module, *_: Any) -> None:
        if private.is_wrapped_by_data_parallel(module):
            _unseen("DistributedDataParallel", tuple, (), {})

    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(before), hooks.register_module_forward_hook(after):
        yield


def call(recording: Recording, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make the call that `recording` is of, with the ops on PyTorch's tensors put off like ours."""
    if private.is_scripting_trace():
        return function(*args, **kwargs)
    session, outer = Session(recording), _thread.session
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()

    def watched() -> Any:
        with _patches.applied(), _round_data_parallel() if distributed else contextlib.nullcontext():
            try:
                session.__enter__()  # type: ignore[no-untyped-call]
                return function(*args, **kwargs)
            finally:
                private.remove_modes(has_ended)

    def has_ended(each: Any) -> bool:
        """After a Ctrl-C inside PyTorch's own handling of modes, this one may be anywhere, and an earlier one too."""
        return each is session or (type(each) is Session and each.twins is _NO_TWINS)

    try:
        _thread.session = session
        return session.run(watched)
    finally:
        _thread.session = outer
        private.remove_modes(has_ended)
