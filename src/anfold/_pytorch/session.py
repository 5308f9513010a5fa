"""A jitted call as PyTorch sees it: a `TorchFunctionMode` that sends each call to our function of the same name."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anfold._core.differentiation.engine import backpropagate
from anfold._core.differentiation.mode import Autocast, mode, untraced
from anfold._core.runtime.arrays import Array, copy_from_numpy
from anfold._core.tensor.backward import tensor_of
from anfold._core.tensor.promotion import defaults
from anfold._core.tracing.recording import Recording
from anfold._pytorch import private
from anfold._pytorch.functions import METADATA, OURS, result_type
from anfold._pytorch.history import Span
from anfold._pytorch.memory import OUR_DTYPES
from anfold._pytorch.results import hand_back, keep_what_has_values
from anfold._pytorch.special import SPECIAL, FinalError
from anfold._pytorch.twins import Deferred, Twins


class _Thread(threading.local):
    session: Session | None = None


_thread = _Thread()


class Session(TorchFunctionMode):
    """Its methods run with PyTorch's function hooks off, or with this mode off its stack."""

    def __init__(self, recording: Recording, floor: int = -1) -> None:
        self.recording = recording
        self.twins = Twins(recording, self._hand_back_unseen)
        self._floor = floor
        self._generator: torch.Generator | None = None  # that the function being called was given
        self._lock = threading.RLock()  # another thread may need a deferred tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA and args and type(args[0]) is Deferred:
            with private.without_subclass_hooks():
                return func(*args, **kwargs or {})
        if func in METADATA or mode.trace is not self.recording:
            return func(*args, **kwargs or {})
        with self._lock:
            return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What `func` would do. Where our function cannot, or raises, PyTorch's is called and has the last word."""
        piece = self.recording.piece
        try:
            if special := SPECIAL.get(func):
                return special(self, func, *args, **kwargs)
            if ours := OURS.get(func):
                result = self.call_ours(ours, args, kwargs)
                return result_type(func)(result) if type(result) is tuple and result_type(func) else result
            cause = ""
        except FinalError as final:
            assert final.__cause__ is not None
            raise final.__cause__ from None
        except Exception as failure:
            if piece.recording is None:  # it is a program that failed, and its writes are gone
                raise
            cause = f" ({str(failure).splitlines()[0]})" if str(failure) else ""
        if not _has_tensors((args, kwargs)):
            return func(*args, **kwargs)
        name = torch.overrides.resolve_name(func) or getattr(func, "__name__", func)
        return self.in_pytorch(f"{name} runs in PyTorch{cause}", func, args, kwargs)

    def call_ours(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call one of our functions on twins, in the modes that PyTorch is in."""
        if private.is_intercepted(Session):
            raise NotImplementedError("a hook on saved tensors, a transform or a mode is active")
        twins, before = self.twins, (mode.grad, mode.autocast)
        ours = twins.ours
        self._generator = kwargs.get("generator")
        operands = [ours(each) for each in args]
        options = kwargs and {
            key: ours(each) for key, each in kwargs.items() if key != "generator" and (key != "out" or each is not None)
        }
        if "out" in options:
            raise NotImplementedError("out=")
        try:
            mode.grad, mode.random_state = torch.is_grad_enabled(), self._random_state
            mode.autocast = (
                Autocast(OUR_DTYPES[torch.get_autocast_dtype("cpu")]) if torch.is_autocast_enabled("cpu") else None
            )
            defaults.dtype = OUR_DTYPES[torch.get_default_dtype()]
            return twins.theirs(function(*operands, **options))
        finally:
            (mode.grad, mode.autocast), mode.random_state = before, None
            vars(defaults).clear()

    def _random_state(self) -> Array:
        """A key and a counter for one draw, from PyTorch's generator."""
        words = torch.empty(2, dtype=torch.int64, device="cpu").random_(generator=self._generator)
        return copy_from_numpy(words.numpy())

    def in_pytorch(self, reason: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A read, after which PyTorch makes a call itself. A jitted function that it reaches is a call of its own."""
        with self._lock:
            self.recording.note_read(reason)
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
            self.twins = Twins(self.recording, self._hand_back_unseen)

    @contextlib.contextmanager
    def _recording_here(self) -> Iterator[None]:
        before = mode.trace, _thread.session
        try:
            mode.trace, _thread.session = self.recording, None
            yield
        finally:
            mode.trace, _thread.session = before

    def _hand_back_unseen(self, reason: str) -> None:
        with self._lock:
            if self.twins.deferred:
                self.recording.note_read(reason)
                self.hand_back()

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`, and hand back what it leaves. If it fails, the writes since its last read are lost."""
        try:
            result = function()
            with self._lock:
                self.hand_back()
            return result
        except BaseException:
            with self._lock, contextlib.suppress(Exception):  # the failure that ended the call is the one to report
                self.recording.piece.drop_writes()
                try:
                    self.hand_back()
                except Exception:
                    keep_what_has_values(self.twins)
                    self.hand_back()
            raise
        finally:
            self.twins = _NO_TWINS  # its own refer back to it


_NO_TWINS: Any = Twins(None, None)  # type: ignore[arg-type]


def _has_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_has_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)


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

        return session.recording.call(session.run, walk)


def _unseen(reason: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    session = _thread.session
    if session is None or mode.trace is not session.recording:
        return function(*args, **kwargs)
    return session.in_pytorch(f"{reason} runs in PyTorch", function, args, kwargs)


_patches = private.Patches(_unseen, lambda: _thread.session is not None and mode.trace is not None)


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
        with _patches.applied(), _round_data_parallel() if distributed else contextlib.nullcontext(), session:
            return function(*args, **kwargs)

    try:
        _thread.session = session
        return session.run(watched)
    finally:
        _thread.session = outer
