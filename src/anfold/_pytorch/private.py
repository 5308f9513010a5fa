"""Every private name of PyTorch that this package uses. Check these first when a new release breaks something."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._functorch import eager_transforms, vmap
from torch.utils import checkpoint
from torch.utils._device import DeviceContext

_C: Any = torch._C
_layers: Any = torch.nn.modules.transformer

without_subclass_hooks = _C.DisableTorchFunctionSubclass
without_hooks = _C.DisableTorchFunction
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # whether the running backward has `retain_graph`
FOREACH = {getattr(torch, name): name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")}
FUSED_ADAM, FUSED_ADAMW, FUSED_SGD = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
WEIGHT_NORM, MASK_IS_LEFT_ALIGNED = torch._weight_norm, torch._nested_tensor_from_mask_left_aligned
PAD = _C._nn.pad  # what `torch.compile` captures of `nn.functional.pad`
LOSE_ARGUMENTS = {torch.nn.functional.l1_loss: "weight", torch.chain_matmul: "out"}  # when they hand a call to a mode
has_forward_gradients = _C._is_fwd_grad_enabled  # false in inference mode, and while a custom function is applied
memoryless: Any = torch.Tensor._make_wrapper_subclass  # a tensor with a shape, strides and a dtype, and no elements

_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
_function_modes, _dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
_mode_stack: Any = torch.overrides._get_current_function_mode_stack
_transforms_active, _forward_ad = _C._are_functorch_transforms_active, torch.autograd.forward_ad
_FUNCTION_BASES = (torch.autograd.Function, torch.autograd.function._SingleLevelFunction)
_NO_SETUP = torch.autograd.Function.setup_context


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Make the Python object `tensor` stand for `other`, which must not be used again."""
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def with_present_history(tensor: torch.Tensor) -> torch.Tensor:
    """An alias whose gradient goes where that of `tensor` does now, and which does not hold on to `tensor`."""
    return tensor if tensor.is_leaf else torch.ops.aten._unsafe_view(tensor, tensor.shape)


def other_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage beside one."""
    return int(_C._storage_Use_Count(storage._cdata)) - 2


def _holders(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    storage = tensors[0].untyped_storage()
    return sys.getrefcount(tensors[0]), tensors[0]._use_count(), sys.getrefcount(storage), other_holders(storage)  # type: ignore[attr-defined]


def is_unheld(tensors: list[torch.Tensor]) -> bool:
    """Whether nothing but this list has its one tensor, or that tensor's storage."""
    return _holders(tensors) == _UNHELD


def is_intercepted(own_mode: type) -> bool:
    """Whether something else wants to see each op: hooks on saved tensors, a transform, or a mode."""
    if _saved_tensor_hooks(True) or _dispatch_modes() or _transforms_active() or _forward_ad._current_level >= 0:
        return True
    return bool(_function_modes()) and not all(
        type(each) is own_mode or (type(each) is DeviceContext and each.device.type == "cpu") for each in _mode_stack()
    )


def is_scripting_trace() -> bool:
    return _C._get_tracing_state() is not None


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    """On the tensor, or on the node that accumulates its gradient, which only lives while something holds it."""
    if (
        leaf._backward_hooks
        or leaf._post_accumulate_grad_hooks
        or getattr(leaf, "grad_dtype", None) not in (None, leaf.dtype)
    ):
        return True
    if leaf._use_count() == 1:  # type: ignore[attr-defined]
        return False
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    return _has_others(node.register_hook(_no_hook)) | _has_others(node.register_prehook(_no_hook))


def _no_hook(*gradients: Any) -> None:
    pass


def _has_others(handle: Any) -> bool:
    """A node shows its hooks only through the handle of a new one."""
    with handle:
        return len(handle.hooks_dict_ref()) > 1


def with_lost_argument(func: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """For a function of `LOSE_ARGUMENTS`, whose frame still has what it has not passed on to the mode."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not func.__code__:
        frame = frame.f_back
    name = LOSE_ARGUMENTS[func]
    return {name: frame and frame.f_locals.get(name), **(kwargs or {})}


def remove_modes(is_unwanted: Callable[[Any], bool]) -> None:
    """From anywhere in this thread's stack of function modes."""
    if _function_modes() and any(map(is_unwanted, stack := _mode_stack())):
        for _ in stack:
            _C._pop_torch_function_stack()
        for each in itertools.filterfalse(is_unwanted, stack):
            _C._push_on_torch_function_stack(each)


def is_wrapped_by_data_parallel(module: torch.nn.Module) -> bool:
    wrapper: Any = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return wrapper is not None and wrapper.module is module


def _may_nest(encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *_: Any, **__: Any) -> bool:
    """Whether, but for our mode, a `TransformerEncoder` might skip the padded places and give zeros there."""
    if src_key_padding_mask is None or mask is not None or not getattr(encoder, "use_nested_tensor", False):
        return False
    layer = encoder.layers[0]
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *layer.parameters()))
    return _function_modes() == 1 and not layer.training and not wants_gradient


def _asks_for_setup_first() -> bool:
    """Whether `apply` looks up `setup_context` before its tensors. If not, pending ones would lose their gradient."""
    x = torch.zeros(1)

    class Watching(torch.autograd.function.FunctionMeta):
        def __getattribute__(cls, name: str) -> Any:
            x.requires_grad_(x.requires_grad or name == "setup_context")
            return super().__getattribute__(name)

    make: Any = Watching
    probe = make("Probe", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
    return bool(probe.apply(x.requires_grad_(False)).requires_grad)


with ThreadPoolExecutor(1) as _fresh:  # a thread in which none of the user's modes is active
    if not _fresh.submit(_asks_for_setup_first).result():
        raise ImportError("calls of custom autograd functions cannot be seen")
    _UNHELD = _fresh.submit(lambda: _holders([torch.empty(1, device="cpu")])).result()


class Patches:
    """Changes to PyTorch that hold while any thread is inside a jitted call, and change no result in other threads.

    `unseen(reason, function, args, kwargs)` stands in for the calls that no `TorchFunctionMode` is shown.
    """

    def __init__(self, unseen: Callable[..., Any], is_recording: Callable[[], bool]) -> None:
        self._users, self._lock = 0, threading.Lock()
        self._stance: Any = None
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))
        was_compiling = torch.compiler.is_compiling

        def is_compiling() -> bool:
            """True for libraries, which then avoid reads. PyTorch itself would change its results."""
            caller = sys._getframe(1).f_globals.get("__name__", "")
            return was_compiling() or (is_recording() and caller.partition(".")[0] != "torch")

        def attribute(cls: type, name: str) -> Any:
            """`apply` may be C++, and was often bound long ago. But it looks these up before it reads its tensors."""
            found = type.__getattribute__(cls, name)
            if name not in ("setup_context", "forward") or cls in _FUNCTION_BASES or not is_recording():
                return found
            reason = f"{cls.__name__}.apply"
            unseen(reason, tuple, (), {})
            if found is _NO_SETUP:
                return found
            return functools.wraps(found)(lambda *args, **kwargs: unseen(reason, found, args, kwargs))

        def seen(owner: Any, name: str, reason: str) -> tuple[Any, str, Any]:
            original = getattr(owner, name)
            return owner, name, lambda *args, **kwargs: unseen(reason, original, args, kwargs)

        was_compile, new_parameter, detect = torch.compile, torch.nn.Parameter.__new__, _layers._detect_is_causal_mask

        def compile(*args: Any, **kwargs: Any) -> Any:
            """The first use of `torch.compile` imports what `_suspend_compile` changes."""
            compiled = was_compile(*args, **kwargs)
            with self._lock:
                self._suspend_compile(self._users > 0)
            return compiled

        def parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
            if isinstance(data, torch.Tensor) and type(data) not in (torch.Tensor, torch.nn.Parameter):
                unseen("nn.Parameter", tuple, (), {})
            return new_parameter(cls, data, requires_grad)

        def is_causal_mask(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
            """Comparing the mask would be a read. The layers apply it either way."""
            return is_causal is True if is_recording() else bool(detect(mask, is_causal, size))

        encode = torch.nn.TransformerEncoder.forward
        encode_outside_mode = torch.overrides._pop_mode_temporarily()(encode)

        def encoded(encoder: Any, *args: Any, **kwargs: Any) -> Any:
            if is_recording() and _may_nest(encoder, *args, **kwargs):
                return unseen("TransformerEncoder's nested path", encode_outside_mode, (encoder, *args), kwargs)
            return encode(encoder, *args, **kwargs)

        changes = [
            (torch, "compile", compile),
            (torch.nn.TransformerEncoder, "forward", encoded),
            (torch.nn.Parameter, "__new__", staticmethod(parameter)),
            (_layers, "_detect_is_causal_mask", is_causal_mask),
            (torch.compiler, "is_compiling", is_compiling),
            (torch.autograd.function.FunctionMeta, "__getattribute__", attribute),
            seen(_C.ScriptFunction, "__call__", "a TorchScript function"),
            seen(_C.ScriptMethod, "__call__", "a TorchScript method"),
            seen(vmap, "_vmap_increment_nesting", "torch.func.vmap"),
            seen(eager_transforms, "_grad_increment_nesting", "torch.func.grad"),
            seen(eager_transforms, "_jvp_increment_nesting", "torch.func.jvp"),
            seen(eager_transforms, "_func_increment_nesting", "torch.func.functionalize"),
            seen(torch, "to_dlpack", "to_dlpack"),
            seen(torch.utils.dlpack, "to_dlpack", "to_dlpack"),
            seen(torch.utils, "swap_tensors", "swap_tensors"),
        ]
        if hasattr(checkpoint, "_make_saved_tensor"):
            changes.append(seen(checkpoint, "_make_saved_tensor", "checkpoint"))
        if torch.distributed.is_available():  # each collective checks its tensors, and then gives them to C++
            collectives = torch.distributed.distributed_c10d
            changes += [
                seen(collectives, name, "a collective") for name in ("_check_single_tensor", "_check_tensor_list")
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
        self._suspend_compile(on)

    def _suspend_compile(self, on: bool) -> None:
        """What `torch.compile` has wrapped runs as plain Python, whose ops then join the jitted call's."""
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        if on and frames and self._stance is None:
            self._stance, frames._stance = frames._stance, frames.DynamoStance("force_eager")
        elif not on and self._stance is not None:
            frames._stance, self._stance = self._stance, None
