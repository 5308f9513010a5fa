"""Extents: whole numbers, or arithmetic on symbols that stand for sizes not yet known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anfold._core.support.sizes import pure


class UnknownExtentError(Exception):
    """Something asked for the value of a symbol, so it can only run once sizes are bound."""


@dataclass(frozen=True, slots=True)
class Symbolic:
    """Symbol number `left` if `operation` is "symbol", else `left operation right`."""

    operation: str
    left: Extent
    right: Extent = 0

    def __add__(self, other: Extent) -> Extent:
        return self if other == 0 else Symbolic("+", self, other)

    def __mul__(self, other: Extent) -> Extent:
        return self if other == 1 else Symbolic("*", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Extent) -> Extent:
        return self if other == 0 else Symbolic("-", self, other)

    def __rsub__(self, other: Extent) -> Extent:
        return Symbolic("-", other, self)

    def __floordiv__(self, other: Extent) -> Extent:
        return self if other == 1 else Symbolic("//", self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return Symbolic("//", other, self)

    def __bool__(self) -> bool:
        raise UnknownExtentError(self)

    def __lt__(self, other: Extent) -> bool:
        raise UnknownExtentError(self)

    __le__ = __gt__ = __ge__ = __lt__

    def __repr__(self) -> str:
        return f"s{self.left}" if self.operation == "symbol" else f"({self.left} {self.operation} {self.right})"


Extent: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Extent, ...]

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "broadcast": lambda left, right: right if left == 1 else left,
}


def symbol(number: int) -> Symbolic:
    return Symbolic("symbol", number)


def bind(extent: Extent, values: Sequence[int]) -> int:
    """The value of `extent` when symbol n is `values[n]`."""
    if isinstance(extent, int):
        return extent
    if extent.operation == "symbol":
        return values[extent.left]  # type: ignore[index]
    return _OPERATIONS[extent.operation](bind(extent.left, values), bind(extent.right, values))


def is_known(extents: Iterable[Extent]) -> bool:
    return Symbolic not in map(type, extents)


def known(extents: Sequence[Extent]) -> tuple[int, ...]:
    """The extents as numbers, for code that cannot work with symbols."""
    if Symbolic in map(type, extents):
        raise UnknownExtentError(extents)
    return tuple(extents)  # type: ignore[arg-type]


def product(extents: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for extent in extents:
        result = result * extent
    return result


def differ(left: Sequence[Extent], right: Sequence[Extent]) -> bool:
    """Whether two shapes certainly differ. Symbols pass, and are checked again when they are bound."""
    return len(left) != len(right) or any(a != b and is_known((a, b)) for a, b in zip(left, right))


def broadcast_shapes(left: Shape, right: Shape) -> Shape | None:
    """The shape that both broadcast to, if there is one."""
    if left == right or not right:
        return left
    rank = max(len(left), len(right))
    result: list[Extent] = []
    for a, b in zip((1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right):
        if a == b or b == 1:
            result.append(a)
        elif a == 1:
            result.append(b)
        elif is_known((a, b)):
            return None
        else:
            result.append(Symbolic("broadcast", a, b))
    return tuple(result)


def starts(extent: int, step: int) -> list[int]:
    """Where the pieces of `extent` begin; an empty one has one. Unlike `range`, this depends only on their count."""
    return [piece * step for piece in range(-(-max(extent, 1) // step))]


@pure
def largest_divisor(extent: int, limit: int) -> int:
    """The most equal parts, up to `limit`, that `extent` can be cut into."""
    return next((parts for parts in range(min(extent, limit), 1, -1) if extent % parts == 0), 1)


@pure
def leading_parts(shape: tuple[int, ...], limit: int) -> int:
    """Like `largest_divisor` of all of `shape`, but preferring cuts that keep to its axes, as neighbouring loops do."""
    parts = 1
    for extent in shape:
        more = largest_divisor(extent, limit // parts)
        more = extent if more == 1 and limit > 2 and parts * extent <= 2 * limit else more
        parts *= more
        if more != extent:
            break
    return parts if parts > 1 else largest_divisor(math.prod(shape), limit)
