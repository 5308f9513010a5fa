"""Hands products, convolution and attention to a GPU's libraries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.backends.cuda import dnn
from anfold._core.backends.cuda.blas import as_matrix, plan_product
from anfold._core.backends.cuda.builder import VECTOR_BYTES
from anfold._core.backends.cuda.driver import gpu
from anfold._core.backends.cuda.ops import Affine, Cudnn, MatrixProduct
from anfold._core.ir.dtypes import HALVES, float64
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, GraphEmitter, Node, producer, rewrite
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composites.attention import Attention, AttentionBackward
from anfold._core.ops.composites.convolution import Convolution, ConvolutionInput, Convolving
from anfold._core.ops.lowered.physical import Opaque
from anfold._core.ops.lowered.routines import Routine
from anfold._core.ops.primitives.arithmetic import Add, Cast, Mul
from anfold._core.ops.primitives.contraction import Contract, Linear
from anfold._core.ops.primitives.control import Cond
from anfold._core.ops.primitives.reductions import Sum
from anfold._core.ops.primitives.sources import constant_value
from anfold._core.passes.layout.placement import Placer, View
from anfold._core.support.settings import GpuFlags

FEATURE_STEP = 8  # cuDNN moves the features of a head 16 bytes at a time
MOST_FEATURES = 128  # of a head; wider ones work only with some releases on some GPUs
MOST_HEADS = 65_535  # and as many sequences, since each is an axis of the kernel's grid
ATTENTION_ARCHITECTURES = range(80, 122)
TOKEN_TILE = 128  # keys or queries that the backward kernel takes at a time
TOKENS_FIRST = (0, 2, 1, 3)  # [batch, tokens, heads, features], as the linear layers on both sides have them


class _Tensor(NamedTuple):
    """An operand or result of cuDNN, dense with its axes in `order`."""

    type: TensorType
    order: Ints

    def described(self) -> dnn.Described:
        return dnn.Described(self.type.dtype, Layout.dense(known(self.type.shape), self.order))

    def stored(self) -> TensorType:
        return TensorType(self.type.dtype, tuple(self.type.shape[axis] for axis in self.order))


def call_libraries(graph: Graph, flags: GpuFlags) -> Graph:
    """Keep whole what cuDNN has an engine for, and linear layers in their own precision. The rest expands as on a CPU.

    y = linear(x, w, b)        ->   y = affine(x, w transposed, b)
    y = convolution(x, w, b)   ->   y = cudnn(x channels last, w channels last) + b
    """

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        op, results = node.op, tuple(value.type for value in node.outputs)
        if not all(value.type.size for value in (*inputs, *node.outputs)):
            return None
        if isinstance(op, Linear):
            x, weight, *bias = inputs
            return [emit(Affine(results) if bias else Contract(0, 1), x, op.right_operand(weight), *bias)]
        if not flags.cudnn:
            return None
        if isinstance(op, Convolving):
            return _convolve(op, inputs, results[0], flags)
        if isinstance(op, Attention) and len(inputs) == 4 and _is_fusable(inputs[0], inputs[1], inputs[2], flags):
            return _attend(op, inputs, results, flags)
        if isinstance(op, AttentionBackward) and len(inputs) == 8:
            query, key, value = inputs[4:7]
            if _is_fusable(query, key, value, flags) and _leaves_no_padding(query, key, op.causal):
                return _attend_backward(op, inputs, results, flags)
        return None

    return rewrite(graph, rule)


def _call(
    method: str,
    operands: Sequence[tuple[Term, Ints]],
    results: Sequence[_Tensor],
    flops: int,
    flags: GpuFlags,
    **options: object,
) -> list[Term] | None:
    given = tuple(_Tensor(x.type, order).described() for x, order in operands)
    request = dnn.Request(method, given, tuple(result.described() for result in results), tuple(options.items()))
    call = dnn.plan(request, flags.convolution_tf32, flags.deterministic or flags.cudnn_deterministic)
    if call is None:
        return None
    op = Cudnn(tuple(result.stored() for result in results), call, flops)
    terms = operands[0][0].emit.apply(op, [x.permute(order) for x, order in operands])
    return [term.permute(inverse_order(result.order)) for term, result in zip(terms, results)]


def _convolve(op: Convolving, inputs: Sequence[Term], result: TensorType, flags: GpuFlags) -> list[Term] | None:
    (first, second, *bias), rank, sliding = inputs, len(result.shape), op.sliding
    if isinstance(op, Convolution):
        method, (x, weight, out) = "conv_fprop", (first.type, second.type, result)
    elif isinstance(op, ConvolutionInput):
        method, (x, weight, out) = "conv_dgrad", (result, second.type, first.type)
    else:
        method, (x, weight, out) = "conv_wgrad", (first.type, result, second.type)
    before, after = zip(*sliding.padding)
    regular = min(before + after) >= 0 and sliding.positions(x.shape[2:], weight.shape[2:]) == out.shape[2:]
    if rank not in (4, 5) or result.dtype is float64 or not regular:
        return None
    order = (0, *range(2, rank), 1)
    steps = dict(pre_padding=before, post_padding=after, stride=sliding.stride, dilation=sliding.dilation)
    flops = 2 * out.size * math.prod(known(weight.shape[1:]))
    found = _call(method, [(first, order), (second, order)], [_Tensor(result, order)], flops, flags, **steps)
    return [found[0] + bias[0].unsqueeze(*range(1, rank - 1))] if found and bias else found


def _is_fusable(query: Term, key: Term, value: Term, flags: GpuFlags) -> bool:
    """Whether cuDNN's attention can be trusted with these operands. PyTorch keeps it from the others too."""
    if flags.deterministic or flags.cudnn_deterministic or gpu().architecture not in ATTENTION_ARCHITECTURES:
        return False
    if any(x.rank != 4 or x.dtype not in HALVES for x in (query, key, value)):
        return False
    (batch, heads, keys, features), value_features = known(key.shape), known(value.shape)[-1]
    narrow = all(count % FEATURE_STEP == 0 and count <= MOST_FEATURES for count in (features, value_features))
    return narrow and keys > 1 and max(batch, heads) <= MOST_HEADS


def _leaves_no_padding(query: Term, key: Term, causal: bool) -> bool:
    """Whether cuDNN's backward kernel will not weigh the zeros with which it pads its last tile.

    Some releases give such a place the weight `exp(0 - logsumexp)`. When all of a row's scores are below -88.7, that
    overflows, and the gradients are NaN. The causal mask of a square attention hides the padding.
    """
    queries, keys = known([query.shape[2], key.shape[2]])
    return (causal and queries == keys) or queries % TOKEN_TILE == keys % TOKEN_TILE == 0


def _scaled(x: Term, scale: Term) -> Term:
    """cuDNN takes the scale as a number, so one that is only known at run time goes into the query instead."""
    return x if constant_value(scale) is not None else (x.widen() * scale.widen()).cast(x.dtype)


def _attention_options(causal: bool, scale: Term) -> dict[str, object]:
    number = constant_value(scale)
    return dict(attn_scale=1.0 if number is None else float(number), use_causal_mask=causal)


def _attend(op: Attention, inputs: Sequence[Term], results: Types, flags: GpuFlags) -> list[Term] | None:
    """`Attention` also gives each row's greatest score and the reciprocal of its softmax's denominator.

    cuDNN gives only their combination, the logsumexp. That as the first and one as the second mean the same weights.
    """
    query, key, value, scale = inputs
    operands = [(x, TOKENS_FIRST) for x in (_scaled(query, scale), key, value)]
    wanted = [_Tensor(results[0], TOKENS_FIRST), _Tensor(results[1], (0, 1, 2, 3))]
    flops = 2 * (query.type.size + results[0].size) * known(key.shape)[2]
    found = _call("sdpa", operands, wanted, flops, flags, generate_stats=True, **_attention_options(op.causal, scale))
    return found and [*found, query.emit.full(results[2], 1)]


def _attend_backward(
    op: AttentionBackward, inputs: Sequence[Term], results: Types, flags: GpuFlags
) -> list[Term] | None:
    dout, top, share, centre, query, key, value, scale = inputs
    if (out := _output_in(centre, dout)) is None:
        return None
    operands = [(x, TOKENS_FIRST) for x in (_scaled(query, scale), key, value, out, dout)]
    options = _attention_options(op.causal, scale)
    wanted = [_Tensor(result, TOKENS_FIRST) for result in results]
    flops = 2 * (3 * query.type.size + 2 * out.type.size) * known(key.shape)[2]
    found = _call("sdpa_backward", [*operands, (top - share.log(), (0, 1, 2, 3))], wanted, flops, flags, **options)
    return found and [_scaled(found[0], scale), *found[1:]]


def _output_in(centre: Term, dout: Term) -> Term | None:
    """`out`, if `centre` is just the sum of `dout * out` along the features, which cuDNN works out for itself."""

    def operands(term: Term, kind: type) -> Sequence[Term]:
        node = producer(term)
        return node.inputs if node and isinstance(node.op, kind) else ()

    factors = [x for terms in operands(centre, Sum) for wide in operands(terms, Mul) for x in operands(wide, Cast)]
    return factors[1] if len(factors) == 2 and factors[0] is dout and factors[1].type == dout.type else None


class RoutinePlacer:
    """For `lay_out`: turns contractions into matrix products, and gives routines their operands as they need them."""

    def __init__(self, flags: GpuFlags) -> None:
        self._tf32 = flags.product_tf32
        self._copies: dict[View, View] = {}

    def __call__(self, placer: Placer, node: Node, operands: list[View]) -> list[View] | None:
        op, types = node.op, tuple(value.type for value in node.outputs)
        if isinstance(op, Contract | Affine):
            if not all(value.type.size for value in (*node.inputs, node.output)):
                return [placer.filled(node.output.dtype, known(node.output.shape), 0)]
            return [self._product(placer, op if isinstance(op, Contract) else Contract(0, 1), operands, types)]
        if isinstance(op, Routine | Cond):
            return _opaque(placer, op, [self._ready(placer, x) for x in operands], types)
        return None

    def _product(self, placer: Placer, op: Contract, operands: list[View], types: Types) -> View:
        """A third operand is a bias. The library adds it before it rounds, if it can, and else the next kernel does."""
        (left, right, *bias), dtype = operands, types[0].dtype
        batch = math.prod(left.layout.shape[: op.batch])
        depth = math.prod(right.layout.shape[op.batch : op.batch + op.depth])
        left = self._matrices(placer, left, (batch, left.layout.size // batch // depth, depth))
        right = self._matrices(placer, right, (batch, depth, right.layout.size // batch // depth))
        flops = 2 * depth * types[0].size
        if bias and (call := plan_product(dtype, left.layout, right.layout, self._tf32, True)):
            operands = [left, right, self._ready(placer, bias[0])]
            return _opaque(placer, MatrixProduct(types, call, flops), operands, types)[0]
        call = plan_product(left.dtype, left.layout, right.layout, self._tf32, False, dtype is not left.dtype)
        (product,) = _opaque(placer, MatrixProduct(types, call, flops), [left, right], types)
        return placer.pointwise(Add(), dtype, product.layout.shape, [product, *bias]) if bias else product

    def _ready(self, placer: Placer, x: View) -> View:
        aligned = x.layout.offset * x.dtype.itemsize % VECTOR_BYTES == 0
        return x if aligned and x.layout.is_row_major() and not x.is_generated else self._stored(placer, x)

    def _stored(self, placer: Placer, x: View) -> View:
        if x not in self._copies:
            self._copies[x] = placer.stored(x)
        return self._copies[x]

    def _matrices(self, placer: Placer, x: View, shape: Ints) -> View:
        layout = None if x.is_generated else x.layout.reshape(shape)
        if layout is None or as_matrix(layout) is None:
            return View(self._stored(placer, x).source, Layout.dense(shape))
        return View(x.source, layout)


def _opaque(placer: Placer, op: Op, operands: Sequence[View], types: Types) -> list[View]:
    results = placer.emit(Opaque(op, tuple(x.layout for x in operands), types), [x.source for x in operands])
    return [View(result, Layout.dense(known(type.shape))) for result, type in zip(results, types)]  # type: ignore[arg-type]
