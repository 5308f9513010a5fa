"""PyTorch's memory as our arrays. Programs read and overwrite it where it lies."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints, Layout
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of
from anfold._core.runtime.backend import Backend
from anfold._core.runtime.memory import Buffer
from anfold._core.tensor.storage import Storage
from anfold._pytorch import private

OUR_DTYPES: dict[torch.dtype, dtypes.DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
THEIR_DTYPES = {ours: theirs for theirs, ours in OUR_DTYPES.items()}
LEAST_REUSED_BYTES = 64 << 10
MAPS = Path("/proc/self/maps")


class LentBuffer(Buffer):
    """The memory of `block`, a PyTorch tensor. It is not pinned, since a jitted call sees each use of that tensor."""

    __slots__ = ()
    lent = True

    def __init__(self, tensor: torch.Tensor, address: int, nbytes: int) -> None:
        self.block, self.address, self.nbytes, self.capacity, self.pins = tensor, address, nbytes, nbytes, 0

    def handed_over(self, backend: Backend) -> Buffer:
        heir, copy = LentBuffer(self.block, self.address, self.nbytes), backend.allocate(self.nbytes)
        backend.copy(copy.address, self.address, self.nbytes)
        self.block, self.address = copy, copy.address
        return heir


class LentStorage(Storage):
    """The storage of a tensor that PyTorch owns, and whose history only PyTorch can change."""

    __slots__ = ("source", "unversioned")
    source: torch.Tensor
    unversioned: int  # how many of its writes PyTorch would not count

    def will_follow(self) -> None:
        raise NotImplementedError("a write that a gradient must follow")


class Spares:
    """The memory of the gradients that a call has dropped, for its results.

    The C library would give it back to the system, and each page of the next gradients would then cost a fault.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[torch.dtype, Ints, Ints], list[torch.Tensor]] = {}

    def drop_gradient(self, owner: torch.Tensor) -> None:
        old: list[Any] = [owner.grad]
        owner.grad = None
        if _is_reusable(old[0]) and private.is_unheld(old):
            self._kept.setdefault((old[0].dtype, old[0].shape, old[0].stride()), []).extend(old)

    def empty(self, dtype: torch.dtype, shape: Ints, strides: Ints) -> torch.Tensor:
        kept = self._kept.get((dtype, shape, strides))
        return kept.pop() if kept else torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _is_reusable(tensor: Any) -> bool:
    """Whether a tensor is large, and otherwise as `torch.empty_strided` would make it."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.nbytes < LEAST_REUSED_BYTES:
        return False
    if not tensor.is_cpu or tensor.requires_grad or tensor.is_inference() or tensor.is_neg():
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() == tensor.nbytes and storage.resizable() and not storage.is_shared()


class Geometry(NamedTuple):
    meta: ArrayMeta
    layout: Layout | None  # as `Tensor._layout`
    nbytes: int  # from the first element to the end of the last


@functools.lru_cache(maxsize=8192)
def geometry(dtype: torch.dtype, shape: torch.Size, strides: Ints) -> Geometry:
    if dtype not in OUR_DTYPES:
        raise NotImplementedError(str(dtype))
    layout = Layout(tuple(shape), strides)
    meta = meta_of(OUR_DTYPES[dtype], layout)
    return Geometry(meta, None if layout.is_row_major() else layout, meta.byte_span()[1])


def lent(tensor: torch.Tensor) -> Array:
    meta, _, nbytes = geometry(tensor.dtype, tensor.shape, tensor.stride())
    return Array(LentBuffer(tensor, tensor.data_ptr(), nbytes), 0, meta)


def is_shared(tensor: torch.Tensor, storage: Any) -> bool:
    """Whether NumPy, or another library, may use the memory behind PyTorch's back.

    Such a storage cannot be resized. Nor can that of a parameter which was loaded by mapping a file, as `transformers`
    does, but no one else has that unless another tensor shares it.
    """
    if storage.resizable():
        return False
    if type(tensor) is not torch.nn.Parameter or private.other_holders(storage):
        return True
    if not hasattr(storage, "_anfold_mapped"):
        storage._anfold_mapped = _is_private_file_mapping(storage.data_ptr())
    return not storage._anfold_mapped


def _is_private_file_mapping(address: int) -> bool:
    for line in MAPS.read_bytes().splitlines() if MAPS.exists() else ():
        span, permissions, _, _, inode = line.split()[:5]
        start, end = span.split(b"-")
        if int(start, 16) <= address < int(end, 16):
            return inode != b"0" and permissions.endswith(b"p")
    return False
