"""Turns half-precision attention, and its gradient, into calls of cuDNN's fused kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.backends.cuda import driver
from anfold._core.backends.cuda.ops import Affine
from anfold._core.backends.cuda.passes.cudnn_calls import Given, Wanted, call_cudnn, dense_result
from anfold._core.ir.dtypes import HALVES, bool_, float32, int32
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, Node, Value, producer
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ir.types import TensorType
from anfold._core.ops.composites.attention import Attention, AttentionBackward
from anfold._core.ops.primitives.arithmetic import Cast, Mul
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.ops.primitives.movement import Concat, Movement, pad
from anfold._core.ops.primitives.reductions import Sum
from anfold._core.ops.primitives.sources import constant_value
from anfold._core.support.settings import GpuFlags
from anfold._core.support.sizes import exact_dict

FEATURE_STEP = 8  # cuDNN moves the features of a head 16 bytes at a time
MOST_FEATURES = 128  # of a head; wider ones work only with some releases on some GPUs
MOST_HEADS = 65_535  # and as many sequences, since each is an axis of the kernel's grid
ARCHITECTURES = range(80, 122)
TOKEN_TILE = 128  # keys or queries that the backward kernel takes at a time
TOKENS_FIRST = (0, 2, 1, 3)  # [batch, tokens, heads, features], as the linear layers on both sides have them
HEADS_FIRST = (0, 1, 2, 3)


class _Bias(NamedTuple):
    """A mask as what cuDNN adds to the scores. Each row's greatest entry is zero, so no row is empty or overflows."""

    given: Given
    shift: Term  # what was taken off each row
    sees: Term  # whether the row's query may see any key


class CudnnAttention:
    """A rule for `rewrite`. cuDNN takes [batch, heads, tokens, features], so other ranks are reshaped."""

    def __init__(self, graph: Graph, flags: GpuFlags) -> None:
        self._flags = flags
        self._users = graph.users() if any(isinstance(node.op, AttentionBackward) for node in graph.nodes) else {}
        self._biases: dict[tuple[object, ...], _Bias] = exact_dict()  # layers share their mask
        self._joined: dict[Node, Term] = {}  # the concatenations whose parts cuDNN has written in place

    def __call__(self, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        op = node.op
        if isinstance(op, Attention | AttentionBackward) and op.drops:
            return None  # cuDNN would draw other numbers than the generator's, which `dropout` and the CPU use
        if isinstance(op, Attention) and self._is_trusted(*inputs[:3]):
            return self._forward(node, op.causal, *inputs)
        if isinstance(op, AttentionBackward) and not op.with_mask and self._is_trusted(*inputs[4:7]):
            return self._backward(node, op.causal, *inputs)
        return [self._joined[node]] if node in self._joined else None

    def _is_trusted(self, *operands: Term) -> bool:
        """Whether cuDNN's attention can be trusted with a query, key and value. PyTorch keeps it from others too."""
        if self._flags.deterministic or self._flags.cudnn_deterministic:
            return False
        if any(x.dtype not in HALVES or not x.type.size for x in operands):
            return False
        (batch, heads, keys, features), value_features = _four_axes(operands[1].shape), known(operands[2].shape)[-1]
        narrow = all(count % FEATURE_STEP == 0 and count <= MOST_FEATURES for count in (features, value_features))
        fits = narrow and keys > 1 and batch <= MOST_HEADS and heads <= MOST_HEADS
        return fits and driver.gpu().architecture in ARCHITECTURES

    def _forward(self, node: Node, causal: bool, *inputs: Term) -> list[Term] | None:
        """`Attention` also gives each row's greatest score and the reciprocal of its softmax's denominator.

        cuDNN gives only their combination, the logsumexp. That and a share of one mean the same weights.
        """
        query, key, value, scale, *masks = inputs
        options, bias = self._options(causal, query, key, scale, masks)
        out_type, top_type = (TensorType(x.dtype, _four_axes(x.shape)) for x in node.outputs[:2])
        operands = [_as_it_lies(x) for x in (_scaled(query, scale), key, value)]
        wanted = [dense_result(out_type, TOKENS_FIRST), dense_result(top_type, HEADS_FIRST)]
        flops = 2 * (query.type.size + out_type.size) * known(key.shape)[-2]
        found = call_cudnn("sdpa", operands, wanted, flops, self._flags, options | dict(generate_stats=True))
        if found is None:
            return None
        out, top, share = Given.restored(found[0], TOKENS_FIRST), found[1], query.emit.full(top_type, 1)
        if bias:  # the share makes up for the digits that are lost in adding a large shift
            top = found[1] + bias.shift
            out, share = bias.sees.select(out, 0), bias.sees.select((top - bias.shift - found[1]).exp(), 0)
        return [x.reshape(result.shape) for x, result in zip((out, top, share), node.outputs)]

    def _backward(self, node: Node, causal: bool, *inputs: Term) -> list[Term] | None:
        dout, top, share, centre, query, key, value, scale, *masks = inputs
        if (out := _output_in(centre, dout)) is None:
            return None
        options, bias = self._options(causal, query, key, scale, masks)
        options |= _padding_options(query, key, causal and not bias)
        top, share = (x.reshape(_four_axes(x.shape)) for x in (top, share))
        operands = [_as_it_lies(x) for x in (_scaled(query, scale), key, value, out, dout)]
        logsumexp = top - bias.shift if bias else top
        operands.append(Given.dense(logsumexp if _is_one(share) else logsumexp - share.log(), HEADS_FIRST))
        flops = 2 * (3 * query.type.size + 2 * out.type.size) * known(key.shape)[-2]
        apart = [dense_result(TensorType(x.dtype, _four_axes(x.shape)), TOKENS_FIRST) for x in node.outputs]
        parts: Sequence[Term] | None = None
        if constant_value(scale) is not None and (join := self._common_concatenation(node)):
            parts = self._into_concatenation(*join, apart, operands, flops, options)
        parts = parts or call_cudnn("sdpa_backward", operands, apart, flops, self._flags, options)
        if parts is None:
            return None
        dquery, *others = (Given.restored(x, TOKENS_FIRST).reshape(like.shape) for x, like in zip(parts, node.outputs))
        return [_scaled(dquery, scale), *others]

    def _common_concatenation(self, node: Node) -> tuple[Node, list[Value]] | None:
        """The node that joins all three gradients as they lie, for a layer that made all three operands at once."""
        joins, parts = list[Node](), list[Value]()
        for x in node.outputs:
            layout: Layout | None = Layout.dense(_four_axes(x.shape), TOKENS_FIRST).reshape(known(x.shape))
            while layout and len(users := self._users[x]) == 1 and isinstance(users[0].op, Movement):
                x, layout = users[0].output, users[0].op.view(layout, known(users[0].sizes))
            if not layout or not layout.is_row_major() or layout.size != node.outputs[len(parts)].type.size:
                return None
            joins += self._users[x]
            parts.append(x)
        join = joins[0] if len(joins) == len(parts) and len(set(joins)) == 1 else None
        return (join, parts) if join and isinstance(join.op, Concat) and set(join.inputs) == set(parts) else None

    def _into_concatenation(
        self,
        join: Node,
        parts: list[Value],
        apart: list[Wanted],
        operands: list[Given],
        flops: int,
        options: dict[str, object],
    ) -> list[Term] | None:
        assert isinstance(join.op, Concat)
        axis, whole, spans, layouts = join.op.axis, Layout.dense(known(join.output.shape)), [], []
        for part, alone in zip(parts, apart):
            start = sum(known(other.shape)[axis] for other in join.inputs[: join.inputs.index(part)])
            spans.append((axis, start, known(part.shape)[axis]))
            layout = whole.slice(*spans[-1]).reshape(known(alone.whole.shape))
            if layout is None or not _is_aligned(layout):
                return None
            layouts.append(layout.permute(inverse_order(TOKENS_FIRST)))
        wanted = [Wanted(join.output.type, tuple(layouts))]
        if (found := call_cudnn("sdpa_backward", operands, wanted, flops, self._flags, options)) is None:
            return None
        self._joined[join] = found[0]
        return [found[0].slice(*span).reshape(alone.whole.shape) for span, alone in zip(spans, apart)]

    def _options(
        self, causal: bool, query: Term, key: Term, scale: Term, masks: Sequence[Term]
    ) -> tuple[dict[str, object], _Bias | None]:
        number, scores = constant_value(scale), (*known(query.shape)[:-1], known(key.shape)[-2])
        options: dict[str, object] = dict(attn_scale=1.0 if number is None else float(number))
        if not masks:
            return options | dict(use_causal_mask=causal), None
        if (kind := (masks[0], causal, query.dtype, scores)) not in self._biases:
            self._biases[kind] = _bias_of(masks[0], causal, TensorType(query.dtype, scores))
        return options | dict(use_causal_mask=False, bias=self._biases[kind].given), self._biases[kind]


def _four_axes(shape: Sequence[object]) -> Ints:
    *batch, tokens, features = known(shape)  # type: ignore[arg-type]
    return math.prod(batch[:1]), math.prod(batch[1:]), tokens, features


def _bias_of(mask: Term, causal: bool, scores: TensorType) -> _Bias:
    emit, (queries, keys) = mask.emit, known(scores.shape[-2:])
    batch = (1,) * (len(scores.shape) - mask.rank) + known(mask.shape)
    heads = batch[1:-2] if math.prod(batch[1:-2]) == 1 else scores.shape[1:-2]
    mask = mask.broadcast((*batch[:-2][:1], *heads, queries, keys))
    mask, dtype = mask.reshape(_four_axes(mask.shape)), scores.dtype if mask.dtype is bool_ else float32
    added = mask.select(emit.constant(0, float32), -math.inf) if mask.dtype is bool_ else mask.cast(float32)
    if causal:
        added = (emit.iota(keys) <= emit.iota(queries, 1)).select(added, -math.inf)
    top = added.reduce("amax", [3], keep=True)
    sees = top.ne(-math.inf)
    # Rows must be aligned. With one vector to spare, all lengths have the same kernels.
    whole = pad(sees.select(added - top, 0).cast(dtype), {3: (0, -keys % FEATURE_STEP + FEATURE_STEP)})
    return _Bias(Given(whole, Layout.dense(known(whole.shape)).slice(3, 0, keys)), sees.select(top, 0), sees)


def _padding_options(query: Term, key: Term, causal: bool) -> dict[str, object]:
    """Tells cuDNN's backward kernel the lengths, where it would otherwise weigh the zeros that pad its last tile.

    Some releases give such a place the weight `exp(0 - logsumexp)`. When all of a row's scores are below -88.7, that
    overflows, and the gradients are NaN. The causal mask of a square attention hides the padding.
    """
    (batch, _, queries, _), keys = _four_axes(query.shape), known(key.shape)[-2]
    if (causal and queries == keys) or queries % TOKEN_TILE == keys % TOKEN_TILE == 0:
        return {}
    each = TensorType(int32, (batch, 1, 1, 1))
    query_lengths, key_lengths = (Given.dense(query.emit.full(each, n), HEADS_FIRST) for n in (queries, keys))
    return dict(use_padding_mask=True, seq_len_q=query_lengths, seq_len_kv=key_lengths)


def _as_it_lies(x: Term) -> Given:
    """A view of a product, such as the queries in a layer's [query, key, value], needs no copy."""
    moves, whole = list[Node](), x.reshape(_four_axes(x.shape))
    folded = whole
    while (node := producer(whole)) and isinstance(node.op, Movement):
        moves.insert(0, node)
        whole = node.inputs[0]
    layout = Layout.dense(known(whole.shape)) if node and isinstance(node.op, Affine | Contract) else None
    for move in moves:
        assert isinstance(move.op, Movement)
        layout = layout and move.op.view(layout, known(move.sizes))
    return Given(whole, layout) if layout and _is_aligned(layout) else Given.dense(folded, TOKENS_FIRST)


def _is_aligned(layout: Layout) -> bool:
    *others, feature = layout.strides
    steps_fit = all(step > 0 and step % FEATURE_STEP == 0 for step in others)
    return feature == 1 and steps_fit and layout.offset % FEATURE_STEP == 0


def _is_one(x: Term) -> bool:
    while (node := producer(x)) and isinstance(node.op, Movement):
        x = node.inputs[0]
    return constant_value(x) == 1


def _scaled(x: Term, scale: Term) -> Term:
    """cuDNN takes the scale as a number, so one that is only known at run time goes into the query instead."""
    return x if constant_value(scale) is not None else (x.widen() * scale.widen()).cast(x.dtype)


def _output_in(centre: Term, dout: Term) -> Term | None:
    """`out`, if `centre` is just the sum of `dout * out` along the features, which cuDNN works out for itself."""

    def operands(term: Term, kind: type) -> Sequence[Term]:
        node = producer(term)
        return node.inputs if node and isinstance(node.op, kind) else ()

    factors = [x for terms in operands(centre, Sum) for wide in operands(terms, Mul) for x in operands(wide, Cast)]
    return factors[1] if len(factors) == 2 and factors[0] is dout and factors[1].type == dout.type else None
