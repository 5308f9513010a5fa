"""Every private name of PyTorch that this package uses. Check these first when a new release breaks something."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_C: Any = torch._C

without_subclass_hooks = _C.DisableTorchFunctionSubclass
without_hooks = _C.DisableTorchFunction
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # whether the running backward has `retain_graph`
FOREACH = {getattr(torch, name): name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")}
FUSED_ADAM, FUSED_ADAMW, FUSED_SGD = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_

_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
_function_modes, _dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
_transforms_active, _forward_ad = _C._are_functorch_transforms_active, torch.autograd.forward_ad


def memoryless(cls: type[torch.Tensor], shape: Sequence[int], strides: Any, dtype: torch.dtype) -> Any:
    """A tensor that knows its shape, strides and dtype, and has no elements."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Make the Python object `tensor` stand for `other`, which must not be used again."""
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def with_present_history(tensor: torch.Tensor) -> torch.Tensor:
    """An alias whose gradient goes where that of `tensor` does now, and which does not hold on to `tensor`."""
    return tensor if tensor.is_leaf else torch.ops.aten._unsafe_view(tensor, tensor.shape)  # type: ignore[no-any-return]


def other_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage beside one."""
    return int(_C._storage_Use_Count(storage._cdata)) - 2


def is_intercepted(own_mode: type) -> bool:
    """Whether something else wants to see each op: hooks on saved tensors, a transform, or a mode."""
    if _saved_tensor_hooks(True) or _dispatch_modes() or _transforms_active() or _forward_ad._current_level >= 0:
        return True
    return bool(_function_modes()) and not all(
        type(each) is own_mode for each in torch.overrides._get_current_function_mode_stack()
    )


def is_scripting_trace() -> bool:
    return _C._get_tracing_state() is not None


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    """On the tensor, or on the node that accumulates its gradient, which only lives while something holds it."""
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return True
    return leaf._use_count() > 1 and _references_to_accumulator(leaf) > _accumulator_alone()


def _references_to_accumulator(leaf: torch.Tensor) -> int:
    return sys.getrefcount(torch.autograd.graph.get_gradient_edge(leaf).node)


@functools.cache
def _accumulator_alone() -> int:
    return _references_to_accumulator(torch.zeros((), requires_grad=True))


def is_wrapped_by_data_parallel(module: torch.nn.Module) -> bool:
    wrapper: Any = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return wrapper is not None and wrapper.module is module


class Patches:
    """Changes to PyTorch that hold while any thread is inside a jitted call, and do nothing in the other threads.

    `unseen(reason, function, args, kwargs)` stands in for the calls that no `TorchFunctionMode` is shown.
    """

    def __init__(self, unseen: Callable[..., Any], is_recording: Callable[[], bool]) -> None:
        self._users, self._lock = 0, threading.Lock()
        self._stance: Any = None
        was_compiling, apply = torch.compiler.is_compiling, vars(_C._FunctionBase)["apply"]

        def is_compiling() -> bool:
            """True for libraries, which then avoid reads. PyTorch itself would change its results."""
            caller = sys._getframe(1).f_globals.get("__name__", "")
            return was_compiling() or (is_recording() and caller.partition(".")[0] != "torch")

        def applied(cls: type, *args: Any, **kwargs: Any) -> Any:
            return unseen(f"{cls.__name__}.apply", apply.__get__(None, cls), args, kwargs)

        def seen(owner: Any, name: str, reason: str) -> tuple[Any, str, Any]:
            original = getattr(owner, name)
            return owner, name, lambda *args, **kwargs: unseen(reason, original, args, kwargs)

        changes = [
            (torch.compiler, "is_compiling", is_compiling),
            (torch.autograd.function._SingleLevelFunction, "apply", classmethod(applied)),
            seen(_C.ScriptFunction, "__call__", "a TorchScript function"),
            seen(_C.ScriptMethod, "__call__", "a TorchScript method"),
        ]
        self._changes = [(owner, name, vars(owner).get(name), new) for owner, name, new in changes]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._switch(True)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._switch(False)

    def _switch(self, on: bool) -> None:
        for owner, name, old, new in self._changes:
            if on or old is not None:
                setattr(owner, name, new if on else old)
            elif name in vars(owner):
                delattr(owner, name)
        # What `torch.compile` has wrapped runs as plain Python, whose ops then join the jitted call's.
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        if on and frames:
            self._stance, frames._stance = frames._stance, frames.DynamoStance("force_eager")
        elif self._stance is not None:
            frames._stance, self._stance = self._stance, None
