"""Checks that a graph is well formed."""

import dataclasses

from anfold._core.ir.graph import Graph, Value


class MalformedError(Exception):
    """A pass produced IR that breaks an invariant. This is a fault of the compiler, not of the user."""


def verify_graph(graph: Graph) -> None:
    """Every value is defined once, before it is read, and has the type that its op's rule gives."""
    defined: set[Value] = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise MalformedError("an input is listed twice")
    for place, node in enumerate(graph.nodes):
        where = f"node {place} ({node.op.name})"
        if not defined.issuperset(node.inputs):
            raise MalformedError(f"{where} reads a value that is not defined before it")
        if any(value in defined or value.node is not node for value in node.outputs):
            raise MalformedError(f"{where} defines a value that belongs to another node")
        expected = node.op.infer(tuple(value.type for value in node.inputs), node.sizes)
        if tuple(expected) != tuple(value.type for value in node.outputs):
            raise MalformedError(f"{where} should give {', '.join(map(str, expected))}")
        for field in dataclasses.fields(node.op):
            if isinstance(subgraph := getattr(node.op, field.name), Graph):
                verify_graph(subgraph)
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise MalformedError("an output is not defined")
