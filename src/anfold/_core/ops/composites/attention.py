"""Scaled dot-product attention that holds one tile of the scores at a time: a block of queries against some keys.

So its memory grows no faster than the length. A causal block leaves out the keys that it cannot see.
Dropout needs no memory either, since each tile can draw its own part of the mask, forward and again backward.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import bool_, float32, widened
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known, product, starts
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.softmax import greatest
from anfold._core.ops.primitives.arithmetic import LayoutLike
from anfold._core.ops.primitives.indexing import Update
from anfold._core.ops.primitives.movement import Slice, pad
from anfold._core.ops.primitives.random import Uniform, bits_at

QUERY_BLOCK = 128  # the scores of this many queries against a thousand keys fit in a core's cache
FEW_QUERIES = 8 * QUERY_BLOCK  # the results of more are put into place one block at a time
TILE_SCORES = QUERY_BLOCK * 4096  # for each head
# Longer sequences get larger tiles, since each takes time to plan.
MOST_BLOCKS, LARGEST_BLOCK = 32, 1024
MOST_TILES = 8  # of a block


class _Tile(NamedTuple):
    """Some consecutive keys and values, and a block's masked scores against them."""

    start: int
    key: Term
    value: Term
    scores: Term
    dropout: Term | None  # the factor of each weight

    def dropped(self, x: Term) -> Term:
        return x if self.dropout is None else x * self.dropout


class _Block(NamedTuple):
    """Some consecutive queries, and tiles for all the keys that they can see."""

    start: int
    query: Term
    tiles: Iterator[_Tile]

    def rows(self, x: Term) -> Term:
        return x.slice(x.rank - 2, self.start, self.query.shape[-2])


class _Rows:
    """A result with a row for each query, collected from the last block to the first."""

    def __init__(self, query: Term) -> None:
        (self.count,) = known([query.shape[-2]])
        self.parts: list[Term] = []

    def add(self, block: _Block, part: Term) -> None:
        if self.count <= FEW_QUERIES:
            self.parts.insert(0, part)
            return
        # A concatenation comes last, and the work that fuses with it would keep every block's partial sums until then.
        emit, type = part.emit, TensorType(part.dtype, (*part.shape[:-2], self.count, part.shape[-1]))
        whole = self.parts[0] if self.parts else emit.full(type, 0)
        put = Update(Slice((part.rank - 2,), ()), "")
        self.parts = [emit(put, whole, part, sizes=(block.start, part.shape[-2], 1))]

    def joined(self) -> Term:
        return self.parts[0].emit.concat(self.parts, self.parts[0].rank - 2)


def _part(x: Term, scores: Shape, queries: tuple[int, int], keys: tuple[int, int]) -> Term:
    """A tile of `x`, which broadcasts to the shape `scores`. `queries` and `keys` are each a start and a count."""
    return x.broadcast(scores).slice(len(scores) - 2, *queries).slice(len(scores) - 1, *keys)


def _dropout(source: Term, rate: Term, scores: Shape, queries: tuple[int, int], keys: tuple[int, int]) -> Term:
    """The factors of a tile's weights: zero where one is dropped, and elsewhere what makes up for that."""
    if source.dtype is bool_:
        kept = _part(source, scores, queries, keys)
    else:
        rows = source.emit.iota(product(scores[:-1])).reshape((*scores[:-1], 1))
        first, step = _part(rows, scores, queries, keys), _part(source.emit.iota(scores[-1]), scores, queries, keys)
        kept = Uniform(float32).transform(bits_at(source, first * scores[-1] + step)) >= rate.cast(float32)
    return kept.select((rate < 1).select(1 / (1 - rate), 0), 0)


def _blocks(inputs: Sequence[Term], causal: bool, drops: bool) -> Iterator[_Block]:
    """The last comes first: it sees the most keys, so each of the others fits into the memory that it leaves."""
    query, key, value, scale, *masks = (term.widen() for term in (inputs[:-2] if drops else inputs))
    (queries, keys), axis = known([query.shape[-2], key.shape[-2]]), query.rank - 2
    shape = (*query.shape[:-1], keys)
    step = min(max(QUERY_BLOCK, -(-queries // MOST_BLOCKS)), LARGEST_BLOCK)
    reach = max(TILE_SCORES // max(min(step, queries), 1), -(-keys // MOST_TILES))

    def tiles(some: Term, start: int, count: int) -> Iterator[_Tile]:
        seen = min(keys, start + count) if causal else keys
        for first in starts(seen, reach):
            length = min(reach, seen - first)
            visible = key.slice(axis, first, length)
            scores = some @ visible.transpose() * scale
            for mask in masks:
                mask = _part(mask, shape, (start, count), (first, length))
                scores = mask.select(scores, -math.inf) if mask.dtype is bool_ else scores + mask
            if causal and first + length > start + 1:
                rows = query.emit.iota(start + count, 1).slice(0, start, count)
                scores = (query.emit.iota(first + length).slice(0, first, length) <= rows).select(scores, -math.inf)
            dropout = _dropout(inputs[-2], inputs[-1], shape, (start, count), (first, length)) if drops else None
            yield _Tile(first, visible, value.slice(axis, first, length), scores, dropout)

    for start in reversed(starts(queries, step)):
        count = min(step, queries - start)
        some = query.slice(axis, start, count)
        yield _Block(start, some, tiles(some, start, count))


def _attend(block: _Block) -> tuple[Term, Term, Term]:
    """The results of `Attention` for a block. A tile with a greater score scales down the sums so far."""
    last, earlier = block.query.rank - 1, None
    for tile in block.tiles:
        top = greatest(tile.scores, last)
        top = top if earlier is None else top.call("maximum", earlier[0])
        shift = top.eq(-math.inf).select(0, top)  # for a query that sees nothing
        weights = (tile.scores - shift).exp()
        total, out = weights.sum([last], keep=True), tile.dropped(weights) @ tile.value
        if earlier is not None:
            kept = (earlier[0] - shift).exp()
            total, out = total + earlier[1] * kept, out + earlier[2] * kept
        earlier = top, total, out
    share = total.eq(0).select(0, 1 / total)
    return out * share, shift.broadcast(share.shape), share


class Attention(Composite):
    """`attention(query, key, value, scale[, mask][, source, rate])`, on [batch..., tokens, features] of one batch.

    A bool mask says what may be seen, and any other is added to the scores. A query that sees nothing gives zeros.
    The other results are each query's greatest score and the reciprocal of its softmax's denominator.

    If it `drops` weights, `rate` is their share. `source` is either the bool mask of those that stay, or the state of a
    generator, whose next uniform numbers are below `rate` for those that go.
    """

    causal: bool
    drops: bool = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        query, _, value = inputs[:3]
        statistic = TensorType(widened(query.dtype), (*query.shape[:-1], 1))
        return TensorType(query.dtype, (*query.shape[:-1], value.shape[-1])), statistic, statistic

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        results = [_Rows(inputs[0]) for _ in range(3)]
        for block in _blocks(inputs, self.causal, self.drops):
            for rows, part in zip(results, _attend(block)):
                rows.add(block, part)
        out, top, share = (rows.joined() for rows in results)
        if out.shape == inputs[0].shape:  # heads that were split off by a transpose can then be joined for free
            out = emit(LayoutLike(), inputs[0], out)
        return out.cast(inputs[0].dtype), top, share

    def backward(self, use: Use) -> Gradients:
        # Readers use `top` only together with `share`, in a product that does not depend on it: it is a constant.
        (out, top, share), (dout, _, dshare), last = use.recomputed(self), use.douts, use.out.rank - 1
        centre = (dout.widen() * out.widen()).sum([last], keep=True) + dshare * share
        with_mask = len(use.inputs) - 2 * self.drops == 5 and use.wants[4]
        operands = (dout.real(), top, share, centre, *use.inputs)
        dquery, dkey, dvalue, *dmask = use.emit.apply(AttentionBackward(self.causal, with_mask, self.drops), operands)
        return (dquery, dkey, dvalue, None, dmask[0] if dmask else None, None, None)[: len(use.inputs)]


class AttentionBackward(Composite):
    """The gradients of attention, from scores that are computed again one tile at a time."""

    causal: bool
    with_mask: bool
    drops: bool = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[4:7] + (inputs[8:9] if self.with_mask else ())

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        dout, top, share, centre, query, key, _, scale = inputs[:8]
        axis, (keys,) = query.rank - 2, known([key.shape[-2]])
        dquery, dmask = _Rows(query), _Rows(query)
        totals: list[Term] = []
        add = Update(Slice((axis,), ()), "add")
        for block in _blocks(inputs[4:], self.causal, self.drops):
            incoming, dqueries, dmasks = block.rows(dout.widen()), [], []
            for tile in block.tiles:
                length = known(tile.key.shape)[axis]
                unseen = keys - tile.start - length
                weights = (tile.scores - block.rows(top)).exp() * block.rows(share)
                dmasks.append(weights * (tile.dropped(incoming @ tile.value.transpose()) - block.rows(centre)))
                dscores = dmasks[-1] * scale.widen()
                dqueries.append(dscores @ tile.key)
                parts = [a.transpose() @ b for a, b in ((dscores, block.query), (tile.dropped(weights), incoming))]
                if totals:
                    totals = [emit(add, *pair, sizes=(tile.start, length, 1)) for pair in zip(totals, parts)]
                else:
                    totals = [pad(part, {axis: (0, unseen)}) for part in parts]
            dquery.add(block, sum(dqueries[1:], dqueries[0]))
            if self.with_mask:
                dmask.add(block, pad(emit.concat(dmasks, axis + 1), {axis + 1: (0, unseen)}))
        results = [term.cast(query.dtype) for term in (dquery.joined(), *totals)]
        return results + [dmask.joined().sum_to(m.shape).cast(m.dtype) for m in inputs[8:9] if self.with_mask]
