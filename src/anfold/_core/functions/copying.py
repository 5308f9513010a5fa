"""`copy`, `deepcopy` and pickling of tensors, their subclasses and the attributes that users put on them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from anfold._core.differentiation.tape import frozen
from anfold._core.functions.exchange import values_of
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints, Layout
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.runtime.device import CUDA
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage

T = TypeVar("T", bound=Tensor)


def user_attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in Tensor.__annotations__}


def shallow_copy(x: T) -> T:
    twin = type(x)._alias(x).requires_grad_(x.requires_grad)
    vars(twin).update(user_attributes(x))
    return twin


def deep_copy(x: T, memo: dict[int, Any]) -> T:
    """Tensors that shared elements and are copied together share their copy."""
    if not x.is_leaf:
        raise error(
            RuntimeError, "deepcopy", "only leaf tensors support it, and this one was computed. Detach it first"
        )
    twin = memo[id(x)] = type(x)._alias(x)
    if id(x._storage) not in memo:
        memo[id(x._storage)] = Storage(frozen(x._storage.read()))  # the first write to either side makes the real copy
    twin._storage = memo[id(x._storage)]
    twin.requires_grad_(x.requires_grad)
    twin.grad = copy.deepcopy(x.grad, memo)
    vars(twin).update(copy.deepcopy(user_attributes(x), memo))
    return twin


def rebuild(cls: type[T], dtype: DType, shape: Ints, elements: bytes, requires_grad: bool) -> T:
    """What a pickle calls. Its name and arguments must stay as they are."""
    return cls._wrap(copy_from_numpy(np.frombuffer(elements, dtype.numpy).reshape(shape))).requires_grad_(requires_grad)


def rebuild_on_gpu(cls: type[T], dtype: DType, shape: Ints, elements: bytes, requires_grad: bool) -> T:
    """As `rebuild`, and as lasting."""
    return cls._alias(rebuild(cls, dtype, shape, elements, False)._placed(CUDA)).requires_grad_(requires_grad)


def rebuild_in_order(order: Ints, build: Callable[..., T], *arguments: Any) -> T:
    """What `build` gives, with its strides in that order. As lasting as `rebuild`."""
    tensor = build(*arguments)
    tensor._layout = Layout.dense(tensor._shape, order)
    return tensor


def reduce(x: Tensor) -> tuple[Any, ...]:
    arguments = type(x), x._dtype, x._shape, values_of(x, "pickle").tobytes(), x.requires_grad
    build, order = rebuild_on_gpu if x._device is CUDA else rebuild, tuple(x._logical_layout().order())
    if Layout.dense(x._shape, order).is_row_major():
        return build, arguments, user_attributes(x) or None
    return rebuild_in_order, (order, build, *arguments), user_attributes(x) or None
