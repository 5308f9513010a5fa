"""Hands linear layers, convolution and attention to a GPU's libraries."""

import math
from collections.abc import Sequence

from anfold._core.backends.cuda.ops import Affine
from anfold._core.backends.cuda.passes.cudnn_attention import CudnnAttention
from anfold._core.backends.cuda.passes.cudnn_calls import Given, call_cudnn, dense_result
from anfold._core.ir.dtypes import float64
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.ir.types import TensorType
from anfold._core.ops.composites.convolution import Convolution, ConvolutionInput, Convolving
from anfold._core.ops.primitives.contraction import Contract, Linear
from anfold._core.ops.primitives.movement import Split, Unbind
from anfold._core.support.settings import GpuFlags


def call_libraries(graph: Graph, flags: GpuFlags) -> Graph:
    """Keep whole what cuDNN has an engine for, and linear layers in their own precision. The rest expands as on a CPU.

    y = linear(x, w, b)        ->   y = affine(x, w transposed, b)
    y = convolution(x, w, b)   ->   y = cudnn(x channels last, w channels last) + b
    """
    attention = CudnnAttention(graph, flags)

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        op = node.op
        if isinstance(op, Linear | Convolving) and not all(value.type.size for value in (*inputs, node.output)):
            return None
        if isinstance(op, Linear):
            x, weight, *bias = inputs
            return [emit(Affine((node.output.type,)) if bias else Contract(0, 1), x, op.right_operand(weight), *bias)]
        if isinstance(op, Split | Unbind):  # as slices, so that attention can tell where its operands lie
            return op.expand(emit, inputs, node.sizes)
        if not flags.cudnn:
            return None
        return _convolve(op, inputs, node.output.type, flags) if isinstance(op, Convolving) else attention(node, inputs)

    return rewrite(graph, rule)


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
    operands = [Given.dense(first, order), Given.dense(second, order)]
    if (found := call_cudnn(method, operands, [dense_result(result, order)], flops, flags, steps)) is None:
        return None
    y = Given.restored(found[0], order)
    return [y + bias[0].unsqueeze(*range(1, rank - 1)) if bias else y]
