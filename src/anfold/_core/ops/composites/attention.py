"""Scaled dot-product attention that never holds the whole score matrix."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import bool_, widened
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.softmax import greatest
from anfold._core.ops.primitives.arithmetic import LayoutLike
from anfold._core.ops.primitives.indexing import Update
from anfold._core.ops.primitives.movement import Slice, pad

QUERY_BLOCK = 128  # the scores of this many queries against a thousand keys fit in a core's cache
MAX_BLOCKS = 32  # bounds the size of the expansion


class _Block(NamedTuple):
    """Some consecutive queries, with the keys and values that they can see and their masked scores."""

    start: int
    query: Term
    key: Term
    value: Term
    scores: Term

    def rows(self, x: Term) -> Term:
        return x.slice(x.rank - 2, self.start, self.query.shape[-2])


def _blocks(inputs: Sequence[Term], causal: bool) -> Iterator[_Block]:
    query, key, value, scale, *masks = (term.widen() for term in inputs)
    (queries, keys), axis = known([query.shape[-2], key.shape[-2]]), query.rank - 2
    step = max(QUERY_BLOCK, -(-queries // MAX_BLOCKS))
    for start in range(0, max(queries, 1), step):
        count = min(step, queries - start)
        seen = min(keys, start + count) if causal else keys
        some, visible = query.slice(axis, start, count), key.slice(axis, 0, seen)
        scores = some @ visible.transpose() * scale
        for mask in masks:
            mask = mask.broadcast((*query.shape[:-1], keys)).slice(axis, start, count).slice(axis + 1, 0, seen)
            scores = mask.select(scores, -math.inf) if mask.dtype is bool_ else scores + mask
        if causal:
            places = query.emit.iota(start + count, 1).slice(0, start, count)
            scores = (query.emit.iota(seen) <= places).select(scores, -math.inf)
        yield _Block(start, some, visible, value.slice(axis, 0, seen), scores)


class Attention(Composite):
    """`attention(query, key, value, scale[, mask])`, on [batch..., tokens, features] with equal batch axes.

    A bool mask says what may be seen, and any other is added to the scores. A query that sees nothing gives zeros.
    The other results are each query's greatest score and the reciprocal of its softmax's denominator.
    """

    causal: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        query, _, value = inputs[:3]
        statistic = TensorType(widened(query.dtype), (*query.shape[:-1], 1))
        return TensorType(query.dtype, (*query.shape[:-1], value.shape[-1])), statistic, statistic

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        last, results = inputs[0].rank - 1, []
        for block in _blocks(inputs, self.causal):
            top = greatest(block.scores, last)
            top = top.eq(-math.inf).select(0, top)  # for a query that sees nothing
            weights = (block.scores - top).exp()
            total = weights.sum([last], keep=True)
            share = total.eq(0).select(0, 1 / total)
            results.append((weights @ block.value * share, top.broadcast(share.shape), share))
        out, top, share = (emit.concat(parts, last - 1) for parts in zip(*results))
        if out.shape == inputs[0].shape:  # heads that were split off by a transpose can then be joined for free
            out = emit(LayoutLike(), inputs[0], out)
        return out.cast(inputs[0].dtype), top, share

    def backward(self, use: Use) -> Gradients:
        # Readers use `top` only together with `share`, in a product that does not depend on it: it is a constant.
        (out, top, share), (dout, _, dshare), last = use.recomputed(self), use.douts, use.out.rank - 1
        centre = (dout.widen() * out.widen()).sum([last], keep=True) + dshare * share
        with_mask = len(use.inputs) == 5 and use.wants[4]
        operands = (dout.real(), top, share, centre, *use.inputs)
        dquery, dkey, dvalue, *dmask = use.emit.apply(AttentionBackward(self.causal, with_mask), operands)
        return (dquery, dkey, dvalue, None, dmask[0] if dmask else None)[: len(use.inputs)]


class AttentionBackward(Composite):
    """The gradients of attention, from scores that are computed again one block at a time."""

    causal: bool
    with_mask: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[4:7] + (inputs[8:] if self.with_mask else ())

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        dout, top, share, centre, query, key, _, scale, *masks = inputs
        axis, (keys,) = query.rank - 2, known([key.shape[-2]])
        dqueries, dmasks = [], []
        totals: list[Term] = []
        for block in _blocks(inputs[4:], self.causal):
            unseen, incoming = (0, keys - known(block.key.shape)[axis]), block.rows(dout.widen())
            weights = (block.scores - block.rows(top)).exp() * block.rows(share)
            dscores = weights * (incoming @ block.value.transpose() - block.rows(centre))
            if self.with_mask:
                dmasks.append(pad(dscores, {axis + 1: unseen}))
            dscores = dscores * scale.widen()
            dqueries.append(dscores @ block.key)
            parts = [a.transpose() @ b for a, b in ((dscores, block.query), (weights, incoming))]
            add, seen = Update(Slice((axis,), ()), "add"), (0, block.key.shape[axis], 1)
            totals = [emit(add, total, part, sizes=seen) for total, part in zip(totals, parts)] or [
                pad(part, {axis: unseen}) for part in parts
            ]
        results = [term.cast(query.dtype) for term in (emit.concat(dqueries, axis), *totals)]
        return results + [emit.concat(dmasks, axis).sum_to(m.shape).cast(m.dtype) for m in masks if self.with_mask]
