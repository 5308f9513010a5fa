"""Asks the interpreter who else holds an object. Every use of a reference count is in this file.

An array is overwritten, and a result of `jit` is left uncomputed, only if nothing else holds it, so a wrong count gives
wrong numbers. Interpreters differ in how many references a call adds. Each function here therefore compares with what
the very same code counted for an object that had no other holder, and all are tried out when they are imported.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

K = TypeVar("K")


def _counts(holder: Any) -> tuple[int, int]:
    return sys.getrefcount(holder.value), sys.getrefcount(holder.value.buffer)


def _counts_at(arrays: list[Any], place: int) -> tuple[int, int]:
    return sys.getrefcount(arrays[place]), sys.getrefcount(arrays[place].buffer)


def _counts_in(values: Mapping[Any, object]) -> Iterator[int]:
    return map(sys.getrefcount, values.values())


def holds_alone(holder: Any) -> bool:
    """Whether nothing but `holder` refers to its `value`, an array, and nothing but that array to its buffer."""
    return _counts(holder) == _ALONE


def holds_alone_at(arrays: list[Any], place: int) -> bool:
    """`holds_alone` for an array in a list."""
    return _counts_at(arrays, place) == _ALONE_IN_LIST


def held_elsewhere(values: Mapping[K, object]) -> Iterator[K]:
    """The keys of the values that something besides this mapping refers to."""
    return itertools.compress(values, map(_ALONE_IN_MAPPING.__lt__, _counts_in(values)))


class _Sample:
    """Stands for a holder, an array or a buffer."""

    __slots__ = ("buffer", "value")
    buffer: Any
    value: Any


def _sample_array() -> _Sample:
    array = _Sample()
    array.buffer = _Sample()
    return array


def _sample_holder() -> _Sample:
    holder = _Sample()
    holder.value = _sample_array()
    return holder


_ALONE = _counts(_sample_holder())
_ALONE_IN_LIST = _counts_at([_sample_array()], 0)
(_ALONE_IN_MAPPING,) = _counts_in({0: _sample_array()})
_TRIALS = 40  # CPython rewrites a function's instructions after its first few calls


def _tell_the_truth() -> bool:
    """Whether each function notices a local variable that holds an array or its buffer, and notices when it goes."""
    holder: Any = _sample_holder()
    arrays, values = [_sample_array()], {0: _sample_array()}

    def answers() -> tuple[bool, bool, bool]:
        return holds_alone(holder), holds_alone_at(arrays, 0), not list(held_elsewhere(values))

    _first, _second, _third = holder.value, arrays[0], values[0]
    with_arrays_held = answers()
    _first, _second, _third = holder.value.buffer, arrays[0].buffer, _Sample()
    with_buffers_held = answers()
    del _first, _second, _third
    return (with_arrays_held, with_buffers_held, answers()) == ((False,) * 3, (False, False, True), (True,) * 3)


if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError(
        "Anfold needs Python's global interpreter lock: without it, threads could lose each other's writes to a "
        "tensor. Use an ordinary build of Python, or start this free-threaded one with PYTHON_GIL=1"
    )
if not all(_tell_the_truth() for _ in range(_TRIALS)):
    raise ImportError(f"Anfold cannot rely on the reference counts of this interpreter ({sys.version})")
