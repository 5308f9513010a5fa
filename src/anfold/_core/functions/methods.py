"""The attributes, operators and protocols of `Tensor`. Importing this module puts them, and its methods, on it."""

# `self` is always a Tensor, which type checkers know only as a subclass of `Methods`.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anfold._core.functions import arithmetic, comparison, copying, dlpack, exchange, printing, shapes, subscripts
from anfold._core.functions.creation import as_tensor, from_sizes_or_data
from anfold._core.functions.function_methods import FunctionMethods as Functions
from anfold._core.functions.gradients import GradientMethods
from anfold._core.functions.in_place_methods import InPlaceMethods as InPlace
from anfold._core.functions.operators import direct, forward, reflected
from anfold._core.functions.properties import Size
from anfold._core.ir.dtypes import DType
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.support.errors import error
from anfold._core.tensor import devices
from anfold._core.tensor.handle import Tensor as Tensor
from anfold._core.tensor.promotion import defaults


class Methods(Functions, InPlace, GradientMethods):
    def __new__(cls, *args: Any, device: devices.DeviceLike | None = None) -> Self:
        """`Tensor(*sizes)` or `Tensor(data)`, in the default dtype; or `Tensor(tensor)`, a view."""
        dtype = args[0]._dtype if len(args) == 1 and isinstance(args[0], Tensor) else defaults.dtype
        tensor: Any = from_sizes_or_data(dtype, *args, device=device)
        tensor.__class__ = cls
        return tensor  # type: ignore[no-any-return]

    layout = devices.strided
    is_sparse = is_meta = False

    @property
    def device(self: Tensor) -> devices.device:
        return devices.public_device(self._device)

    @property
    def is_cuda(self: Tensor) -> bool:
        return self._device is CUDA

    @property
    def is_cpu(self: Tensor) -> bool:
        return self._device is CPU

    def get_device(self: Tensor) -> int:
        return -1 if self.device.index is None else self.device.index

    @property
    def shape(self: Tensor) -> Size:
        return Size(self._type.shape)  # type: ignore[arg-type]

    @property
    def dtype(self: Tensor) -> DType:
        return self._type.dtype

    @property
    def ndim(self: Tensor) -> int:
        return len(self._type.shape)

    @property
    def itemsize(self: Tensor) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self: Tensor) -> int:
        return self._type.nbytes

    @property
    def T(self: Tensor) -> Tensor:
        """All axes reversed."""
        return shapes.permute(self, *reversed(range(len(self._shape))))

    @property
    def mT(self: Tensor) -> Tensor:
        """The last two axes swapped."""
        return shapes.adjoint(self)

    @property
    def real(self: Tensor) -> Tensor:
        return self

    def new(self: Tensor, *args: Any, device: devices.DeviceLike | None = None) -> Tensor:
        """Like the constructor, with this tensor's dtype and device."""
        return from_sizes_or_data(self._dtype, *args, device=self.device if device is None else device)

    __add__ = direct(arithmetic.ADD, arithmetic.add)
    __radd__ = reflected(arithmetic.add)
    __iadd__ = forward(InPlace.add_)
    __sub__ = direct(arithmetic.SUB, arithmetic.sub)
    __rsub__ = reflected(arithmetic.sub)
    __isub__ = forward(InPlace.sub_)
    __mul__ = __rmul__ = direct(arithmetic.MUL, arithmetic.mul)
    __imul__ = forward(InPlace.mul_)
    __truediv__ = direct(arithmetic.DIV, arithmetic.div)
    __rtruediv__ = reflected(arithmetic.div)
    __itruediv__ = forward(InPlace.div_)
    __floordiv__ = forward(arithmetic.floor_divide)
    __rfloordiv__ = reflected(arithmetic.floor_divide)
    __ifloordiv__ = forward(InPlace.floor_divide_)
    __mod__ = forward(arithmetic.remainder)
    __rmod__ = reflected(arithmetic.remainder)
    __imod__ = forward(InPlace.remainder_)
    __pow__ = forward(arithmetic.pow)
    __rpow__ = reflected(arithmetic.pow)
    __ipow__ = forward(InPlace.pow_)
    __matmul__ = forward(Functions.matmul)
    __rmatmul__ = reflected(Functions.matmul)
    __and__ = __rand__ = forward(comparison.bitwise_and)
    __iand__ = forward(InPlace.bitwise_and_)
    __or__ = __ror__ = forward(comparison.bitwise_or)
    __ior__ = forward(InPlace.bitwise_or_)
    __xor__ = __rxor__ = forward(comparison.bitwise_xor)
    __ixor__ = forward(InPlace.bitwise_xor_)
    __lshift__ = forward(comparison.bitwise_left_shift)
    __rlshift__ = reflected(comparison.bitwise_left_shift)
    __ilshift__ = forward(InPlace.bitwise_left_shift_)
    __rshift__ = forward(comparison.bitwise_right_shift)
    __rrshift__ = reflected(comparison.bitwise_right_shift)
    __irshift__ = forward(InPlace.bitwise_right_shift_)
    __eq__ = forward(comparison.eq)  # type: ignore[assignment]
    __ne__ = forward(comparison.ne)  # type: ignore[assignment]
    __lt__ = forward(comparison.lt)
    __le__ = forward(comparison.le)
    __gt__ = forward(comparison.gt)
    __ge__ = forward(comparison.ge)
    __hash__ = object.__hash__
    __neg__ = Functions.neg
    __pos__ = Functions.positive
    __abs__ = Functions.abs
    __invert__ = Functions.bitwise_not

    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem

    def __repr__(self: Tensor) -> str:
        return printing.describe(self)

    def __len__(self: Tensor) -> int:
        if not self._shape:
            raise error(TypeError, "len", "a 0-d tensor has no length")
        return self._shape[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        if not self._shape:
            raise error(TypeError, "iter", "iteration over a 0-d tensor")
        return iter(self.unbind())

    def __reversed__(self: Tensor) -> Tensor:
        return self.flip(0)

    def __contains__(self: Tensor, element: Any) -> bool:
        return bool(comparison.eq(self, element).any())

    def __bool__(self: Tensor) -> bool:
        return bool(exchange.number_of(self, "bool"))

    def __int__(self: Tensor) -> int:
        return int(exchange.number_of(self, "int", ValueError))

    def __float__(self: Tensor) -> float:
        return float(exchange.number_of(self, "float", ValueError))

    __index__ = exchange.as_index
    __format__ = printing.formatted
    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __reduce__ = copying.reduce

    __array_priority__ = 1000  # so that NumPy leaves `array * tensor` to the tensor
    __dlpack__ = dlpack.to_dlpack

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        return dlpack.dlpack_device(self._device)

    def __array__(self: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(exchange.numpy(self), dtype, copy=copy)

    def __array_wrap__(self, array: NDArray[Any], context: Any = None, return_scalar: bool = False) -> Tensor:
        return as_tensor(array)


for _class in reversed(Methods.__mro__[:-1]):
    for _name, _member in vars(_class).items():
        if _name not in ("__dict__", "__doc__", "__module__", "__weakref__", "__annotations__", "__qualname__"):
            setattr(Tensor, _name, _member)
Tensor.__module__ = "anfold"
