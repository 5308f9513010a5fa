"""How the public functions take their arguments, and how they report bad ones."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from anfold._core.differentiation.mode import mode
from anfold._core.frontend.autocasting import call_autocast
from anfold._core.frontend.tensor import Tensor
from anfold._core.ir import dtypes, extents
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.support.errors import MixedDevicesError, error
from anfold._core.support.settings import MAX_ELEMENTS, MAX_RANK

Dims: TypeAlias = int | Sequence[int]
F = TypeVar("F", bound=Callable[..., Any])


class BadValueError(ValueError, RuntimeError):
    """For input that PyTorch refuses with either base class, depending on the op."""


PYTHON_DTYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}
SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
# Other kinds come from checks inside kernels, which name the user's op themselves, as they must under jit.
RENAMED_ERRORS = (
    RuntimeError,
    TypeError,
    ValueError,
    IndexError,
    NotImplementedError,
    OverflowError,
    BadValueError,
    MixedDevicesError,
)
ERROR_FRAME = re.compile(r"^[\w.]+: |^[\w.<>]+\(\) |\n  at .*$")  # an earlier name, ours or Python's, and line


def public(function: F, name: str = "") -> F:
    """Give a function what all of PyTorch's have: `out=`, NumPy's keywords, autocast, and errors with its name.

    The outermost name wins, so public functions can be built from each other and from `refuse`.
    """
    name = name or function.__name__
    spec = inspect.getfullargspec(function)
    variadic, takes_dtype = spec.varargs, "dtype" in spec.kwonlyargs or spec.varkw == "options"
    special = frozenset({"out", variadic, *SYNONYMS})

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if mode.autocast is not None:
            return call_autocast(mode.autocast, name, call, args, kwargs)
        try:
            if kwargs and not special.isdisjoint(kwargs):
                if takes_dtype and kwargs.get("dtype") is None and isinstance(kwargs.get("out"), Tensor):
                    kwargs["dtype"] = kwargs["out"]._dtype
                return _call_with_keywords(function, name, variadic, args, kwargs)
            return function(*args, **kwargs)
        except AttributeError as failure:
            if isinstance(failure.obj, Tensor) or not _is_tensor_attribute(failure.name or ""):
                raise
            raise error(TypeError, name, f"expected a tensor, got {type(failure.obj).__name__}") from None
        except RENAMED_ERRORS as failure:
            if type(failure) in RENAMED_ERRORS:
                failure.args = error(RuntimeError, name, ERROR_FRAME.sub("", str(failure))).args
            raise

    call.__name__ = call.__qualname__ = name
    call.__module__ = "anfold"  # where pickle finds it
    return cast("F", call)


def _is_tensor_attribute(name: str) -> bool:
    return hasattr(Tensor, name) or name in Tensor.__annotations__


def _call_with_keywords(
    function: Callable[..., Any], name: str, variadic: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    out = kwargs.pop("out", None)
    if variadic in kwargs:
        args = (*([kwargs.pop("input")] if "input" in kwargs else []), *args, kwargs.pop(variadic))
    result = function(*args, **{SYNONYMS.get(key, key): value for key, value in kwargs.items()})
    if out is None:
        return result
    results, targets = (each if isinstance(each, tuple | list) else [each] for each in (result, out))
    if len(results) != len(targets):
        raise refuse(f"out= needs {len(results)} tensors, got {len(targets)}", TypeError)
    for source, target in zip(results, targets):
        if source._history() is not None:
            raise refuse("out= does not support differentiation, but an argument requires grad")
        check_storable(source, target, resizable=True)
    for source, target in zip(results, targets):
        if target._shape != source._shape:
            target.data = source.to(target._dtype, copy=True)
        else:
            target._assign(source.to(target._dtype), name)
    return result._make(targets) if hasattr(result, "_make") else out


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
    if type(value) is int:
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
