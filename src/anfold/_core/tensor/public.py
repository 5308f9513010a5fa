"""`public`: what every function with a PyTorch name has in common."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from anfold._core.differentiation.mode import mode
from anfold._core.support.errors import MixedDevicesError, error
from anfold._core.support.foreign import name_libraries, type_name
from anfold._core.tensor.arguments import BadValueError, check_storable, refuse
from anfold._core.tensor.autocasting import call_autocast
from anfold._core.tensor.handle import Tensor

F = TypeVar("F", bound=Callable[..., Any])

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
    names, variadic, keywords = inspect.getargs(function.__code__)  # a whole signature would slow the import
    takes_dtype = "dtype" in names[function.__code__.co_argcount :] or keywords == "options"
    special = frozenset({"out", variadic, *SYNONYMS})

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if mode.autocast is not None:
            return call_autocast(mode.autocast, name, call, args, kwargs)
        try:
            if not kwargs:
                return function(*args)
            if not special.isdisjoint(kwargs):
                if takes_dtype and kwargs.get("dtype") is None and isinstance(kwargs.get("out"), Tensor):
                    kwargs["dtype"] = kwargs["out"]._dtype
                return _call_with_keywords(function, name, variadic, args, kwargs)
            return function(*args, **kwargs)
        except AttributeError as failure:
            if isinstance(failure.obj, Tensor) or not _is_tensor_attribute(failure.name or ""):
                raise
            raise error(TypeError, name, f"expected a tensor, got {type_name(failure.obj)}") from None
        except RENAMED_ERRORS as failure:
            if type(failure) in RENAMED_ERRORS:
                message = name_libraries(ERROR_FRAME.sub("", str(failure)), [*args, *kwargs.values()])
                failure.args = error(RuntimeError, name, message).args
            raise

    call.__name__ = call.__qualname__ = name
    call.__module__ = "anfold"  # where pickle finds it
    return cast("F", call)


def replayable(function: F) -> F:
    """Lets `jit` skip a call whose like it has seen at the same place of a path.

    The function must call no user code, and must depend only on its arguments, the grad and autocast modes and the
    default dtype. Of a tensor it may look at the type, device and strides, and in grad mode at `requires_grad`.
    A call that writes, draws, slices or gives a view is never skipped.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = mode.trace
        return function(*args, **kwargs) if trace is None else trace.replay(function, args, kwargs)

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
        if source._grad_edge() is not None:
            raise refuse("out= does not support differentiation, but an argument requires grad")
        check_storable(source, target, resizable=True)
    for source, target in zip(results, targets):
        if target._shape != source._shape:
            target.data = source.to(target._dtype, copy=True)
        else:
            target._assign(source.to(target._dtype), name)
    return result._make(targets) if hasattr(result, "_make") else out
