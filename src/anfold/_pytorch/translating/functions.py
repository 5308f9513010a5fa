"""Which of our functions stands for which of PyTorch's: the one at the same path."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

import anfold
from anfold._pytorch.translating.entry_points import RAW

# What a tensor says of itself without its elements or its history. A deferred tensor knows all of this too.
_PROPERTIES = """shape dtype device layout ndim itemsize nbytes names is_cpu is_cuda is_meta is_mps is_xpu is_xla
    is_mtia is_ipu is_maia is_vulkan is_sparse is_sparse_csr is_nested is_quantized is_mkldnn"""
_METHODS = """size dim ndimension numel nelement stride element_size is_contiguous is_floating_point is_complex
    is_signed is_conj is_neg is_inference is_pinned get_device has_names is_distributed dim_order
    dense_dim sparse_dim __len__ __hash__ __dlpack_device__"""
_FUNCTIONS = "numel is_floating_point is_complex is_conj is_neg is_signed is_inference get_device"

# Our functions of these names would give or change something of the twin's, and not of PyTorch's tensor.
_NOT_THESE = """numpy data_ptr untyped_storage storage storage_offset register_hook retain_grad detach_ pin_memory new
    cpu cuda share_memory_ apply_ backward requires_grad_
    squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ from_dlpack to_dlpack from_numpy"""
_DISPUTED = "logit logit_ cholesky_solve"  # releases of PyTorch disagree on their corner cases, so it computes them
_TAKE_FUNCTIONS = (torch.cond, torch.vmap)  # ours would call the user's functions on our tensors
_OPERATORS = """add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"""
_PROTOCOLS = "eq ne lt le gt ge neg pos abs invert getitem setitem contains reversed bool int float index"

METADATA = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(torch.Tensor, name)]
    + [getattr(torch.Tensor, name) for name in _METHODS.split() if hasattr(torch.Tensor, name)]
    + [getattr(torch, name) for name in _FUNCTIONS.split()]
)


def _pairs() -> dict[Any, Callable[..., Any]]:
    operators = [f"__{prefix}{name}__" for name in _OPERATORS.split() for prefix in ("", "r", "i")]
    methods = [name for name in dir(anfold.Tensor) if name[0] != "_"]
    methods += operators + [f"__{name}__" for name in _PROTOCOLS.split()]
    places: list[tuple[Any, Any, list[str]]] = [(torch.Tensor, anfold.Tensor, methods)]
    for path in ("nn.init", "linalg", "special", "", "nn.functional"):
        theirs, ours = (functools.reduce(getattr, filter(None, path.split(".")), root) for root in (torch, anfold))
        places.append((theirs, ours, [name for name in vars(ours) if name[0] != "_"]))
    found, excluded = {}, frozenset(_NOT_THESE.split() + _DISPUTED.split())
    for theirs, ours, names in places:
        for name in names:
            function = inspect.getattr_static(theirs, name, None)
            if name not in excluded and inspect.isroutine(function) and inspect.isroutine(getattr(ours, name, None)):
                found[getattr(theirs, name)] = getattr(ours, name)
    for name, same in {"T": "T", "H": "T", "mT": "mT", "mH": "mT", "real": "real"}.items():
        found[getattr(torch.Tensor, name).__get__] = getattr(anfold.Tensor, same).fget
    return {function: ours for function, ours in found.items() if function not in _TAKE_FUNCTIONS}


def _all_named(names: str) -> frozenset[Any]:
    """The functions, methods, operators and `_foreach_` forms of these names, in place or not."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__", "_foreach_{}", "_foreach_{}_")
    spellings = [form.format(name) for name in names.split() for form in forms]
    owners = (torch, torch.Tensor, torch.linalg)
    return frozenset(getattr(owner, each) for owner in owners for each in spellings if hasattr(owner, each))


OURS = RAW | _pairs()

# A Python number only feeds the arithmetic of these, and so is an input of the program. For a threshold, only a float.
ARITHMETIC = _all_named("add sub rsub mul div truediv true_divide multiply divide subtract lerp addcmul addcdiv")
THRESHOLDS = _all_named("lt le gt ge clamp clip clamp_min clamp_max fill")

# These only rearrange elements and save nothing for backward.
REARRANGING = _all_named("view reshape flatten contiguous transpose t permute squeeze unsqueeze expand split chunk")

# These can fail for their values, and programs often catch that error, so it must be raised at once.
FACTORISATIONS = _all_named("cholesky inv inverse solve cholesky_inverse lu_factor ldl_factor tensorinv tensorsolve")

# These read a few elements of what may be a whole data set.
PICKING = _all_named("getitem index_select gather take") | {torch.embedding, torch.nn.functional.embedding}

# These give Python a value, and change nothing.
READING = _all_named("item tolist bool int float index repr format nonzero argwhere equal allclose") - {
    torch.Tensor.bool,
    torch.Tensor.int,
    torch.Tensor.float,
}


@functools.lru_cache(maxsize=1024)
def body_of(func: Any) -> Callable[..., Any] | None:
    """One of PyTorch's tensor functions that is written in Python, without its first step of asking the modes."""
    if type(func) is not types.FunctionType or func.__module__ not in ("torch.nn.functional", "torch.functional"):
        return None
    checks = [name for name in func.__code__.co_names if name.startswith("has_torch_function")]
    if not checks:  # such as `unique`, which picks another function, and that one asks the modes in its name
        return None
    names = func.__globals__ | dict.fromkeys(checks, lambda *operands: False)
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


@functools.cache
def result_type(func: Any) -> Any:
    """The named tuple that a function gives several results in, if any."""
    return getattr(torch.return_types, getattr(func, "__name__", ""), None)
