"""Shows a jitted call what PyTorch shows to no function mode.

Each patch is made once and stays. It acts only in a thread that is inside a jitted call, and otherwise calls what it
has replaced, so a user's own patch of the same name keeps working whether it came earlier or comes later.
"""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anfold._core.support.errors import skip_frames_in
from anfold._pytorch import private
from anfold._pytorch.handlers import checkpoints, custom, optimizers
from anfold._pytorch.matching.session import Session, suspend_compile, thread
from anfold._pytorch.pending.deferred import Deferred
from anfold._pytorch.refusals import RefusedError

_is_traced = torch.compiler.is_dynamo_compiling  # asked first, so that `torch.compile` sees the original and no more


def _patch(owner: Any, name: str, instead: Callable[..., Any], wrap: Callable[[Any], Any] = lambda f: f) -> None:
    """Inside a jitted call, `instead` gets the session, the original and the arguments."""
    original = getattr(owner, name)
    original = original.__func__ if wrap is classmethod else original

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if _is_traced() or (session := thread.session) is None:
            return original(*args, **kwargs)
        return instead(session, original, *args, **kwargs)

    setattr(owner, name, wrap(private.hidden_from_compile(patched, False)))


def _read_first(reason: str) -> Callable[..., Any]:
    """Make a patch that runs the pending calls first, for a function that may use any tensor without our seeing it."""

    def call(session: Session, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session.read(reason)
        return original(*args, **kwargs)

    return call


def _choose_device(session: Session, original: Any, index: int) -> Any:
    if index >= 0 and torch.cuda.is_initialized() and index != torch.cuda.current_device():  # type: ignore[no-untyped-call]
        session.read("the current device changes")
    return original(index)


def _in_pytorch(reason: str) -> Callable[..., Any]:
    def call(session: Session, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session.read(f"{reason} runs in PyTorch")
        with private.without_top_mode(session):
            return session.in_pytorch(original, *args, **kwargs)

    return call


def _as_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a patch that calls `function`, which either does all the original's work or refuses before it does any."""

    def call(session: Session, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if private.is_on_top(session):
            try:
                with private.without_top_mode(session):
                    return function(session, *args, **kwargs)
            except RefusedError:
                pass
        return original(*args, **kwargs)

    return call


def _clip(session: Session, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else private.listed(parameters)
    return (
        _as_one_call(optimizers.clip)(session, original, listed, *args, **kwargs)
        if listed
        else original(parameters, *args, **kwargs)
    )


def _patch_optimizer(cls: Any, stock: optimizers.Stock) -> None:
    """Patch `_init_group` to put the update off. It only does so when the stock `step` and its helper are in use."""
    step, names = inspect.unwrap(cls.step).__code__, vars(sys.modules[cls.__module__])
    function = inspect.unwrap(names[stock.function]).__code__
    if step.co_filename != function.co_filename or function.co_filename != names["__file__"]:
        return

    def init_group(session: Session, original: Any, optimizer: Any, group: Any, *lists: Any) -> Any:
        is_stock = private.caller_of_patch(__name__) is step and names[stock.function] is given
        if is_stock and private.is_on_top(session):
            with private.without_top_mode(session):
                if optimizers.update_group(session, stock, optimizer, group, original):
                    return stock.nothing
        return original(optimizer, group, *lists)

    given = names[stock.function]
    for owner in (cls, *[each for each in cls.__subclasses__() if each is torch.optim.AdamW]):
        if "_init_group" in vars(owner):  # `torch.compile` gives each class one of its own
            _patch(owner, "_init_group", init_group)


def _apply(session: Session, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if private.is_on_top(session) and not kwargs:
        with private.without_top_mode(session):
            if private.sees_every_op(Session):
                return custom.apply(session, function, args)
    return _in_pytorch(f"{function.__name__}.apply")(session, original, function, *args, **kwargs)


def _unseen_method(function: Any, method: Any) -> Any:
    """Wrap `forward` or `setup_context` for an `apply` that no patch has seen, and which so needs real tensors."""
    if _is_traced() or (session := thread.session) is None:
        return None
    name = f"{function.__name__}.apply"
    session.read(f"{name} runs in PyTorch")
    return method and functools.wraps(method)(functools.partial(_in_pytorch(name), session, method))


def _checkpoint(session: Session, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    theirs: Iterator[None] = original(*args, **kwargs)
    with private.without_top_mode(session):
        is_usual = private.sees_every_op(Session) and session.checkpoint is None
    call = private.checkpoint_call(original, args, kwargs)
    if is_usual and private.is_on_top(session) and call is not None:
        return checkpoints.run(session, theirs, call)
    session.read("checkpoint runs in PyTorch")
    return theirs


def _new_parameter(session: Session, original: Any, cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    if type(data) is Deferred:
        session.read("nn.Parameter runs in PyTorch")
    return original(cls, data, requires_grad)


def _encode(session: Session, original: Any, encoder: Any, *args: Any, **kwargs: Any) -> Any:
    if private.may_nest(encoder, *args, **kwargs):
        return _in_pytorch("TransformerEncoder's nested path")(session, original, encoder, *args, **kwargs)
    return original(encoder, *args, **kwargs)


def _is_causal_mask(
    session: Session, original: Any, mask: Any, is_causal: bool | None = None, size: Any = None
) -> bool:
    """Trust the caller's hint, since comparing the mask would be a read. The layers apply the mask either way."""
    return is_causal is True


def _is_compiling(session: Session, original: Any) -> bool:
    """Answer True to libraries, which then avoid reads. PyTorch itself gets False, or its results would change."""
    return bool(original() or sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] != "torch")


def _enter_range(session: Session, original: Any, marker: Any) -> Any:
    """Skip an optimiser's range unless a profiler runs, since it costs a tenth of a small step."""
    if marker.name.startswith("Optimizer.") and not private.is_profiling():
        marker.run_callbacks_on_exit = False
        return marker
    return original(marker)


def _compile(session: Session, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `torch.compile`, whose first use imports the module that `suspend_compile` has to change."""
    compiled = original(*args, **kwargs)
    suspend_compile()
    return compiled


def _before_fork() -> None:
    """Run what is pending, so that a child such as a loader's worker gets ordinary tensors."""
    if thread.session is not None:
        thread.session.read_quietly("fork")


def _leave_in_child() -> None:
    """End the jitted call in a forked child, where it may never return."""
    thread.session = None
    private.remove_modes(lambda each: type(each) is Session)


def install() -> None:
    for owner, name, reason in private.UNSEEN:
        _patch(owner, name, _read_first(f"{reason} runs in PyTorch"))
    for owner, name in (
        (threading.Thread, "start"),
        (threading.Condition, "notify"),  # by which queues, events, semaphores and barriers wake another thread
        (concurrent.futures.ThreadPoolExecutor, "submit"),
    ):
        _patch(owner, name, _read_first("work is handed to another thread"))
    for owner, name, reason in private.ORDERING:
        _patch(owner, name, _read_first(reason))
    for owner, name in private.CHOOSING_DEVICE:
        _patch(owner, name, _choose_device)
    for owner, name, reason in private.OPAQUE:
        _patch(owner, name, _in_pytorch(reason))
    for cls, stock in optimizers.STOCK.items():
        _patch_optimizer(cls, stock)
    for owner in (torch.optim.Optimizer, torch.nn.Module):
        _patch(owner, "zero_grad", _as_one_call(optimizers.zero_grad))
    _patch(*private.CLIP_BY_NORM, _clip)
    if private.APPLY_IS_COMPILED:
        private.when_applied(_unseen_method)
    _patch(*private.custom_apply(), _apply, classmethod)
    _patch(*private.CHECKPOINT, _checkpoint)
    _patch(*private.IS_CAUSAL_MASK, _is_causal_mask)
    _patch(torch.nn.Parameter, "__new__", _new_parameter, staticmethod)
    _patch(torch.nn.TransformerEncoder, "forward", _encode)
    _patch(torch.compiler, "is_compiling", _is_compiling)
    _patch(torch, "compile", _compile)
    _patch(torch.autograd.profiler.record_function, "__enter__", _enter_range)
    for module in private.PYTHON_FUNCTIONS:
        handle = private.with_quick_handover(module.handle_torch_function, thread)
        module.handle_torch_function = handle  # type: ignore[attr-defined]
    os.register_at_fork(before=_before_fork, after_in_child=_leave_in_child)
    skip_frames_in(os.path.dirname(torch.__file__))
