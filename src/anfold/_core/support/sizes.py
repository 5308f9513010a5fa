"""Helpers for code that computes with sizes, such as a pass. On plain numbers they do what the builtins do.

The compiler reuses the work of its passes for other sizes, as long as every comparison of sizes comes out the same.
For that a pass has one rule to follow: it keeps no sizes in a set, and a dictionary with sizes in its keys is an
`exact_dict`, unless it is only a cache. The other helpers are optional. They spare comparisons, so that the work can be
reused more often.
"""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from anfold._core.support.recipes import Varying, is_recording, recorder_of

F = TypeVar("F", bound=Callable[..., Any])


def pure(function: F) -> F:
    """Marks a function of numbers, or of tuples of them, that depends on nothing else. Its comparisons do not count."""

    @functools.wraps(function)
    def call(*operands: Any) -> Any:
        if is_recording() and (recorder := recorder_of(operands)):
            return recorder.once((function, *operands))
        return function(*operands)

    return cast("F", call)


# With the builtins, the work would be reused only for sizes at which the same operand wins.
least, most, total, _gcd = pure(min), pure(max), pure(sum), pure(math.gcd)


def gcd(first: Any, second: Any) -> int:
    """Of two multiples of one size, this gives a multiple of that size, which later divisions then know."""
    if type(first) is Varying and type(second) is Varying and first.base is second.base and first.is_positive():
        return cast("int", first.base * math.gcd(first.factor, second.factor))
    return _gcd(first, second)


def insist(condition: object) -> None:
    """Reuse the work only for sizes at which `condition` is as it is now. Taking its truth is enough for that."""
    bool(condition)


def word_array(words: Sequence[Any]) -> array.array[int]:
    """An array of 64-bit words. For other sizes it is copied, and only the words that depend on sizes are filled in."""
    places = [place for place, word in enumerate(words) if type(word) is Varying] if is_recording() else []
    if not places:
        return array.array("q", words)
    fixed = array.array("q", [0 if type(word) is Varying else word for word in words])
    distinct: dict[Any, int] = {}
    which = np.array([distinct.setdefault(words[place], len(distinct)) for place in places])
    return pure(functools.partial(_filled, fixed, np.array(places), which))(tuple(distinct))


def _filled(fixed: array.array[int], places: Any, which: Any, values: tuple[int, ...]) -> array.array[int]:
    words = fixed[:]
    np.frombuffer(words, np.int64)[places] = np.array(values, np.int64)[which]
    return words


def exact_dict() -> dict[Any, Any]:
    """A dictionary whose keys are tuples that hold sizes. A plain one could miss an equal key."""
    return cast("dict[Any, Any]", _ComparingDict()) if is_recording() else {}


class _ComparingDict:
    def __init__(self) -> None:
        self._alike: dict[Hashable, list[tuple[Hashable, Any]]] = {}

    def get(self, key: Hashable) -> Any:
        for other, value in self._alike.get(_without_numbers(key), ()):
            if other == key:
                return value
        return None

    __getitem__ = get

    def __contains__(self, key: Hashable) -> bool:
        return self.get(key) is not None

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._alike.setdefault(_without_numbers(key), []).append((key, value))


def _without_numbers(key: Any) -> Hashable:
    kinds = (int, bytes, Varying)
    return tuple([_without_numbers(x) if isinstance(x, tuple) else x for x in key if type(x) not in kinds])
