"""Where `patches.py` has to replace something. Each place is given as an owner and a name."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import eager_transforms, vmap

from anfold._pytorch.private.dynamo import hidden_from_compile
from anfold._pytorch.private.modes import function_modes, in_plain_modes, without_hooks

_C: Any = torch._C

# Users often import `clip_grad_norm_` by name, so the function inside its decorator is replaced, and not the name.
_clip: Any = torch.nn.utils.clip_grad.clip_grad_norm_
CLIP_BY_NORM = _clip.__closure__[_clip.__code__.co_freevars.index("func")], "cell_contents"

APPLY_IS_COMPILED = type(vars(torch.autograd.Function).get("apply")) is types.ClassMethodDescriptorType
_NO_SETUP = torch.autograd.Function.setup_context
IS_CAUSAL_MASK = torch.nn.modules.transformer, "_detect_is_causal_mask"
PYTHON_FUNCTIONS = torch.nn.functional, torch._tensor  # the modules that call `handle_torch_function` most
# These run in PyTorch as a whole, after what is pending. The third part names them in the reason for that read.
OPAQUE = [
    (_C.ScriptFunction, "__call__", "a TorchScript function"),
    (_C.ScriptMethod, "__call__", "a TorchScript method"),
    (torch.Tensor, "set_", "torch.Tensor.set_"),
    (torch.utils, "swap_tensors", "swap_tensors"),
]
# After a call of one of these, PyTorch uses tensors in a way that no mode is shown, so what is pending has to run.
UNSEEN: list[tuple[Any, str, str]] = [
    (vmap, "_vmap_increment_nesting", "torch.func.vmap"),
    (eager_transforms, "_grad_increment_nesting", "torch.func.grad"),
    (eager_transforms, "_jvp_increment_nesting", "torch.func.jvp"),
    (eager_transforms, "_func_increment_nesting", "torch.func.functionalize"),
    (torch, "to_dlpack", "to_dlpack"),
    (torch.utils.dlpack, "to_dlpack", "to_dlpack"),
]
if torch.distributed.is_available():  # each of these goes on to give tensors to C++
    _collectives, _parallel = torch.distributed.distributed_c10d, torch.nn.parallel.DistributedDataParallel
    UNSEEN += [(_collectives, name, "a collective") for name in ("_check_single_tensor", "_check_tensor_list")]
    OPAQUE += [(_parallel, name, "DistributedDataParallel") for name in ("_pre_forward", "_post_forward")]


def custom_apply() -> tuple[Any, str]:
    """Where to patch `Function.apply`, which users often bind to a name long before.

    One that is written in Python goes on to the class behind it, which can be given an `apply` too. One that is C++
    can only be replaced, and `when_applied` has to catch the uses that were bound earlier.
    """
    base, given = torch.autograd.function._SingleLevelFunction, vars(torch.autograd.Function).get("apply")
    if APPLY_IS_COMPILED:
        owner, call = torch.autograd.Function, lambda cls, *args, **kwargs: given.__get__(None, cls)(*args, **kwargs)  # type: ignore[union-attr]
    elif getattr(torch.autograd.Function.apply, "__module__", None) == base.__module__:
        owner, call = base, lambda cls, *args, **kwargs: super(base, cls).apply(*args, **kwargs)  # type: ignore[assignment]
    else:
        raise ImportError("calls of custom autograd functions cannot be seen")
    owner.apply = classmethod(hidden_from_compile(call, False))  # type: ignore[method-assign, assignment]
    return owner, "apply"


def when_applied(replace: Callable[[Any, Any], Any]) -> None:
    """Catch the uses of an `apply` that is written in C++.

    It looks up `setup_context` and `forward` before it reads its tensors. It then gets what `replace` gives for the
    class and that method, which is None if the class has none of its own.
    """
    watched: Any = torch.autograd.function.FunctionMeta
    if not _asks_for_setup_first(watched):
        raise ImportError("calls of custom autograd functions cannot be seen")

    def attribute(cls: type, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name not in ("setup_context", "forward") or cls.__module__ == watched.__module__:
            return found
        return replace(cls, None if found is _NO_SETUP else found) or found

    watched.__getattribute__ = hidden_from_compile(attribute, False)


def _asks_for_setup_first(meta: Any) -> bool:
    with without_hooks(), in_plain_modes():
        x = torch.zeros(1, device="cpu")

        def attribute(cls: type, name: str) -> Any:
            x.requires_grad_(x.requires_grad or name == "setup_context")
            return type.__getattribute__(cls, name)

        watching = type("Watching", (meta,), {"__getattribute__": attribute})
        probe: Any = watching("Probe", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
        return bool(probe.apply(x.requires_grad_(False)).requires_grad)


def is_applying_function() -> bool:
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def methods_of(function: Any) -> tuple[Any, Any]:
    """The `forward` of a custom function, and its `setup_context` if it has one, unseen by `when_applied`."""
    forward, setup = (type.__getattribute__(function, name) for name in ("forward", "setup_context"))
    return forward, None if setup is _NO_SETUP else setup


def may_nest(encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *_: Any, **__: Any) -> bool:
    """Whether, but for our mode, a `TransformerEncoder` might skip the padded places and give zeros there."""
    if src_key_padding_mask is None or mask is not None or not getattr(encoder, "use_nested_tensor", False):
        return False
    layer = encoder.layers[0]
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *layer.parameters()))
    return function_modes() == 1 and not layer.training and not wants_gradient


def caller_of_patch(patches: str) -> Any:
    """The code that has called a function of that module, which `torch.compile` may have wrapped in its turn."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__") in (patches, "torch._dynamo.eval_frame"):
        frame = frame.f_back
    return frame.f_code
