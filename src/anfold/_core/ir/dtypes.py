"""Element types."""

import enum
import functools
import importlib
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anfold._core.support.sizes import pure

Number = bool | int | float


class Kind(enum.IntEnum):
    """Ordered so that promotion moves upwards."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


def _ml_dtypes() -> Any:
    """It gives NumPy a bfloat16. Some releases take longer to import than all of Anfold, so it waits for first use."""
    return importlib.import_module("ml_dtypes")


class DType:
    """An element type. There is one instance of each, so they compare by identity."""

    __slots__ = ("_numpy", "is_floating_point", "is_signed", "itemsize", "kind", "name")
    is_complex = False

    def __init__(self, name: str, kind: Kind, scalar_type: type | None) -> None:
        self.name = name
        self.kind = kind
        self._numpy: np.dtype[Any] | None = None if scalar_type is None else np.dtype(scalar_type)  # None: bfloat16
        self.itemsize = 2 if self._numpy is None else self._numpy.itemsize
        self.is_floating_point = kind is Kind.FLOAT
        self.is_signed = name not in ("bool", "uint8")

    @property
    def numpy(self) -> np.dtype[Any]:
        """The same type in NumPy."""
        if self._numpy is None:
            self._numpy = np.dtype(_ml_dtypes().bfloat16)
        return self._numpy

    def __repr__(self) -> str:
        return f"anfold.{self.name}"

    def __reduce__(self) -> str:
        return self.name  # pickled as the global of that name, such as `anfold.float32`


bool_ = DType("bool", Kind.BOOL, np.bool_)
uint8 = DType("uint8", Kind.INTEGER, np.uint8)
int8 = DType("int8", Kind.INTEGER, np.int8)
int16 = DType("int16", Kind.INTEGER, np.int16)
int32 = DType("int32", Kind.INTEGER, np.int32)
int64 = DType("int64", Kind.INTEGER, np.int64)
float16 = DType("float16", Kind.FLOAT, np.float16)
bfloat16 = DType("bfloat16", Kind.FLOAT, None)
float32 = DType("float32", Kind.FLOAT, np.float32)
float64 = DType("float64", Kind.FLOAT, np.float64)

HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
INTEGERS = frozenset({uint8, int8, int16, int32, int64})
BITS = INTEGERS | {bool_}
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | {bool_}


class _ByNumpy(Mapping[np.dtype[Any], DType]):
    """Our types by NumPy's. A search asks for NumPy's bfloat16 only when it is given a type of that name."""

    def __init__(self) -> None:
        self._known = {dtype.numpy: dtype for dtype in ALL - {bfloat16}}

    def __getitem__(self, key: np.dtype[Any]) -> DType:
        if key not in self._known and key.name == bfloat16.name:
            self._known[bfloat16.numpy] = bfloat16
        return self._known[key]

    def __iter__(self) -> Iterator[np.dtype[Any]]:
        return (dtype.numpy for dtype in ALL)

    def __len__(self) -> int:
        return len(ALL)


BY_NUMPY = _ByNumpy()


def dtype_named(name: str) -> DType:
    """Pickles from version 0.1.0 call this, so it must keep its name and module."""
    return next(dtype for dtype in ALL if dtype.name == name)


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return float32 if dtype in HALVES else dtype


def extremes(dtype: DType) -> tuple[Number, Number]:
    """The values below and above all others."""
    if dtype.kind is Kind.INTEGER:
        limits = np.iinfo(dtype.numpy)
        return limits.min, limits.max
    return (-math.inf, math.inf) if dtype.is_floating_point else (False, True)


def float_limits(dtype: DType) -> Any:
    """NumPy's `finfo` of a floating-point type."""
    return (_ml_dtypes() if dtype is bfloat16 else np).finfo(dtype.numpy)


def identity_of(function: str, dtype: DType) -> Number:
    """What a reduction with the loop function `function` starts from."""
    lowest, highest = extremes(dtype)
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[function]


@pure
def encode(number: Number, dtype: DType) -> bytes:
    """The bits of `number` as a `dtype`. Integers wrap, and floats overflow to infinity."""
    if dtype.kind is Kind.INTEGER:
        return (int(number) % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")
    return _rounded(struct.pack("d", float(number)), dtype)


@functools.lru_cache(maxsize=1024)
def _rounded(double: bytes, dtype: DType) -> bytes:
    with np.errstate(over="ignore"):
        return np.frombuffer(double).astype(dtype.numpy).tobytes()


@pure
@functools.lru_cache(maxsize=1024)
def decode(bits: bytes, dtype: DType) -> Number:
    number: Number = np.frombuffer(bits, dtype.numpy).item()
    return number
