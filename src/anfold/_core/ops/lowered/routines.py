"""Ops for a GPU: moving a tensor between devices, and the work that NVIDIA's libraries do whole."""

from collections.abc import Iterable, Sequence
from typing import Any

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, Value
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.lowered.physical import Physical
from anfold._core.support.errors import MixedDevicesError, error


class Transfer(Composite):
    """The same value, on the GPU or on the CPU. A program moves only its inputs and outputs, so this expands away."""

    on_gpu: bool
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inputs

    def backward(self, use: Use) -> Gradients:
        return [use.emit(Transfer(not self.on_gpu), use.dout)]


class Routine(Physical):
    """One launch that is no loop nest, with row-major results of these types. `call` is a library's plan for it."""

    results: Types
    call: Any = None

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.results


class MatrixProduct(Routine):
    """[batch, rows, depth] times [batch, depth, columns], plus any [columns]. Without a `call`, it is generated."""


class Affine(Routine):
    """[rows..., depth] times [depth, columns], plus [columns], before it is known how its operands lie."""


class Cudnn(Routine):
    """Its operands are row-major and aligned."""


def results_on_gpu(op: Op, any_operand: bool) -> bool:
    """Where an op's results are, given whether any of its operands is on the GPU."""
    return op.on_gpu if isinstance(op, Transfer) else any_operand


def check_one_device(op: Op, operands: Iterable[tuple[TensorType, bool]]) -> None:
    """Of operands that are not all on the CPU, each with whether it is on the GPU, only 0-d ones may be on the CPU."""
    for type, on_gpu in operands:
        if type.shape and not on_gpu:
            message = f"expected all tensors to be on the same device, but found cuda and a {type} on cpu"
            raise error(MixedDevicesError, op.name, f"{message}. Move it with .to('cuda')")


def values_on_gpu(graph: Graph, inputs: Iterable[bool]) -> set[Value]:
    found = {value for value, on_gpu in zip(graph.inputs, inputs) if on_gpu}
    for node in graph.nodes:
        if results_on_gpu(node.op, not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found
