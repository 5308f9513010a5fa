"""The state of a thread that changes what PyTorch's calls do, such as autocast, hooks and the stack of modes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from anfold._pytorch.private.dynamo import hidden_from_compile
from anfold._pytorch.refusals import RefusedError

_C: Any = torch._C

without_subclass_hooks = _C.DisableTorchFunctionSubclass
without_hooks = _C.DisableTorchFunction
without_autocast = _C._DisableAutocast
push_mode = _C._push_on_torch_function_stack

_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
_ban_on_hooks = _C._autograd._saved_tensors_hooks_get_disabled_error_message  # such as that of `torch.func.grad`
function_modes, _dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
mode_at, _pop_mode = _C._get_function_stack_at, _C._pop_torch_function_stack
_mode_stack: Any = torch.overrides._get_current_function_mode_stack
_transforms_active, _forward_ad = _C._are_functorch_transforms_active, torch.autograd.forward_ad
_any_autocast, _is_inference = _C._is_any_autocast_enabled, torch.is_inference_mode_enabled
_has_autocast, _autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
sees_calls, _is_traced = _C._is_torch_function_mode_enabled, torch.compiler.is_dynamo_compiling


class _DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Say no, since otherwise the mode's first use imports `torch.compile`, which takes seconds."""
        return False


DispatchMode: Any = _DispatchMode


def is_usual() -> bool:
    """Whether the grad mode and the default dtype are all of PyTorch's state that a call reads."""
    return plain_autocast() == () and not function_modes()


def plain_autocast() -> tuple[tuple[str, torch.dtype], ...] | None:
    """The state of autocast. None in inference mode, or if anything but a function mode wants to see each op."""
    if _is_inference() or _is_intercepted():
        return None
    return autocast_state() if _any_autocast() else ()


# These conditions are source text, which `matchers.py` pastes into its functions to save a call.
_HAS_OTHER_TENSORS = "_dispatch_modes() or _transforms_active() or _forward_ad._current_level >= 0"
_IS_INTERCEPTED = f"_saved_tensor_hooks(True) or {_HAS_OTHER_TENSORS}"
IS_NOT_PLAIN = f"_is_inference() or {_IS_INTERCEPTED} or _any_autocast()"  # as `plain_autocast() != ()`
IS_NOT_PLAIN_FOR_VIEWS = f"_is_inference() or {_HAS_OTHER_TENSORS}"
_is_intercepted: Callable[[], object] = eval(f"lambda: {_IS_INTERCEPTED}")


def sees_every_op(own_mode: type) -> bool:
    """False if something else wants to see each op: hooks on saved tensors, a transform, or a mode."""
    others = _mode_stack() if function_modes() else ()
    return not _is_intercepted() and all(type(each) in (own_mode, DeviceContext) for each in others)


def unusual_modes(own_mode: type, func: Any, kwargs: dict[str, Any] | None) -> tuple[bool, Any, dict[str, Any] | None]:
    """The grad mode and the state of autocast for a call's key, and its keywords with any default device."""
    if function_modes() or _is_intercepted():
        if not sees_every_op(own_mode):
            raise RefusedError("a hook on saved tensors, a transform or a mode is active")
        default = [each.device for each in _mode_stack() if type(each) is DeviceContext]
        if default and func in _device_constructors() and (kwargs or {}).get("device") is None:
            kwargs = {**(kwargs or {}), "device": default[-1]}
    return torch.is_grad_enabled() and not _is_inference(), autocast_state(), kwargs


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    state = (("cpu", _autocast_dtype("cpu")),) if _has_autocast("cpu") else ()
    return (*state, ("cuda", _autocast_dtype("cuda"))) if _has_autocast("cuda") else state


def is_scripting_trace() -> bool:
    return _C._get_tracing_state() is not None


def with_quick_handover(original: Any, thread: Any) -> Any:
    """Make a quicker `handle_torch_function`. PyTorch's looks through all operands before it asks the mode on top."""

    def handle(func: Any, operands: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced() or (mode := thread.session) is None or not is_on_top(mode):
            return original(func, operands, *args, **kwargs)
        try:
            _pop_mode()
            return mode.__torch_function__(func, (), args, kwargs)
        finally:
            push_mode(mode)

    return hidden_from_compile(handle, False)


def is_on_top(mode: Any) -> bool:
    count = function_modes()
    return count > 0 and mode_at(count - 1) is mode and sees_calls()


class without_top_mode:
    """Takes a mode off the stack, if it is on top, as PyTorch does while that mode handles a call."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._popped = _pop_mode() if is_on_top(self._mode) else None

    def __exit__(self, *exception: object) -> None:
        if self._popped is not None:
            push_mode(self._popped)


def remove_modes(is_unwanted: Callable[[Any], bool]) -> None:
    """Take the unwanted modes out of this thread's stack, wherever they are in it."""
    if count := function_modes():
        stack = [*map(mode_at, range(count))]
        if any(map(is_unwanted, stack)):
            for _ in stack:
                _pop_mode()
            for each in itertools.filterfalse(is_unwanted, stack):
                push_mode(each)


def in_plain_modes() -> contextlib.AbstractContextManager[Any]:
    """Switch off the user's modes, so that new tensors get an ordinary history whatever the function was doing."""
    if is_usual() and torch.is_grad_enabled() and _ban_on_hooks() is None:
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    for each in (_C._InferenceMode(False), torch.enable_grad(), without_autocast(), _C._DisableTorchDispatch()):
        stack.enter_context(each)
    stack.enter_context(_without_saved_tensor_hooks())
    return stack


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """Takes this thread's hooks away for a while, and any ban on them. New ones end up below the others."""
    taken, ban = [], _ban_on_hooks()
    while hooks := _saved_tensor_hooks(True):
        taken.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        _C._autograd._saved_tensors_hooks_enable()
        yield
    finally:
        for hooks in reversed(taken):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)
        if ban is not None:
            _C._autograd._saved_tensors_hooks_disable(ban)


@contextlib.contextmanager
def in_no_mode() -> Iterator[None]:
    """Switch off whatever modes the user is in, for the checks that run on import."""
    with without_hooks(), _C._DisableTorchDispatch(), _C._InferenceMode(False):
        yield


def with_autograd() -> contextlib.AbstractContextManager[Any]:
    """Switch autograd and the tracking of views back on, which PyTorch switches off for `__torch_dispatch__`."""
    keys, excluded = _C.DispatchKey, _C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)  # type: ignore[no-any-return]
