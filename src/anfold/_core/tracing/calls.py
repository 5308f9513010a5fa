"""Calls of `replayable` functions. One that a path has seen at the same place skips its checks and all its ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anfold._core.ir.layout import Layout
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.numbering import Numbering
from anfold._core.tracing.paths import IndexCheck, PathNode, Slot

MOST_CALLS = 8  # that are kept at one place, since a number among the arguments may be new each time
AS_THEY_ARE = frozenset({int, str, type(None)})  # these serve as their own keys: none equals another type's value
_SEQUENCES = (tuple, list)


class UnusualOperandError(Exception):
    """An operand is in shared memory, is pending in another piece, or cannot be compared."""


class KnownCall(NamedTuple):
    """The outcome of a call. A node's few calls are compared one by one, which is quicker than hashing such keys."""

    key: object
    end: PathNode
    constants: Sequence[Array]  # that it adds as inputs
    checks: Sequence[IndexCheck]  # that its ops make of earlier inputs
    results: Sequence[tuple[Slot, ArrayMeta, Layout | None]]
    is_tuple: bool


def exactly(value: Any) -> object:
    """A key for an argument that is no tensor. 1, 1.0 and True all differ, and so do 0.0 and -0.0."""
    kind = type(value)
    if isinstance(value, _SEQUENCES):
        return (kind, *value) if AS_THEY_ARE.issuperset(map(type, value)) else (kind, *map(exactly, value))
    if kind is float or kind is bool:
        return kind, value or repr(value)
    if kind in AS_THEY_ARE:
        return value
    raise UnusualOperandError


def remember(piece: Numbering, start: PathNode, key: object, inputs: int, returned: Any) -> None:
    """Note a call that began at `start` with so many `inputs`, if it gave nothing but distinct new tensors."""
    tensors = returned if type(returned) is tuple else (returned,)
    for x in tensors:
        if type(x) is not Tensor or x._piece is not piece or x._view is not None or x._slot[0] < start.count:
            return
    if len({x._slot for x in tensors}) == len(tensors):
        results = tuple([(x._slot, x._meta, x._layout) for x in tensors])
        checks = [check for node in piece.node.path(start) for check in node.checks if check[0] < inputs]
        call = KnownCall(key, piece.node, piece.inputs[inputs:], checks, results, tensors is returned)
        start.calls = (call, *start.calls[: MOST_CALLS - 1])
