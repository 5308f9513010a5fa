"""`copy`, `deepcopy` and pickling of tensors, their subclasses and the attributes that users put on them."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np

from anfold._core.differentiation.tape import frozen
from anfold._core.functions.exchange import values_of
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints, Layout
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.support.errors import error
from anfold._core.tensor.devices import resolve_device
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage

T = TypeVar("T", bound=Tensor)


def user_attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in Tensor.__annotations__}


def shallow_copy(x: T) -> T:
    copied = type(x)._alias(x).requires_grad_(x.requires_grad)
    vars(copied).update(user_attributes(x))
    return copied


def deep_copy(x: T, memo: dict[int, Any]) -> T:
    """Tensors that shared elements and are copied together share their copy."""
    if not x.is_leaf:
        raise error(
            RuntimeError, "deepcopy", "only leaf tensors support it, and this one was computed. Detach it first"
        )
    copied = memo[id(x)] = type(x)._alias(x)
    if id(x._storage) not in memo:
        memo[id(x._storage)] = Storage(frozen(x._storage.read()))  # the first write to either side makes the real copy
    copied._storage = memo[id(x._storage)]
    copied.requires_grad_(x.requires_grad)
    copied.grad = copy.deepcopy(x.grad, memo)
    vars(copied).update(copy.deepcopy(user_attributes(x), memo))
    return copied


def rebuild_tensor(
    cls: type[T],
    dtype: DType,
    shape: Ints,
    elements: bytes,
    requires_grad: bool,
    device: str = "cpu",
    order: Ints | None = None,
) -> T:
    """What a pickle calls to make a tensor of the class `cls`, from the bytes of its `elements` in row-major order.

    `order` lists the axes from the greatest stride to the least, unless the strides are row-major.
    """
    stored = Tensor._wrap(copy_from_numpy(np.frombuffer(elements, dtype.numpy).reshape(shape)))
    tensor = cls._alias(stored._placed(resolve_device(device)))
    tensor._layout = None if order is None else Layout.dense(shape, order)
    return tensor.requires_grad_(requires_grad)


def reduce(x: Tensor) -> tuple[Any, ...]:
    order = tuple(x._logical_layout().order())
    contents = type(x), x._dtype, x._shape, values_of(x, "pickle").tobytes(), x.requires_grad
    placement = x._device.name, None if Layout.dense(x._shape, order).is_row_major() else order
    return rebuild_tensor, contents + placement, user_attributes(x) or None
