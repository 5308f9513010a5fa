"""Puts a call of cuDNN into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anfold._core.backends.cuda import dnn
from anfold._core.backends.cuda.blas import planned
from anfold._core.backends.cuda.ops import Cudnn
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ir.types import TensorType
from anfold._core.support.settings import GpuFlags


class Given(NamedTuple):
    """An operand, which lies at `layout` in the row-major `whole`."""

    whole: Term
    layout: Layout

    @staticmethod
    def dense(x: Term, order: Ints) -> Given:
        return Given(x.permute(order), Layout.dense(known(x.shape), order))

    @staticmethod
    def restored(whole: Term, order: Ints) -> Term:
        return whole.permute(inverse_order(order))


class Wanted(NamedTuple):
    """Results, which lie at `layouts` in one row-major tensor."""

    whole: TensorType
    layouts: tuple[Layout, ...]


def dense_result(type: TensorType, order: Ints) -> Wanted:
    whole = TensorType(type.dtype, tuple(type.shape[axis] for axis in order))
    return Wanted(whole, (Layout.dense(known(type.shape), order),))


def call_cudnn(
    method: str,
    operands: Sequence[Given],
    results: Sequence[Wanted],
    flops: int,
    flags: GpuFlags,
    options: Mapping[str, object],
) -> Sequence[Term] | None:
    """The whole of each result, unless cuDNN has no engine for the call. An option may be another operand."""
    named = {name: value for name, value in options.items() if isinstance(value, Given)}
    operands = [*operands, *named.values()]
    given = [dnn.Described(x.whole.dtype, x.layout, place) for place, x in enumerate(operands)]
    made = [
        dnn.Described(result.whole.dtype, layout, place)
        for place, result in enumerate(results, len(operands))
        for layout in result.layouts
    ]
    plain = tuple([option for option in options.items() if option[0] not in named])
    request = dnn.Request(method, tuple(given), tuple(made), plain, tuple(named))
    call = planned(dnn.plan, request, flags.convolution_tf32, flags.deterministic or flags.cudnn_deterministic)
    if call is None:
        return None
    op = Cudnn(tuple([result.whole for result in results]), call, flops)
    return operands[0].whole.emit.apply(op, [x.whole for x in operands])
