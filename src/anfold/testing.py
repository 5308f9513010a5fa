"""Assertions for tests of code that uses tensors."""

from collections import abc as _abc
from typing import Any as _Any

from anfold._core.functions import api as _api

__all__ = ["assert_close"]

# PyTorch's relative tolerances. Floats also get an absolute one, and other dtypes must be equal.
_RELATIVE = {_api.float16: 1e-3, _api.bfloat16: 1.6e-2, _api.float32: 1.3e-6, _api.float64: 1e-7}


def _pairs(actual: _Any, expected: _Any, path: str) -> _abc.Iterator[tuple[_api.Tensor, _api.Tensor, str]]:
    if isinstance(actual, _abc.Mapping) and isinstance(expected, _abc.Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(f"The keys differ{path and ' at ' + path}: {list(actual)} and {list(expected)}")
        for key in actual:
            yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        if len(actual) != len(expected):
            raise AssertionError(f"The lengths differ{path and ' at ' + path}: {len(actual)} and {len(expected)}")
        for place, pair in enumerate(zip(actual, expected)):
            yield from _pairs(*pair, f"{path}[{place}]")
    elif actual is not None or expected is not None:
        dtype = _api.float64 if float in (type(actual), type(expected)) else None
        yield _api.as_tensor(actual, dtype).detach(), _api.as_tensor(expected, dtype).detach(), path


def _mismatch(
    actual: _api.Tensor, expected: _api.Tensor, rtol: float | None, atol: float | None, equal_nan: bool
) -> str:
    if rtol is None or atol is None:
        floats = [tensor.dtype for tensor in (actual, expected) if tensor.is_floating_point()]
        rtol = max((_RELATIVE[dtype] for dtype in floats), default=0.0)
        atol = max((1e-7 if dtype is _api.float64 else 1e-5 for dtype in floats), default=0.0)
    dtype = _api.promote_types(actual.dtype, expected.dtype)
    actual, expected = actual.to(dtype), expected.to(actual.device, dtype)
    apart = ~actual.isclose(expected, rtol, atol, equal_nan) if rtol or atol or equal_nan else actual != expected
    if not apart.any():
        return ""
    gaps = (actual.double() - expected.double()).abs().masked_fill(~apart, 0)
    return (
        f"{int(apart.sum())} of {apart.numel()} elements are not close. "
        f"The greatest difference is {float(gaps.max()):.6g} (rtol={rtol}, atol={atol})"
    )


def assert_close(
    actual: _Any,
    expected: _Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_stride: bool = False,
    msg: str | _abc.Callable[[str], str] | None = None,
) -> None:
    """Assert that tensors, arrays or numbers, or sequences and mappings of them, are close.

    Close means `|actual - expected| <= atol + rtol * |expected|`. Give both tolerances, or neither for those of the
    dtype; integers must then be equal. With `equal_nan`, NaN matches NaN. Shapes must agree, and devices, dtypes and
    strides as the `check_` flags say. `msg` replaces the message, or is a function from it to a new one.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    for got, want, path in _pairs(actual, expected, ""):
        traits = {
            "shapes": (got.shape, want.shape),
            "dtypes": (got.dtype, want.dtype) if check_dtype else None,
            "devices": (got.device, want.device) if check_device else None,
            "strides": (got.stride(), want.stride()) if check_stride else None,
        }
        unlike = [
            f"The {name} differ: {pair[0]} and {pair[1]}"
            for name, pair in traits.items()
            if pair and pair[0] != pair[1]
        ]
        if found := unlike[0] if unlike else _mismatch(got, want, rtol, atol, equal_nan):
            found += f", at {path}" if path else ""
            raise AssertionError(found if msg is None else msg if isinstance(msg, str) else msg(found))
