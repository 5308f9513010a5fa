"""What a jitted function holds in the place of a result that has not been computed yet."""

from __future__ import annotations

import math
import operator
from typing import Any, NoReturn

import torch

from anfold._core.support.errors import error
from anfold._pytorch.arguments import tensors_in
from anfold._pytorch.memory import Form


class Slot:
    """One result on a path. Every call that takes the path gets a result of this shape, in this role.

    Making a tensor takes longer than all the rest of a matched call, so a slot hands out the same `tensor` each time,
    unless the function has kept that one.
    """

    __slots__ = ("device", "dtype", "number", "shape", "strides", "tensor")

    def __init__(
        self, number: int, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.number = number  # which grows along the path
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.tensor: Deferred | None = None

    @property
    def form(self) -> Form:
        return Form(self.shape, self.strides, self.dtype)


class Deferred(torch.Tensor):
    """A tensor with no memory. If it is kept until its piece runs, this very object turns into an ordinary tensor."""

    _slot: Slot
    _paths: Any = None  # its tree, unless it has failed to get a value or is the copy that C++ code has kept of one
    _gradient: torch.Tensor | None = None  # its `.grad`

    def __setattr__(self, name: str, value: Any) -> None:
        if self._paths is not None and not hasattr(torch.Tensor, name):  # the next call must not find this attribute
            self._paths.piece.let_go(self)
        super().__setattr__(name, value)

    # Models ask these questions more often than they compute, and PyTorch's way to a mode takes ten times as long.

    shape, dtype, device = (property(operator.attrgetter(f"_slot.{name}")) for name in ("shape", "dtype", "device"))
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
        """Compute the tensor first, since PyTorch shows this call to no mode."""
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
        trees = [each._paths for each in tensors_in((args, kwargs)) if type(each) is Deferred]
        if None in trees:
            return cls.__torch_function__(func, types, args, kwargs)
        return trees[0].piece.session.from_compiled_code(func, args, kwargs or {})


def refuse_compiled_code(what: str) -> NoReturn:
    raise error(RuntimeError, "jit", f"compiled code {what}. Call it in autograd.Function")


def make_real(arguments: Any) -> None:
    """Run whatever the deferred tensors among `arguments` wait for."""
    for tensor in tensors_in(arguments):
        if type(tensor) is Deferred and "_slot" not in vars(tensor):
            refuse_compiled_code("has kept a pending tensor")
        if type(tensor) is Deferred and (piece := tensor._paths and tensor._paths.piece):
            piece.session.read("code that jit does not see uses a tensor", piece)
        if type(tensor) is Deferred:
            raise error(RuntimeError, "jit", "this tensor has no value, since an op that it depends on has failed")
