"""What a tensor is beyond its public attributes, and ways to make one."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

_C: Any = torch._C
_T: Any = torch.Tensor

memoryless: Any = _T._make_wrapper_subclass  # a tensor with a shape, strides and a dtype, and no elements
increment_versions = _C._increment_version
is_view = _T._is_view
has_storage = _C._has_storage
address_of = operator.attrgetter("_cdata")  # of the object in C++ behind a tensor or a storage
exchange_contents = _C._swap_tensor_impl


def become(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Make the deferred `tensor` stand for `other`, which must not be used again."""
    exchange_contents(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    for name in ("_slot", "_paths", "_gradient"):
        vars(tensor).pop(name, None)
    return tensor


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that always has the version of this one, and keeps neither its elements nor its history alive."""
    counter = tensor.detach()
    if not counter.is_inference():
        counter.data = counter.new_empty(0)
    return counter


def is_cut_off(tensor: Any) -> bool:
    """Whether it is a view, taken under `no_grad`, of a tensor that requires grad. It says so too, but gets none."""
    try:
        return tensor._is_view() and tensor._base.requires_grad and tensor.is_leaf  # type: ignore[no-any-return]
    except RuntimeError:  # PyTorch refuses to look at the history of such a view once it has been written
        return True


def memory_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def plain(gradient: torch.Tensor) -> torch.Tensor:
    """The same gradient with ordinary elements in memory. The engine also has lazy zeros, negations and conjugates."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() or gradient.is_neg() or gradient.is_conj() else gradient


def tensor_at(address: int, device: torch.device, dtype: torch.dtype, nbytes: int, *layout: Any) -> torch.Tensor:
    """A tensor of this shape and these strides on memory that it does not own."""
    storage = _C._construct_storage_from_data_pointer(address, device, nbytes)
    return _C.TensorBase.set_(torch.empty(0, dtype=dtype, device=device), storage, 0, *layout)  # type: ignore[no-any-return]


def is_in_memory(tensor: Any) -> bool:
    """Whether its elements lie in a storage as they are, which those of a sparse or lazily negated one do not."""
    try:
        tensor.stride(), tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def is_like_new(tensor: Any) -> bool:
    """Whether autograd treats it as it does a tensor from `torch.empty`."""
    return not (tensor.requires_grad or tensor.is_inference() or tensor._is_view())


def guard_for(tensor: torch.Tensor) -> Any:
    """Its `check(other)` says whether that has the same class, dtype, shape, strides, device and flags.

    Tensors that are alike share a guard, which then stays in the processor's cache.
    """
    shared = _guard_like(tensor.shape, tensor.requires_grad)
    guard = shared[0]
    if guard is None or not guard.check(tensor):
        guard = shared[0] = _C._dynamo.guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard


@functools.lru_cache(maxsize=256)
def _guard_like(shape: torch.Size, requires_grad: bool) -> list[Any]:
    return [None]
