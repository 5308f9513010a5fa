"""Joins many small arrays by plain copies, without a plan.

Each batch of sequences has other lengths, and planning a launch for every one takes a hundred times as long as copying.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from anfold._core.ir.extents import known
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ops.composites.arrangement import PadSequences
from anfold._core.ops.primitives.movement import Concat
from anfold._core.runtime.arrays import Array, ArrayMeta, empty, meta_of
from anfold._core.support.observers import observers

Runner: TypeAlias = Callable[[Sequence[Array]], list[Array]]

LEAST_PARTS = 4  # fewer are cheap to plan
MOST_BYTES_EACH = 256 << 10  # on average; larger parts are worth a plan, which shares them among threads


class _Copy(NamedTuple):
    operand: int
    nbytes: int  # from its start


def plain_copies(op: Op, metas: Sequence[ArrayMeta], compile: Callable[[], Runner]) -> Runner | None:
    """What runs `op`, if its result is small runs of its operands' bytes, one after the other."""
    copies = _copies(op, metas) if len(metas) >= LEAST_PARTS else None
    if not copies or sum(copy.nbytes for copy in copies) > len(copies) * MOST_BYTES_EACH:
        return None
    device = metas[0].device
    if not all(meta.device is device and meta.layout.is_row_major() for meta in metas):
        return None
    ((dtype, shape),) = op.infer(tuple(meta.type for meta in metas), ())
    meta = meta_of(dtype, Layout.dense(known(shape)), device)
    copy, program = device.backend.copy, functools.cache(compile)

    def run(inputs: Sequence[Array]) -> list[Array]:
        if observers:  # a profiler sees only programs
            return program()(inputs)
        result = empty(meta)
        target = result.address
        for operand, nbytes in copies:
            copy(target, inputs[operand].address, nbytes)
            target += nbytes
        return [result]

    return run


def _copies(op: Op, metas: Sequence[ArrayMeta]) -> list[_Copy]:
    copies = []
    if isinstance(op, Concat) and math.prod(metas[0].layout.shape[: op.axis]) == 1:
        copies = [_Copy(operand, meta.nbytes) for operand, meta in enumerate(metas)]
    elif isinstance(op, PadSequences):
        for operand, meta in enumerate(metas[1:], 1):
            pair = [_Copy(operand, meta.nbytes), _Copy(0, metas[0].nbytes - meta.nbytes)]
            copies += pair[::-1] if op.fills_start else pair
    return [copy for copy in copies if copy.nbytes]
