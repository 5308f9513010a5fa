"""Evaluates a graph with the NumPy reference of each op. This is the tests' oracle, and nothing falls back on it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.dtypes import widened
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, Node
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Arrays
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.control import Cond, Foreign
from anfold._core.support.errors import located


def interpret(graph: Graph, inputs: Arrays) -> list[NDArray[Any]]:
    arrays = dict(zip(graph.inputs, inputs))
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            try:
                results = _evaluate(node, [arrays[value] for value in node.inputs])
            except Exception as failure:
                if node.source and not isinstance(node.op, Cond):  # whose sides have sources of their own
                    located(failure, node.source)
                raise
            for value, result in zip(node.outputs, results):
                if np.shape(result) != value.shape:
                    raise AssertionError(f"{node.op.name} gave {np.shape(result)}, and its type rule {value.type}")
                arrays[value] = np.asarray(result).astype(value.dtype.numpy)
    return [arrays[value] for value in graph.outputs]


def _evaluate(node: Node, inputs: Arrays) -> Arrays:
    op = node.op
    if isinstance(op, Composite):
        return interpret(op.expansion(tuple(value.type for value in node.inputs), node.sizes), inputs)
    if isinstance(op, Cond):
        return interpret(op.if_true if inputs[0] else op.if_false, inputs[1:])
    if isinstance(op, Foreign):
        operands = [np.array(array, order="C") for array in inputs]
        results = [np.empty(known(value.shape), value.dtype.numpy) for value in node.outputs]
        types = tuple(value.type for value in node.inputs + node.outputs)
        run = op.bind_at(types, [Layout.dense(x.shape) for x in operands + results])
        run([array.ctypes.data for array in operands + results])
        return results
    wide = [array.astype(widened(value.dtype).numpy, copy=False) for array, value in zip(inputs, node.inputs)]
    return op.evaluate(wide, known(node.sizes))
