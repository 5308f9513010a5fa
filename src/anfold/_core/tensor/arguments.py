"""The checks of the public functions' arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from anfold._core.ir import dtypes, extents
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.support.errors import error
from anfold._core.support.settings import MAX_ELEMENTS, MAX_RANK
from anfold._core.tensor.handle import Tensor

Dims: TypeAlias = int | Sequence[int]


class BadValueError(ValueError, RuntimeError):
    """For input that PyTorch refuses with either base class, depending on the op."""


PYTHON_DTYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


def check_storable(result: Tensor, target: Tensor, resizable: bool = False) -> None:
    """Refuse a result that `target` cannot take without changing its shape or losing a kind of number."""
    if result._shape != target._shape and not (resizable and 0 in target._shape):
        raise refuse(f"a result of {list(result._shape)} does not fit into the written tensor of {list(target._shape)}")
    if result._dtype.kind > target._dtype.kind:
        raise refuse(f"result type {result._dtype.name} can't be cast to the written tensor's {target._dtype.name}")


def refuse(message: str, kind: type[Exception] = RuntimeError) -> Exception:
    """The exception for bad input. `public` puts the name of the user's op on it."""
    return error(kind, "anfold", message)


def integer(value: Any, what: str) -> int:
    if value.__class__ is int:  # unlike `type`, this also holds for the sizes that a recipe records
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise refuse(f"{what} must be an int, got {type(value).__name__}", TypeError)
    return operator.index(value)


def integers(values: Any, what: str) -> Ints:
    """One int or a sequence of them, given whole or spread over a function's arguments."""
    if not isinstance(values, tuple | list):
        return (integer(values, what),)
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    return tuple([value if type(value) is int else integer(value, what) for value in values])


def axis_of(dim: int, rank: int) -> int:
    """`dim` counted from the front. A 0-d tensor accepts what a 1-d one does."""
    if type(dim) is not int:
        dim = integer(dim, "dim")
    rank = rank or 1
    if not -rank <= dim < rank:
        raise refuse(f"dimension out of range (expected to be in [{-rank}, {rank - 1}], but got {dim})", IndexError)
    return dim % rank


def axes_of(dims: Any, rank: int) -> Ints:
    """Distinct axes, in the order given."""
    axes = tuple([axis_of(dim, rank) for dim in integers(dims, "dim")])
    if len(set(axes)) != len(axes):
        raise refuse(f"a dimension appears more than once in {list(integers(dims, 'dim'))}")
    return axes


def reduced_axes(dims: Dims | None, rank: int) -> Ints:
    """The sorted axes that a reduction removes: all of them if none is named."""
    axes = () if dims is None else axes_of(dims, rank)
    return tuple(sorted(axes)) if axes and rank else tuple(range(rank))


def check_limits(shape: Ints) -> Ints:
    if len(shape) > MAX_RANK:
        raise refuse(f"a tensor can have at most {MAX_RANK} dimensions, got {len(shape)}")
    if (math.prod(shape) or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise refuse(f"a tensor can have at most {MAX_ELEMENTS:,} elements, got the shape {list(shape)}")
    return shape


def shape_of(sizes: Any) -> Ints:
    shape = integers(sizes, "a size")
    if shape and min(shape) < 0:
        raise refuse(f"sizes cannot be negative, got {list(shape)}")
    return check_limits(shape)


def joint_shape(*shapes: Ints, kind: type[Exception] = RuntimeError) -> Ints:
    """The shape that all of `shapes` broadcast to."""
    joined: extents.Shape | None = ()
    for shape in shapes:
        joined = extents.broadcast_shapes(shape, joined or ())
        if joined is None:
            raise refuse(f"shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast", kind)
    return check_limits(cast("Ints", joined))


def with_extent(shape: Ints, axis: int, *new: int) -> Ints:
    """`shape` with the extents `new` in the place of `axis`."""
    return (*shape[:axis], *new, *shape[axis + 1 :])


def dtype_of(dtype: Any, default: DType | None = None) -> DType:
    if type(dtype) is DType:
        return dtype
    if dtype is None and default is not None:
        return default
    if dtype in (bool, int, float):
        return PYTHON_DTYPES[dtype]
    raise refuse(f"dtype must be an anfold.dtype, got {dtype!r}", TypeError)


def tensors_of(tensors: Any) -> Sequence[Tensor]:
    if not isinstance(tensors, tuple | list):
        raise refuse(f"expected a list or tuple of tensors, got {type(tensors).__name__}", TypeError)
    if not tensors:
        raise refuse("expected at least one tensor", BadValueError)
    return tensors


def check_floating(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor._type.dtype.is_floating_point:
            raise refuse(f"expected a floating-point tensor, got {tensor._dtype.name}")


def check_same_dtype(*tensors: Tensor) -> None:
    if any(tensor._dtype is not tensors[0]._dtype for tensor in tensors):
        raise refuse(f"expected tensors of one dtype, got {' and '.join(tensor._dtype.name for tensor in tensors)}")


def check_rank(tensor: Tensor, least: int, most: int = MAX_RANK) -> None:
    if not least <= len(tensor._shape) <= most:
        wanted = least if least == most else f"at least {least}" if most == MAX_RANK else f"{least} to {most}"
        raise refuse(f"expected a tensor of {wanted} dimensions, got the shape {list(tensor._shape)}")


def check_choice(value: object, what: str, choices: Sequence[object]) -> None:
    if value not in choices:
        raise refuse(f"{what} must be one of {', '.join(map(repr, choices))}, got {value!r}")
