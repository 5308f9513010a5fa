"""What a jitted function holds in the place of a result that has not been computed yet."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from anfold._core.support.errors import error

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


class RefusedError(Exception):
    """Anfold does not compile this call, so PyTorch has to make it. The message says why.

    A call is `harmless` if it is known to write to none of its operands.
    """

    def __init__(self, reason: str = "", harmless: bool = False) -> None:
        super().__init__(reason)
        self.harmless = harmless


class Slot:
    """One result on a path. Every call that takes the path gets a result of this shape, in this role."""

    __slots__ = ("device", "dtype", "shape", "strides")

    def __init__(self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device


class Deferred(torch.Tensor):
    """A tensor with no memory. When its piece has run, this very object turns into an ordinary tensor."""

    _slot: Slot
    _piece: Any = None  # which stays None for the copy that C++ code makes of a deferred tensor that it keeps
    _gradient: torch.Tensor | None = None  # its `.grad`

    # Models ask these questions more often than they compute, and PyTorch's way to a mode takes ten times as long.

    shape = property(lambda self: self._slot.shape)
    dtype = property(lambda self: self._slot.dtype)
    device = property(lambda self: self._slot.device)
    ndim = property(lambda self: len(self._slot.shape))
    is_sparse = is_nested = property(lambda self: False)

    def dim(self) -> int:
        return len(self._slot.shape)

    def numel(self) -> int:
        return math.prod(self._slot.shape)

    def size(self, dim: int | None = None) -> Any:
        shape = self._slot.shape
        if dim is None:
            return shape
        return shape[dim] if type(dim) is int and -len(shape) <= dim < len(shape) else super().size(dim)

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch shows this call to no mode."""
        make_real(self)
        return self.as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where the mode of the jitted call is not, as in another thread."""
        make_real((args, kwargs))
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, past the point at which PyTorch would have recorded a gradient."""
        pieces = [each._piece for each in tensors_in((args, kwargs)) if type(each) is Deferred]
        if None in pieces:
            refuse_compiled_code("has kept a pending tensor")
        return pieces[0].session.from_compiled_code(func, args, kwargs or {})


def refuse_compiled_code(what: str) -> NoReturn:
    raise error(RuntimeError, "jit", f"compiled code {what}. Call it in autograd.Function")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an argument, which may be made of lists, tuples, dicts and slices."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)
    elif type(value) is slice:
        yield from tensors_in((value.start, value.stop, value.step))


def make_real(arguments: Any) -> None:
    """Run whatever the deferred tensors among `arguments` wait for."""
    for tensor in tensors_in(arguments):
        if type(tensor) is Deferred:
            if tensor._piece is None:
                refuse_compiled_code("has kept a pending tensor")
            tensor._piece.session.read("code that jit does not see uses a tensor", tensor._piece)
        if type(tensor) is Deferred:
            raise error(RuntimeError, "jit", "this tensor has no value, since an op that it depends on has failed")
