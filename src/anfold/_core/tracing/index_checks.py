"""Checks indices that are already real when their op is recorded, so that the error comes at that op's line.

A loop that skips a bad batch, or an `except IndexError`, then sees what it would see without `jit`. The program checks
all indices once more, and for those that it computes itself that is the only check.
"""

import ctypes
from collections.abc import Sequence

from anfold._core.ops.primitives.indexing import ChecksIndices
from anfold._core.ops.primitives.movement import Broadcast, Permute, Reshape
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array, ArrayMeta, peek
from anfold._core.runtime.device import CPU
from anfold._core.tracing.paths import IndexCheck, PathNode

FEW_BYTES = 2048  # of indices, among which Python finds the greatest before NumPy has started

_KEEP_ALL_ELEMENTS = (Broadcast, Permute, Reshape)


def checks_of(node: PathNode, operands: Sequence[ArrayMeta]) -> tuple[IndexCheck, ...]:
    """What the op of a new node demands of an input. The indices may have been rearranged on their way to it."""
    op, sizes, *slots = node.key
    if not isinstance(op, ChecksIndices):
        return ()
    rule = op.index_rule(tuple([meta.type for meta in operands]), sizes)
    (number, _), meta = slots[rule.operand], operands[rule.operand]
    if meta.device is not CPU or not meta.nbytes:
        return ()
    while number >= 0:
        while node.parent is not None and node.parent.count > number:
            node = node.parent
        if not isinstance(node.key[0], _KEEP_ALL_ELEMENTS):
            return ()
        number, _ = node.key[2]
    return ((~number, rule),)


def enforce(checks: Sequence[IndexCheck], inputs: Sequence[Array], greatest: dict[int, int]) -> None:
    """`greatest` remembers the greatest element of inputs, since one often serves in every layer.

    The elements are read as unsigned, which makes a negative one huge, so that one pass clears nearly all indices.
    """
    for place, rule in checks:
        if place not in greatest:
            greatest[place] = _greatest_unsigned(inputs[place])
        if greatest[place] >= rule.extent:
            rule.enforce(peek(inputs[place]))


def _greatest_unsigned(indices: Array) -> int:
    meta, size = indices.meta, indices.type.dtype.itemsize
    if size == 8 and meta.dense and meta.nbytes <= FEW_BYTES:
        background.wait_to_read(indices.buffer)
        return max(memoryview(ctypes.string_at(indices.buffer.address + indices.offset, meta.nbytes)).cast("Q"))
    return int(peek(indices).view(f"u{size}").max())
